"""Sequences whose lengths and positions are known at compile time, which cost nothing at run time.

For any other, these raise `NeedsHost`, and `executor/host/sequences.py` takes over.
"""

import numpy as np

from tilework.core.errors import require
from tilework.executor.host.sequences import drops_axis, position, split_lengths
from tilework.graph.builder import Tensor, concatenate, constant, stack
from tilework.importer.data_dependent_sizes import NeedsHost
from tilework.importer.element_types import as_result, type_of
from tilework.importer.registry import TensorSequence, Value, operator
from tilework.system.limits import MAX_UNROLLED


def _constant(x: Tensor) -> np.ndarray:
    if x.value is None:
        raise NeedsHost
    return x.value


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence()


@operator("SequenceConstruct")
def construct(*parts: Tensor) -> TensorSequence:
    return TensorSequence(parts)


@operator("SequenceLength")
def length(sequence: TensorSequence) -> Tensor:
    return constant(np.int64(len(sequence)))


@operator("SequenceAt")
def at(sequence: TensorSequence, index: Tensor) -> Tensor:
    return sequence[position(_constant(index).item(), len(sequence))]


@operator("SequenceInsert")
def insert(sequence: TensorSequence, x: Tensor, index: Tensor | None = None) -> TensorSequence:
    place = position(_constant(index).item(), len(sequence), or_end=True) if index else len(sequence)
    return TensorSequence([*sequence[:place], x, *sequence[place:]])


@operator("SequenceErase")
def erase(sequence: TensorSequence, index: Tensor | None = None) -> TensorSequence:
    place = position(_constant(index).item() if index else -1, len(sequence))
    return TensorSequence(sequence[:place] + sequence[place + 1 :])


@operator("ConcatFromSequence")
def join(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    require(len(sequence) > 0, "the sequence is empty")
    return as_result((stack if new_axis else concatenate)(sequence, axis), type_of(sequence[0]))


@operator("SplitToSequence")
def split(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorSequence:
    if not isinstance(total := x.shape[x.axis(axis)], int):
        raise NeedsHost
    given = _constant(split) if split else None
    if (given.size if given is not None and given.ndim else total // max(1, int(given or 1))) > MAX_UNROLLED:
        raise NeedsHost
    lengths = split_lengths(total, given)
    starts = np.cumsum([0, *lengths]).tolist()
    parts = [x.slice(axis, start, size) for start, size in zip(starts, lengths, strict=False)]
    if drops_axis(given, keepdims):
        parts = [part.squeeze([axis]) for part in parts]
    return TensorSequence(as_result(part, type_of(x)) for part in parts)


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
