"""Optionals, and sequences whose lengths are known only at run time. A sequence is a list that is never changed."""

from typing import Any

import numpy as np

from tilework.core.errors import require
from tilework.executor.host.registry import host_operator

Arrays = list[np.ndarray]


def position(index: int, length: int, or_end: bool = False) -> int:
    """Resolve an index into a sequence, which may be negative. `or_end` allows the position after the last."""
    require(-length <= index < length + or_end, f"position {index} is out of range for a sequence of length {length}")
    return index + length * (index < 0)


def split_lengths(total: int, split: np.ndarray | None) -> list[int]:
    """The lengths of SplitToSequence's parts, from a list of them or from one length for all."""
    if split is not None and split.ndim:
        require(bool(split.sum() == total and (split >= 0).all()), f"cannot split {total} into {split.tolist()}")
        return list(split.tolist())
    each = 1 if split is None else int(split)
    require(each > 0, f"cannot split into parts of {each}")
    return [min(each, total - start) for start in range(0, total, each)]


def drops_axis(split: np.ndarray | None, keepdims: int) -> bool:
    """Whether SplitToSequence's parts lose the axis. PyTorch exports `unbind` with a `split` of 1, and expects that."""
    return not keepdims and (split is None or (split.ndim == 0 and split.item() == 1))


@host_operator("Identity")
def identity(x: Any) -> Any:
    return x


@host_operator("Optional")
def optional(x: Any = None, *, type: object = None) -> Any:
    return x


@host_operator("OptionalHasElement")
def has_element(x: Any = None) -> np.ndarray:
    return np.array(x is not None)


@host_operator("OptionalGetElement")
def get_element(x: Any) -> Any:
    require(x is not None, "the optional is empty")
    return x


@host_operator("SequenceConstruct")
def construct(*parts: np.ndarray) -> Arrays:
    require(all(isinstance(each, np.ndarray) for each in parts), "it takes only tensors")
    return list(parts)


@host_operator("SequenceLength")
def length(sequence: Arrays) -> np.ndarray:
    return np.array(len(sequence), np.int64)


@host_operator("SequenceAt")
def at(sequence: Arrays, index: np.ndarray) -> np.ndarray:
    return sequence[position(index.item(), len(sequence))]


@host_operator("SequenceInsert")
def insert(sequence: Arrays, x: np.ndarray, index: np.ndarray | None = None) -> Arrays:
    require(all(each.dtype == x.dtype for each in sequence[:1]), f"the sequence holds another type than {x.dtype}")
    place = len(sequence) if index is None else position(index.item(), len(sequence), or_end=True)
    return [*sequence[:place], x, *sequence[place:]]


@host_operator("SequenceErase")
def erase(sequence: Arrays, index: np.ndarray | None = None) -> Arrays:
    place = position(-1 if index is None else index.item(), len(sequence))
    return sequence[:place] + sequence[place + 1 :]


@host_operator("ConcatFromSequence")
def join(sequence: Arrays, *, axis: int, new_axis: int = 0) -> np.ndarray:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@host_operator("SplitToSequence")
def split(x: np.ndarray, split: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1) -> Arrays:
    lengths = split_lengths(x.shape[axis], split)
    parts = np.split(x, np.cumsum(lengths, dtype=int), axis)[:-1]
    return [part.squeeze(axis) for part in parts] if drops_axis(split, keepdims) else parts
