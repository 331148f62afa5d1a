"""A model's inputs and outputs, and the shapes that they take."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tilework.core.errors import InputError
from tilework.core.symbolic import MAX_DIMENSION

Shapes = Sequence[tuple[int, ...] | None]  # of a request's inputs; None for one that is no tensor
Kind = Literal["tensor", "sequence", "map", "sequence of maps"]


@dataclass(frozen=True)
class TensorInfo:
    """The name, element type and shape of one of a model's inputs or outputs.

    In `shape`, a string is a named dimension, or for an output an expression in them. A sequence is described by its
    tensors, and a map by the type of its values. Whatever the model leaves open, so that only a run shows it, is None.
    """

    name: str
    dtype: Any
    shape: tuple[int | str, ...] | None
    kind: Kind = "tensor"
    optional: bool = False
    key_dtype: Any = None  # of a map's keys


def nearest_hint(name: object, names: Sequence[str]) -> str:
    """A "did you mean" line to add to a message, or "" if none of `names` is much like `name`."""
    by_spelling = {each.lower(): each for each in names}
    near = difflib.get_close_matches(str(name).lower(), by_spelling, 1)
    return f"\nhint: did you mean {by_spelling[near[0]]!r}?" if near else ""


def shape_text(shape: Sequence[int | str] | None) -> str:
    return "(...)" if shape is None else f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def bind_dimensions(inputs: Sequence[TensorInfo], shapes: Shapes) -> dict[str, int]:
    """Find the size of each named dimension, from the first axis that has its name.

    Raises `InputError` for a wrong rank or a wrong fixed size.
    """
    values: dict[str, int] = {}
    for info, shape in zip(inputs, shapes, strict=True):
        if shape is None or info.shape is None or (info.shape == () and set(shape) == {1}):
            continue
        if not _fits(info, shape):
            problem = f"input {info.name!r} has shape {shape}, but the model takes {shape_text(info.shape)}"
            raise InputError(problem + _shape_hint(info, shape))
        for name, size in zip(info.shape, shape, strict=True):
            if isinstance(name, str):
                values.setdefault(name, size)
    return values


def disagreement(inputs: Sequence[TensorInfo], shapes: Shapes) -> str | None:
    """Describe how shapes that `bind_dimensions` accepts depart from the declared ones, or return None.

    ONNX Runtime lets axes of one name differ in size, and a scalar have axes. Exporters and callers rely on both.
    """
    first: dict[str, tuple[str, int]] = {}
    for info, shape in zip(inputs, shapes, strict=True):
        if shape is None or info.shape is None:
            continue
        if len(shape) != len(info.shape):
            return f"input {info.name!r} is declared as {shape_text(info.shape)}"
        for name, size in zip(info.shape, shape, strict=True):
            if isinstance(name, str) and first.setdefault(name, (info.name, size))[1] != size:
                source, made = first[name]
                declared = shape_text(info.shape)
                return f"input {info.name!r} is declared as {declared}, and input {source!r} has made {name} {made}"
    return None


def redeclared(inputs: Sequence[TensorInfo], shapes: Shapes | None = None) -> tuple[TensorInfo, ...]:
    """Rewrite the inputs' declared shapes to agree with `shapes`, so that axes share a name only if they share a size.

    Without `shapes`, no two axes share a name. A new name is the old one with primes.
    """
    taken = {size for info in inputs for size in info.shape or ()}
    names: dict[str, dict[object, str]] = {}

    def renamed(name: int | str, size: object) -> int | str:
        if isinstance(name, int):
            return name
        if size not in (by_size := names.setdefault(name, {})):
            while by_size and name in taken:
                name += "'"
            by_size[size] = name
            taken.add(name)
        return by_size[size]

    result = []
    for at, info in enumerate(inputs):
        given = None if shapes is None else shapes[at]
        if info.shape:
            sizes: Sequence[object] = given or [(at, axis) for axis in range(len(info.shape))]
            info = replace(info, shape=tuple(map(renamed, info.shape, sizes)))
        elif info.shape == () and given:
            info = replace(info, shape=given)
        result.append(info)
    return tuple(result)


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
