"""Sequences whose lengths only a run knows, and optionals. A sequence is a list, which is never changed."""

from typing import Any

import numpy as np

from tilework.graph.nodes import require
from tilework.importer.operators.sequences import position, split_lengths
from tilework.importer.registry import host_operator

Arrays = list[np.ndarray]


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


@host_operator("SequenceLength")
def length(sequence: Arrays) -> np.ndarray:
    return np.array(len(sequence), np.int64)


@host_operator("SequenceAt")
def at(sequence: Arrays, index: np.ndarray) -> np.ndarray:
    return sequence[position(index.item(), len(sequence))]


@host_operator("SequenceInsert")
def insert(sequence: Arrays, x: np.ndarray, index: np.ndarray | None = None) -> Arrays:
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
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]
