"""The plugin that `tilework tune --save` writes: a header and a list of pins. It is read back without being run."""

import ast
import io
import tokenize
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilework.compiler.bindings import Binding
from tilework.compiler.plugins import load_plugin
from tilework.compiler.selection.custom import is_autotuned_method
from tilework.core.errors import InputError
from tilework.core.options import Plugin
from tilework.inspection.plugin_text import bindings_text, docstring, escaped
from tilework.system.files import check_destination, save_text

MEASURED = "measured:"  # starts the comment that gives a pin's gain
_TITLE = (
    "Tunings, written by `tilework tune --save`. Give this file to --plugin, or to tilework.compile(plugins=[...])."
)
_BETWEEN_COMMENTS = " | "


class Pin(NamedTuple):
    """A binding that sets only a method and a configuration."""

    binding: Binding
    comments: list[str]


@dataclass
class PinFile:
    """The contents of a plugin that holds nothing but pins."""

    header: list[str]
    pins: list[Pin]

    def text(self) -> str:
        comments = {each.binding: _BETWEEN_COMMENTS.join(each.comments) for each in self.pins if each.comments}
        bindings = bindings_text([each.binding for each in self.pins], comments)
        return f"{docstring([_TITLE, '', *self.header])}\nimport tilework as tw\n\n{bindings}"

    def add(self, header: Sequence[str], pins: Sequence[Pin]) -> None:
        """Add header lines and pins. A pin replaces one for the same node and machine, and keeps its comments."""
        self.header = list(dict.fromkeys([*self.header, *map(escaped, header)]))
        by_node = {_pinned(each.binding): each for each in self.pins}
        for binding, comments in pins:
            earlier = by_node.pop(_pinned(binding), Pin(binding, []))
            kept = [each for each in earlier.comments if not each.startswith(MEASURED)]
            by_node[_pinned(binding)] = Pin(binding, list(dict.fromkeys([*comments, *kept])))
        self.pins = list(by_node.values())


def check_pin_destination(path: Path, sources: Sequence[Path]) -> PinFile:
    """Refuse a path that pins cannot or must not be saved to. Returns what the file holds now."""
    check_destination(path, sources)
    if path.suffix != ".py":
        raise InputError(f"cannot save to {path}: a plugin's name must end with .py")
    if not path.is_file():
        return PinFile([], [])
    if (held := _parsed(path.read_bytes())) is None:
        raise InputError(f"saving to {path} would overwrite code that is not a list of tunings; choose another name")
    return held


def save_pins(path: Path, subject: str, pins: Sequence[Pin], plugins: Sequence[Plugin], machine: str) -> int:
    """Save new pins after those of the given plugins. Returns how many of the file's pins hold on this `machine`.

    `subject` says in the header what was tuned. Of what the file held, the pins that are for other machines, or for
    all, stay too. So do the rest if there is nothing new to put in their place.
    """
    file, heading = check_pin_destination(path, ()), f"For {machine}:"
    if pins:
        file.pins = [each for each in file.pins if each.binding.only_on != machine]
        file.header = [line for line in file.header if not line.startswith(heading)]
    for plugin in plugins:
        given = _parsed(plugin.text) or PinFile([], _pins_among(plugin))
        file.add(given.header, given.pins)
    file.add([f"{heading} {subject}."], pins)
    save_text(path, file.text())
    return sum(each.binding.only_on in (None, machine) for each in file.pins)


def _pinned(binding: Binding) -> Hashable:
    """The key under which one pin replaces another: its node, operands and machine.

    Each launch of a custom operator has a method of its own, which tells them apart.
    """
    launch = binding.method if is_autotuned_method(binding.method) else None
    return binding.node, None if binding.operands is None else tuple(binding.operands), binding.only_on, launch


def _pins_among(plugin: Plugin) -> list[Pin]:
    """The pins of a plugin that holds other things too."""
    plain = [each for each in load_plugin(plugin).bindings if not each.kernels and _is_plain(each)]
    return [Pin(each, [f"from {plugin.path.name}"]) for each in plain]


def _is_plain(binding: Binding) -> bool:
    return all(x is None or type(x) in (bool, int, float, str) for x in binding.config.values())


def _parsed(text: bytes) -> PinFile | None:
    """Read a file of pins with its comments. Returns None if it holds anything else, which a rewrite would lose."""
    try:
        module = ast.parse(text)
        title = ast.get_docstring(module)
        calls: list[ast.expr] = []
        statements = module.body[title is not None :]
        match [each for each in statements if ast.unparse(each) != "import tilework as tw"]:
            case [ast.Assign([ast.Name("BINDINGS")], ast.List() as listed)]:
                calls = listed.elts
            case [_, *_]:
                return None
        pins = [Pin(_binding(call), []) for call in calls]
        tokens = list(tokenize.tokenize(io.BytesIO(text).readline))
    except (SyntaxError, TypeError, ValueError, tokenize.TokenError):
        return None
    header = [line for line in (title or "").split("\n") if line.strip() and line != _TITLE]
    first_line = next((each.lineno for each in statements if isinstance(each, ast.Assign)), 0)
    for token in tokens:
        if token.type == tokenize.COMMENT:
            line, comment = token.start[0], token.string[1:].strip()
            owners = [
                pin for pin, call in zip(pins, calls, strict=True) if first_line <= line <= (call.end_lineno or 0)
            ]
            (owners[0].comments if owners else header).extend(comment.split(_BETWEEN_COMMENTS))
    return PinFile(header, pins) if all(_is_plain(each.binding) for each in pins) else None


def _binding(call: ast.expr) -> Binding:
    """Evaluate `tw.Binding(...)` with literal arguments. Raises ValueError or TypeError for anything else."""
    if not isinstance(call, ast.Call) or ast.unparse(call.func) != "tw.Binding":
        raise ValueError("not a binding")
    keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    return Binding(*map(ast.literal_eval, call.args), **keywords)
