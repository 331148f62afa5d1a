"""Turns Python variables into the SSA values that cross the edge of a run-time loop or branch.

`LoopCarried` makes a loop-carried value, and `Merge` makes a branch's result, or phi. A variable may be a pointer or a
tuple, so it crosses as its leaves: the tiles and numbers in it. A tile of offsets that only moves by scalars crosses as
that one scalar. The tile itself stays outside, where it is still seen to be affine. A pointer that changes its array
crosses with that array's number as one more leaf.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilework.core.dtypes import DType
from tilework.language.arrays import Array, Pointer, as_pointer
from tilework.language.choices import OneOf, number_among, possible_arrays
from tilework.language.context import builder
from tilework.language.descriptors import BlockPointer
from tilework.language.rules import earlier_type, pass_on_earlier_type
from tilework.language.sequences import sequence_like
from tilework.language.tiles import Number, Operand, Tile, apply, as_tile, common_type, expand, value_of
from tilework.language.typed_numbers import is_same_constant, untyped
from tilework.tile import ir
from tilework.tile.affine import is_affine, split_scalars


@dataclass(frozen=True, eq=False)
class Unavailable:
    """Stands for a variable that has no one value after a loop or branch. Only reading it is an error."""

    reason: str


class _Changing(OneOf):
    """A choice of array that differs across the edge, so that its number must cross. Any other stays as it is."""


def _flatten(value: Any) -> tuple[Any, list[Operand]]:
    """Split a value into its structure, which a loop or branch must not change, and its leaves."""
    leaves: list[Operand] = []
    return _structure(value, leaves), leaves


def _structure(value: Any, leaves: list[Operand]) -> Any:
    """Return a value's structure, and append its leaves to `leaves`."""
    match value:
        case Tile() | bool() | int() | float() | np.generic():
            leaves.append(value)
            return None
        case Array() if value._flat:
            return _structure(value.pointer(), leaves)
        case Pointer(_Changing(arrays=arrays, which=which), offset):
            return arrays, _structure((which, offset), leaves)
        case Pointer(array, offset):
            return array, _structure(offset, leaves)
        case BlockPointer(descriptor, offsets):
            return descriptor, _structure(offsets, leaves)
        case tuple() | list():
            return [_structure(item, leaves) for item in value]
    return repr(value) if isinstance(value, str | np.dtype) else id(value)


def _unflatten(like: Any, leaves: Iterator[Any]) -> Any:
    """Build a value with the structure of `like` from new leaves. This is the inverse of `_flatten`."""
    match like:
        case Tile() | bool() | int() | float() | np.generic():
            return next(leaves)
        case Array() if like._flat:
            return _unflatten(like.pointer(), leaves)
        case Pointer(_Changing(arrays=arrays)):
            return Pointer(OneOf(arrays, next(leaves)), next(leaves))
        case Pointer():
            return replace(like, offset=next(leaves))
        case BlockPointer(_, offsets):
            return replace(like, offsets=_unflatten(offsets, leaves))
        case tuple() | list():
            return sequence_like(like, [_unflatten(item, leaves) for item in like])
    return like


def _with_arrays_of(value: Any, other: Any, theirs_first: bool) -> Any:
    """Let each pointer in `value` also point into the arrays of its counterpart in `other`, and number them all.

    Done both ways, with `theirs_first` once, this gives the two values one structure.
    """
    if isinstance(value, tuple | list) and isinstance(other, tuple | list) and len(value) == len(other):
        items = [_with_arrays_of(mine, its, theirs_first) for mine, its in zip(value, other, strict=True)]
        return value if all(map(operator.is_, items, value)) else sequence_like(value, items)
    if not all(isinstance(x, Pointer) or (isinstance(x, Array) and x._flat) for x in (value, other)):
        return value
    own, theirs = as_pointer(value), as_pointer(other)
    if own.array is theirs.array or own.dtype != theirs.dtype:
        return value
    arrays = possible_arrays(theirs, own) if theirs_first else possible_arrays(own, theirs)
    which = number_among(arrays, own)
    if any(isinstance(x.array, OneOf) and x.array.which.shape for x in (own, theirs)):
        which = expand(which, own.shape)
    return Pointer(_Changing(arrays, which), own.offset)


def _arrays(value: Any) -> list[Array]:
    """The arrays that the pointers in a value may point into."""
    if isinstance(value, tuple | list):
        return [array for item in value for array in _arrays(item)]
    return list(possible_arrays(value)) if isinstance(value, Pointer) else []


