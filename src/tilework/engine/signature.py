"""A model's inputs and outputs, and the shapes that they take."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tilework.core.errors import InputError
from tilework.core.symbolic import MAX_DIMENSION


@dataclass(frozen=True)
class TensorInfo:
    """In `shape`, a string is a named dimension, or for an output an expression in them.

    A sequence is described by its tensors. Whatever the model leaves open, and only a run shows, is None.
    """

    name: str
    dtype: Any
    shape: tuple[int | str, ...] | None
    kind: Literal["tensor", "sequence"] = "tensor"
    optional: bool = False


def nearest_hint(name: object, names: Sequence[str]) -> str:
    """A line to add to a message, if one of `names` is much like `name`."""
    by_spelling = {each.lower(): each for each in names}
    near = difflib.get_close_matches(str(name).lower(), by_spelling, 1)
    return f"\nhint: did you mean {by_spelling[near[0]]!r}?" if near else ""


def shape_text(shape: Sequence[int | str] | None) -> str:
    return "(...)" if shape is None else f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def bind_dimensions(inputs: Sequence[TensorInfo], shapes: Sequence[tuple[int, ...] | None]) -> dict[str, int]:
    values: dict[str, int] = {}
    sources: dict[str, str] = {}
    for info, shape in zip(inputs, shapes, strict=True):
        if shape is None or info.shape is None:
            continue
        if not _fits(info, shape):
            problem = f"input {info.name!r} has shape {shape}, but the model takes {shape_text(info.shape)}"
            raise InputError(problem + _shape_hint(info, shape))
        for name, size in zip(info.shape, shape, strict=True):
            if isinstance(name, str):
                first = sources.setdefault(name, info.name)
                if values.setdefault(name, size) != size:
                    raise InputError(
                        f"input {info.name!r} has shape {shape}, but the model takes {shape_text(info.shape)}, "
                        f"and input {first!r} has made {name} {values[name]}"
                    )
    return values


def _fits(info: TensorInfo, shape: tuple[int, ...]) -> bool:
    pairs = zip(info.shape or (), shape, strict=False)
    return len(shape) == len(info.shape or ()) and all(
        size <= MAX_DIMENSION if isinstance(wanted, str) else size == wanted for wanted, size in pairs
    )


def _shape_hint(info: TensorInfo, shape: tuple[int, ...]) -> str:
    if _fits(info, (1, *shape)):
        return "\nhint: the batch axis seems to be missing; try x[None]"
    if len(shape) == 3 and _fits(info, (1, shape[2], *shape[:2])):
        return "\nhint: the channels seem to be last; try x.transpose(2, 0, 1)[None]"
    if len(shape) == 4 and _fits(info, (shape[0], shape[3], *shape[1:3])):
        return "\nhint: the channels seem to be last; try x.transpose(0, 3, 1, 2)"
    return ""
