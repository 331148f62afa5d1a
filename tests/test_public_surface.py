"""Public names and signatures are a promise. Lines may be added to public_surface.txt, and a change must keep callers
working. Run this file to write it again.
"""

import enum
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import typer

from tilework.cli.app import app

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = (
    "",
    ".language",
    ".llm",
    ".ops",
    ".profiler",
    ".runtime",
    ".testing",
    ".compat.onnx_backend",
    ".compat.onnxruntime",
    ".compat.triton",
    ".language.extra.libdevice",
)


def signature(function) -> str:
    found = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(found.replace(parameters=plain, return_annotation=found.empty)))


def described(name: str, value: object) -> Iterator[str]:
    if inspect.isclass(value):
        yield f"{name}: class"
        if issubclass(value, enum.Enum):
            yield from (f"{name}.{each.name} = {each.value!r}" for each in value)
            return
        for base in value.__mro__:
            for member, item in vars(base).items() if base.__module__.startswith("tilework") else ():
                if not member.startswith("_"):
                    yield from described(f"{name}.{member}", getattr(item, "__func__", item))
    else:
        yield name + (signature(value) if inspect.isfunction(value) or hasattr(value, "__wrapped__") else "")


def commands(name: str, command) -> Iterator[str]:
    yield " ".join([name, *sorted(flag for each in command.params for flag in each.opts if flag.startswith("-"))])
    for child_name, child in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {child_name}", child)


def surface() -> list[str]:
    lines = set(commands("$ tilework", typer.main.get_command(app)))
    for suffix in MODULES:
        module = importlib.import_module(f"tilework{suffix}")
        for name in module.__all__:
            lines.update(described(f"{module.__name__}.{name}", getattr(module, name)))
    return sorted(lines)


def test_names_signatures_and_flags_are_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
