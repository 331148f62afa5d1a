"""Reads the files given as `plugins`, and decides whether a plan that uses them can be cached by their text alone."""

import ast
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tilework.core.errors import InputError
from tilework.core.options import Plugin

# What a plugin may import and still have its plans cached. Two have parts that read files or draw random numbers.
_PURE_MODULES = {"__future__", "collections", "dataclasses", "enum", "functools", "itertools", "math", "operator"}
_PURE_MODULES |= {"numpy", "tilework", "typing"}
_IMPURE_PARTS = {
    "numpy": {"*", "ctypeslib", "fromfile", "fromregex", "genfromtxt", "lib", "load", "loadtxt", "memmap", "random"},
    "tilework": {"compat", "compile", "export", "llm", "profiler", "quantize"},
}
_IMPURE_NAMES = {"__builtins__", "__file__", "__import__", "eval", "exec", "input", "open"}


def read_plugins(given: Any) -> tuple[Plugin, ...]:
    """Check the `plugins` argument and read each file, without running it."""
    if isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable):
        raise InputError(f"plugins must be a list of files, as in [{given!r}]")
    return tuple(each if isinstance(each, Plugin) else _read(each) for each in given)


def _read(given: Any) -> Plugin:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a plugin is the path of a Python file, not {given!r}")
    path = Path(given).absolute()
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"the plugin {given} is not a Python file")
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the plugin {given}: {error.strerror}") from None
    return Plugin(path, text, _is_self_contained(text))


def _is_self_contained(text: bytes) -> bool:
    """Whether a plugin neither imports a user's module nor reads a file, so that its digest can stand for it."""
    try:
        parts = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return False  # running it reports the fault
    modules = [each for x in parts if isinstance(x, ast.Import) for each in x.names]
    imported = {each.asname or each.name: each.name for each in modules}
    tops = [each.name.partition(".")[0] for each in modules if not each.asname]  # `import a.b` binds a
    imported |= {top: top for top in tops}
    imported |= {
        each.asname or each.name: f"{x.module}.{each.name}"
        for x in parts
        if isinstance(x, ast.ImportFrom)
        for each in x.names
    }
    used = [*imported.values()]
    owners = {x.value for x in parts if isinstance(x, ast.Attribute)}
    for x in parts:
        if isinstance(x, ast.Name) and x.id in _IMPURE_NAMES:
            return False
        if isinstance(x, ast.Name | ast.Attribute) and x not in owners:
            first, *attributes = ast.unparse(x).split(".")
            if imported.get(first) == "numpy" and not attributes:
                return False  # as in `getattr(np, name)`, which may reach anything
            if first in imported:
                used.append(".".join([imported[first], *attributes]))
    paths = [name.split(".") for name in used]
    return all(top in _PURE_MODULES and not _IMPURE_PARTS.get(top, set()) & {*rest} for top, *rest in paths)
