"""Writes the parts of a plugin as Python source, for `tilework eject` and `tilework tune --save`.

Names come from models, which are untrusted. So text reaches the file only through `literal` or `docstring`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilework.compiler.bindings import Binding

LINE_LENGTH = 120


def bindings_text(bindings: Sequence[Binding], comments: Mapping[Binding, str] | None = None) -> str:
    """The statement that defines `BINDINGS`, with a one-line comment above each binding that has one.

    The file must import `tilework` as `tw`, and define each kernel and grid function under its own name.
    """
    lines = []
    for binding in bindings:
        if comments and binding in comments:
            lines.append(f"# {escaped(comments[binding])}")
        lines += ["tw.Binding(", *(f"    {line}" for line in _argument_lines(binding)), "),"]
    return "".join(["BINDINGS = [\n", *(f"    {line}\n" for line in lines), "]\n"])


def _argument_lines(binding: Binding) -> list[str]:
    lines = [f"{literal(binding.node)},", f"{literal(binding.method)},"]
    if binding.config:
        lines += _collection("config", "{}", [f"{literal(k)}: {literal(x)}" for k, x in binding.config.items()])
    if binding.operands is not None:
        lines += _collection("operands", "[]", list(map(literal, binding.operands)))
    if binding.only_on:
        lines.append(f"only_on={literal(binding.only_on)},")
    if binding.kernels:
        lines += _collection("kernels", "{}", [f"{literal(k)}: {x._name}" for k, x in binding.kernels.items()])
    if binding.grids:
        lines += _collection("grids", "{}", [f"{literal(k)}: {x.__name__}" for k, x in binding.grids.items()])
    return lines


def _collection(keyword: str, brackets: str, items: Sequence[str]) -> list[str]:
    """A keyword argument on one line if it fits, and otherwise with a line for each item."""
    line = f"{keyword}={brackets[0]}{', '.join(items)}{brackets[1]},"
    if len(line) <= LINE_LENGTH - 8:  # it is indented twice
        return [line]
    return [f"{keyword}={brackets[0]}", *(f"    {item}," for item in items), f"{brackets[1]},"]


def literal(value: Any) -> str:
    """Write a string, number, bool or None as Python source."""
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text


def docstring(lines: Sequence[str]) -> str:
    """A module's docstring of these lines. Nothing in them can end it."""
    safe = [escaped(line.replace("\\", "\\\\")).replace('""', '"\\"').rstrip() for line in lines]
    return '"""' + "".join(f"{line}\n" for line in safe) + '"""\n'


def escaped(text: str) -> str:
    """The text on one line, with line breaks and other control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