def _layout(value: Any) -> tuple[Any, list[tuple[int, ...]]]:
    """A value's structure, and the shapes of its leaves."""
    structure, leaves = _flatten(value)
    return structure, [getattr(leaf, "shape", ()) for leaf in leaves]


def _type_of(leaf: Operand) -> ir.TileType:
    return ir.TileType(as_tile(leaf).dtype, as_tile(leaf).shape)


def _typed(leaf: Operand, wanted: ir.TileType) -> Tile:
    """Convert a leaf to a tile. A Python number takes the wanted type, if that is of its kind or a higher one."""
    if isinstance(leaf, Number) and common_type([as_tile(0, wanted.dtype), untyped(leaf)]) == wanted.dtype:
        return expand(as_tile(untyped(leaf), wanted.dtype), wanted.shape)
    if _may_narrow(leaf, wanted.dtype):
        return as_tile(leaf, wanted.dtype)
    return as_tile(leaf)


def _may_narrow(leaf: Operand, dtype: DType) -> bool:
    """Whether a leaf is a tile that only a typed number has widened from this type."""
    narrow = earlier_type(value_of(leaf)) if isinstance(leaf, Tile) else None
    return narrow is not None and narrow == dtype


def _base(leaf: Operand) -> ir.Value | None:
    """Write a tile of signed integers as `base + scalars`, and return the base. None for any other leaf."""
    moves = isinstance(leaf, Tile) and leaf.shape and leaf.dtype.kind == "i"
    return split_scalars(value_of(leaf))[0] if moves else None


def _distance(leaf: Operand) -> Tile:
    """The sum of the scalars by which a leaf differs from its `_base`."""
    total = as_tile(0, as_tile(leaf).dtype)
    for op, step in split_scalars(value_of(leaf))[1]:
        total = apply(op, total, Tile(step))
    return total


@dataclass
class _Slot:
    """How one leaf crosses the edge: `sent` gives the IR value that crosses, and `received` rebuilds the leaf."""

    initial: Operand
    base: ir.Value | None  # if set, the leaf is this tile plus a scalar, and only the scalar is carried
    types: list[ir.TileType] = field(default_factory=list)  # those that have been tried, the last being the present one

    def sent(self, leaf: Operand) -> ir.Value:
        return value_of(_typed(leaf, self.types[-1]) if self.base is None else _distance(leaf))

    def received(self, variable: ir.Value, leaves: Sequence[Operand]) -> Tile:
        pass_on_earlier_type([value_of(leaf) for leaf in leaves if isinstance(leaf, Tile)], variable)
        return Tile(variable, self.types[-1].dtype) if self.base is None else Tile(self.base) + Tile(variable)

    def adapt(self, final: Operand) -> bool:
        """Adjust the slot to the leaf's value at the end of a loop's body. True if the body must be traced again.

        That is so if the base has changed, or if a Python number, which has no type of its own, has taken a new one.
        """
        if self.base is not None and _base(final) is not self.base:
            self.base = None
            return True
        kind = _type_of(_typed(final, self.types[-1]))
        if kind in self.types or _type_of(_typed(self.initial, kind)) != kind:
            return False
        self.types.append(kind)
        return True


