"""Sequences whose lengths and positions are known at compile time, which cost nothing. The host has the others."""

import numpy as np

from tilework.core.limits import MAX_UNROLLED
from tilework.graph.builder import Tensor, concatenate, constant, stack
from tilework.graph.nodes import require
from tilework.importer.element_types import as_result, type_of
from tilework.importer.questions import NeedsHost
from tilework.importer.registry import Tensors, Value, operator


def position(index: int, length: int, or_end: bool = False) -> int:
    require(-length <= index < length + or_end, f"position {index} is out of range for a sequence of length {length}")
    return index + length * (index < 0)


def split_lengths(total: int, split: np.ndarray | None) -> list[int]:
    if split is not None and split.ndim:
        require(bool(split.sum() == total and (split >= 0).all()), f"cannot split {total} into {split.tolist()}")
        return list(split.tolist())
    each = 1 if split is None else int(split)
    require(each > 0, f"cannot split into parts of {each}")
    return [min(each, total - start) for start in range(0, total, each)]


def _constant(x: Tensor) -> np.ndarray:
    if x.value is None:
        raise NeedsHost
    return x.value


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> Tensors:
    return Tensors()


@operator("SequenceConstruct")
def construct(*parts: Tensor) -> Tensors:
    return Tensors(parts)


@operator("SequenceLength")
def length(sequence: Tensors) -> Tensor:
    return constant(np.int64(len(sequence)))


@operator("SequenceAt")
def at(sequence: Tensors, index: Tensor) -> Tensor:
    return sequence[position(_constant(index).item(), len(sequence))]


@operator("SequenceInsert")
def insert(sequence: Tensors, x: Tensor, index: Tensor | None = None) -> Tensors:
    place = position(_constant(index).item(), len(sequence), or_end=True) if index else len(sequence)
    return Tensors([*sequence[:place], x, *sequence[place:]])


@operator("SequenceErase")
def erase(sequence: Tensors, index: Tensor | None = None) -> Tensors:
    place = position(_constant(index).item() if index else -1, len(sequence))
    return Tensors(sequence[:place] + sequence[place + 1 :])


@operator("ConcatFromSequence")
def join(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Tensor:
    require(len(sequence) > 0, "the sequence is empty")
    return as_result((stack if new_axis else concatenate)(sequence, axis), type_of(sequence[0]))


@operator("SplitToSequence")
def split(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    if not isinstance(total := x.shape[x.axis(axis)], int):
        raise NeedsHost
    given = _constant(split) if split else None
    if (given.size if given is not None and given.ndim else total // max(1, int(given or 1))) > MAX_UNROLLED:
        raise NeedsHost
    lengths = split_lengths(total, given)
    starts = np.cumsum([0, *lengths]).tolist()
    parts = [x.slice(axis, start, size) for start, size in zip(starts, lengths, strict=False)]
    return Tensors(as_result(part if keepdims or split else part.squeeze([axis]), type_of(x)) for part in parts)


@operator("Optional")
def optional(x: Value | None = None, *, type: object = None) -> Value:
    if x is None:
        raise NeedsHost
    return x


@operator("OptionalHasElement")
def has_element(x: Value | None = None) -> Tensor:
    return constant(x is not None)


@operator("OptionalGetElement")
def get_element(x: Value) -> Value:
    return x
