"""Copies library kernels, with all that they refer to, as the body of one Python file that has only public imports.

This relies on the rules in `tilework.kernels`. Statements are copied as text, so that their comments stay.
"""

import ast
import importlib
import inspect
import symtable
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilework.inspection.plugin_text import LINE_LENGTH
from tilework.language.jit import Kernel

LIBRARY = "tilework.kernels."
_PUBLIC_HOMES = {"tilework.language.jit": "tilework"}


class _Import(NamedTuple):
    """One import: `from module import name`, or with no name `import module`, which may end in an `as` clause."""

    module: str
    name: str = ""


@dataclass(frozen=True)
class _Definition:
    """A top-level statement of a library module, with the comment lines above it."""

    module: str
    text: str
    is_function: bool


class _Module:
    """What each top-level name of a library module stands for."""

    def __init__(self, name: str) -> None:
        source = inspect.getsource(importlib.import_module(name))
        tree, lines = ast.parse(source), source.splitlines(keepends=True)
        self.docstring = ast.get_docstring(tree) or ""
        self.names: dict[str, _Import | _Definition] = {}
        for statement in tree.body:
            match statement:
                case ast.Import(names=names):
                    self.names |= {x.asname or x.name: _Import(ast.unparse(x)) for x in names}
                case ast.ImportFrom(module=str(module), names=names):
                    self.names |= {x.name: _Import(_PUBLIC_HOMES.get(module, module), x.name) for x in names}
                case _:
                    text = _text_of(statement, lines)
                    defined = symtable.symtable(text, name, "exec").get_symbols()
                    definition = _Definition(name, text, isinstance(statement, ast.FunctionDef))
                    self.names |= {x.get_name(): definition for x in defined if x.is_assigned()}


def _text_of(statement: ast.stmt, lines: Sequence[str]) -> str:
    start = min(x.lineno for x in (statement, *getattr(statement, "decorator_list", ()))) - 1
    while start and lines[start - 1].startswith("#"):
        start -= 1
    return "".join(lines[start : statement.end_lineno])


def _globals_read(scope: symtable.SymbolTable) -> Iterator[str]:
    """The module's names that a scope reads, at any depth. A local variable of the same name does not count."""
    yield from (x.get_name() for x in scope.get_symbols() if x.is_referenced() and x.is_global())
    for inner in scope.get_children():
        yield from _globals_read(inner)


class _Closure:
    """The transitive closure of the definitions that have been added, and the imports that they need."""

    def __init__(self) -> None:
        self.modules: dict[str, _Module] = {}
        self.imports = {_Import("tilework as tw")}
        self.callers_first: list[_Definition] = []
        self.dependencies_first: list[_Definition] = []

    def add(self, module: str, name: str) -> _Import | _Definition | None:
        """Add what a name stands for in a module, and return that. A builtin gives None."""
        if module not in self.modules:
            self.modules[module] = _Module(module)
        found = self.modules[module].names.get(name)
        if isinstance(found, _Import):
            if found.module.startswith(LIBRARY):
                return self.add(*found)
            self.imports.add(found)
        elif found and found not in self.callers_first:
            self.callers_first.append(found)
            for each in _globals_read(symtable.symtable(found.text, module, "exec")):
                self.add(module, each)
            self.dependencies_first.append(found)
        return found


def copied_source(kernels: Iterable[Kernel[..., Any]], records: Iterable[type]) -> str:
    """The imports and definitions of a file that holds these kernels, and these classes of their arguments.

    Constants and classes come first, since annotations need them. Then come the kernels, and then their helpers.
    """
    closure = _Closure()
    launched = [closure.add(inspect.unwrap(each).__module__, each._name) for each in kernels]
    for each in records:
        closure.add(each.__module__, each.__name__)
    functions = [each for each in closure.callers_first if each.is_function]
    first = [each for each in functions if each in launched]
    described: set[str] = set()

    def by_module(definitions: Sequence[_Definition]) -> Iterator[str]:
        for module in dict.fromkeys(each.module for each in definitions):
            if module not in described:
                described.add(module)
                yield _as_comment(closure.modules[module].docstring)
            yield from (each.text for each in definitions if each.module == module)

    parts = [each.text for each in closure.dependencies_first if not each.is_function]
    parts += [heading("The kernel" if len(first) == 1 else "The kernels"), *by_module(first)]
    if helpers := [each for each in functions if each not in first]:
        # Those of the kernels' own modules lead, since no comment introduces them.
        parts += [heading("Helpers"), *by_module(sorted(helpers, key=lambda each: each.module not in described))]
    gap = "\n\n" if parts[0].startswith(("class ", "@")) else "\n"  # as isort has it
    return _import_lines(closure.imports) + gap + "\n\n".join(parts)


def heading(title: str) -> str:
    """A comment line that starts a part of the file."""
    return f"# ---- {title} ".ljust(LINE_LENGTH, "-") + "\n"


def _as_comment(docstring: str) -> str:
    paragraphs = [textwrap.wrap(each, LINE_LENGTH - 2) for each in docstring.split("\n\n")]
    return "#\n".join("".join(f"# {line}\n" for line in lines) for lines in paragraphs)


def _import_lines(imports: set[_Import]) -> str:
    """The standard library's imports and then Tilework's, in the order that isort gives them."""
    groups = []
    for is_ours in (False, True):
        own = sorted(each for each in imports if each.module.startswith("tilework") == is_ours)
        lines = [f"import {each.module}\n" for each in own if not each.name]
        for module in dict.fromkeys(each.module for each in own if each.name):
            lines.append(f"from {module} import {', '.join(x.name for x in own if x.module == module and x.name)}\n")
        groups.append("".join(lines))
    return "\n".join(filter(None, groups))