class LoopCarried:
    """A loop-carried variable: one that a loop assigns, and that has a value before it."""

    def __init__(self, name: str, initial: Any) -> None:
        self.name, self._before = name, initial
        self._scratch_before = len(builder().function.scratch)
        self._start(initial)

    def _start(self, initial: Any) -> None:
        self._initial = initial
        self._structure, leaves = _flatten(initial)
        self._slots = [_Slot(leaf, self._likely_base(leaf), [_type_of(leaf)]) for leaf in leaves]

    def _likely_base(self, leaf: Operand) -> ir.Value | None:
        """Guess whether the loop only adds scalars to this leaf, and if so return its base.

        A wrong guess costs another trace of the body, so what looks like an accumulator is not tried.
        """
        base = _base(leaf)
        counts = base is not None and is_affine(base) and not isinstance(base, ir.Broadcast)
        return base if counts or isinstance(self._initial, Pointer) else None

    def send(self, value: Any) -> list[ir.Value]:
        """The IR values that carry `value` into an iteration."""
        return [slot.sent(leaf) for slot, leaf in zip(self._slots, self._flatten(value)[1], strict=True)]

    def _flatten(self, value: Any) -> tuple[Any, list[Operand]]:
        return _flatten(_with_arrays_of(value, self._initial, theirs_first=True))

    def receive(self, variables: Iterator[ir.Value]) -> Any:
        """Rebuild the variable from the next of the loop's IR variables."""
        leaves = [slot.received(next(variables), [slot.initial]) for slot in self._slots]
        return _unflatten(self._initial, iter(leaves))

    def widen(self, final: Any) -> bool:
        """Let pointers move to the arrays that the body has given them. True if the body must be traced again.

        Call it outside the body.
        """
        wider = _with_arrays_of(self._initial, final, theirs_first=False)
        # Scratch that the body makes is new at each trace, so no number of traces would cover it.
        made = builder().function.scratch[self._scratch_before :]
        if _layout(wider) == _layout(self._initial) or any(getattr(x, "_memory", None) in made for x in _arrays(wider)):
            return False
        self._start(wider)
        return True

    def adapt(self, final: Any) -> bool:
        """Adjust the slots to the value at the end of the body. True if the body must be traced again."""
        structure, leaves = self._flatten(final)
        if structure != self._structure:
            return False
        adapted = [slot.adapt(leaf) for slot, leaf in zip(self._slots, leaves, strict=True)]
        return any(adapted)

    def mismatch(self, final: Any) -> Unavailable | None:
        """Why the value at the end of the body cannot be carried to the next iteration, or None if it can."""
        if isinstance(final, Unavailable):
            return final
        structure, leaves = self._flatten(final)
        if structure != self._structure:
            rule = (
                "only tiles, numbers and pointers of one type, into arrays from outside, can change in a run-time loop"
            )
            return Unavailable(f"'{self.name}' is {self._before!r} before the loop and {final!r} in it; {rule}")
        for slot, leaf in zip(self._slots, leaves, strict=True):
            if (kind := _type_of(_typed(leaf, slot.types[-1]))) != slot.types[-1]:
                return Unavailable(f"'{self.name}' is {slot.types[-1]} before the loop and {kind} in it")
        return None


def _common(leaves: Sequence[Operand]) -> ir.TileType | None:
    """The type that the leaves from both sides of a branch can share, or None if they have none."""
    kinds = {_type_of(leaf) for leaf in leaves if not isinstance(leaf, Number)}
    if not kinds:
        own = {_type_of(leaf) for leaf in leaves}
        return own.pop() if len(own) == 1 else ir.TileType(common_type(list(map(untyped, leaves))))
    for wide, narrow in itertools.permutations([leaf for leaf in leaves if isinstance(leaf, Tile)], 2):
        if wide.dtype != narrow.dtype and wide.shape == narrow.shape and _may_narrow(wide, narrow.dtype):
            return _type_of(narrow)
    kind = ir.TileType(common_type(list(map(untyped, leaves))), next(iter(kinds)).shape)
    return kind if kinds <= {kind} else None


class Merge:
    """Merges the values that the two sides of a run-time branch gave one variable.

    Call `send` before the branch is added to the IR, and `receive` after.
    """

    def __init__(self, name: str, sides: Sequence[Any], blocks: Sequence[ir.Block]) -> None:
        self._blocks = blocks
        sides = list(sides)
        for side, block in enumerate(blocks):
            with builder().inside(block):
                sides[side] = _with_arrays_of(sides[side], sides[1 - side], theirs_first=side == 1)
        self._like = sides[0]
        self._slots: list[tuple[_Slot | None, tuple[Operand, ...]]] = []
        if any(isinstance(value, Unavailable) for value in sides):
            self._like = Unavailable(f"'{name}' has a value on only one side of a run-time branch")
            return
        (structure, first), (other, second) = map(_flatten, sides)
        if structure == other:
            for a, b in zip(first, second, strict=True):
                if is_same_constant(a, b):
                    self._slots.append((None, (a, b)))
                elif kind := _common([a, b]):
                    self._slots.append((_Slot(a, _base(a) if _base(a) is _base(b) else None, [kind]), (a, b)))
            if len(self._slots) == len(first):
                return
        rule = f"must give '{name}' tiles, numbers or pointers of one type"
        self._like = Unavailable(f"the two sides of a run-time branch {rule}, not {sides[0]!r} and {sides[1]!r}")
        self._slots = []

    def send(self) -> None:
        """Make each side's block yield its values."""
        for side, block in enumerate(self._blocks):
            with builder().inside(block):
                block.yields += tuple(slot.sent(leaves[side]) for slot, leaves in self._slots if slot)

    def receive(self, results: Iterator[ir.Value]) -> Any:
        """Rebuild the variable from the next of the branch's results."""
        merged = [slot.received(next(results), leaves) if slot else leaves[0] for slot, leaves in self._slots]
        return _unflatten(self._like, iter(merged))
