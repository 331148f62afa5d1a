"""How variables cross the edge of a run-time loop or branch.

A variable may be a pointer or a tuple, so it crosses as its leaves: the tiles and numbers in it. A tile of offsets that
only moves by scalars crosses as that one scalar. The tile itself stays outside, where it is still seen to be affine.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilework.language.arrays import Array
from tilework.language.context import builder
from tilework.language.descriptors import BlockPointer
from tilework.language.pointers import OneOf, Pointer, as_pointer, choices
from tilework.language.tiles import Number, Operand, Tile, apply, as_tile, common_type, expand, value_of
from tilework.tile import ir
from tilework.tile.affine import is_affine, split_scalars


@dataclass(frozen=True, eq=False)
class Unavailable:
    """Stands for a variable that has no one value after a loop or branch. Only reading it is an error."""

    reason: str


def _take_apart(value: Any) -> tuple[Any, list[Operand]]:
    """An outline of what must not change, and the leaves."""
    leaves: list[Operand] = []
    return _outline(value, leaves), leaves


def _outline(value: Any, leaves: list[Operand]) -> Any:
    match value:
        case Tile() | bool() | int() | float() | np.generic():
            leaves.append(value)
            return None
        case Array() if value._flat:
            return _outline(value.pointer(), leaves)
        case Pointer(array, offset):
            return array, _outline(offset, leaves)
        case BlockPointer(descriptor, offsets):
            return descriptor, _outline(offsets, leaves)
        case tuple() | list():
            return [_outline(item, leaves) for item in value]
    return repr(value) if isinstance(value, str | np.dtype) else id(value)


def _put_together(like: Any, leaves: Iterator[Any]) -> Any:
    match like:
        case Tile() | bool() | int() | float() | np.generic():
            return next(leaves)
        case Array() if like._flat:
            return _put_together(like.pointer(), leaves)
        case Pointer():
            return replace(like, offset=next(leaves))
        case BlockPointer(_, offsets):
            return replace(like, offsets=_put_together(offsets, leaves))
        case tuple() | list():
            items = [_put_together(item, leaves) for item in like]
            return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)
    return like


def _type_of(leaf: Operand) -> ir.TileType:
    return ir.TileType(as_tile(leaf).dtype, as_tile(leaf).shape)


def _typed(leaf: Operand, wanted: ir.TileType) -> Tile:
    """A leaf as a tile. A Python number takes the wanted type, if that is of its kind or a higher one."""
    if isinstance(leaf, Number) and common_type([as_tile(0, wanted.dtype), leaf]) == wanted.dtype:
        return expand(as_tile(leaf, wanted.dtype), wanted.shape)
    return as_tile(leaf)


def _base(leaf: Operand) -> ir.Value | None:
    """The tile of integers that a leaf is a scalar away from."""
    moves = isinstance(leaf, Tile) and leaf.shape and leaf.dtype.kind == "i"
    return split_scalars(value_of(leaf))[0] if moves else None


def _distance(leaf: Operand) -> Tile:
    total = as_tile(0, as_tile(leaf).dtype)
    for op, step in split_scalars(value_of(leaf))[1]:
        total = apply(op, total, Tile(step))
    return total


@dataclass
class _Slot:
    initial: Operand
    base: ir.Value | None
    types: list[ir.TileType] = field(default_factory=list)  # those that have been tried, the last being the present one

    def sent(self, leaf: Operand) -> ir.Value:
        return value_of(_typed(leaf, self.types[-1]) if self.base is None else _distance(leaf))

    def received(self, variable: ir.Value) -> Tile:
        return Tile(variable, self.types[-1].dtype) if self.base is None else Tile(self.base) + Tile(variable)

    def adapt(self, final: Operand) -> bool:
        """Whether another trial of the body is needed. A Python number has no type: it takes the one that it gets."""
        if self.base is not None and _base(final) is not self.base:
            self.base = None
            return True
        kind = _type_of(_typed(final, self.types[-1]))
        if kind in self.types or _type_of(_typed(self.initial, kind)) != kind:
            return False
        self.types.append(kind)
        return True


class Carried:
    """A variable that a loop assigns, and that has a value before it."""

    def __init__(self, name: str, initial: Any) -> None:
        self.name, self._initial = name, initial
        self._outline, leaves = _take_apart(initial)
        self._slots = [_Slot(leaf, self._likely_base(leaf), [_type_of(leaf)]) for leaf in leaves]

    def _likely_base(self, leaf: Operand) -> ir.Value | None:
        """A wrong guess costs another trial of the body, so an accumulator is not tried."""
        base = _base(leaf)
        counts = base is not None and is_affine(base) and not isinstance(base, ir.Broadcast)
        return base if counts or isinstance(self._initial, Pointer) else None

    def send(self, value: Any) -> list[ir.Value]:
        return [slot.sent(leaf) for slot, leaf in zip(self._slots, _take_apart(value)[1], strict=True)]

    def receive(self, variables: Iterator[ir.Value]) -> Any:
        return _put_together(self._initial, iter([slot.received(next(variables)) for slot in self._slots]))

    def adapt(self, final: Any) -> bool:
        outline, leaves = _take_apart(final)
        if outline != self._outline:
            return False
        adapted = [slot.adapt(leaf) for slot, leaf in zip(self._slots, leaves, strict=True)]
        return any(adapted)

    def mismatch(self, final: Any) -> Unavailable | None:
        if isinstance(final, Unavailable):
            return final
        outline, leaves = _take_apart(final)
        if outline != self._outline:
            rule = "only tiles, numbers and pointers into one array can change in a run-time loop"
            return Unavailable(f"'{self.name}' is {self._initial!r} before the loop and {final!r} in it; {rule}")
        for slot, leaf in zip(self._slots, leaves, strict=True):
            if (kind := _type_of(_typed(leaf, slot.types[-1]))) != slot.types[-1]:
                return Unavailable(f"'{self.name}' is {slot.types[-1]} before the loop and {kind} in it")
        return None


def _common(leaves: Sequence[Operand]) -> ir.TileType | None:
    kinds = {_type_of(leaf) for leaf in leaves if not isinstance(leaf, Number)}
    kind = ir.TileType(common_type(leaves), next(iter(kinds)).shape if kinds else ())
    return kind if kinds <= {kind} else None


class Merge:
    """What the two sides of a branch gave one variable. `send` it before the branch is added, and `receive` after."""

    def __init__(self, name: str, sides: Sequence[Any], blocks: Sequence[ir.Block]) -> None:
        self._blocks = blocks
        self._arrays: list[Array] = []
        pointers = [as_pointer(x) for x in sides if isinstance(x, Pointer) or (isinstance(x, Array) and x._flat)]
        if len(pointers) == 2 and pointers[0].array is not pointers[1].array and pointers[0].dtype == pointers[1].dtype:
            sides = list(map(self._numbered, pointers, blocks))
        self._like = sides[0]
        self._slots: list[tuple[_Slot | None, tuple[Operand, ...]]] = []
        if any(isinstance(value, Unavailable) for value in sides):
            self._like = Unavailable(f"'{name}' has a value on only one side of a run-time branch")
            return
        (outline, first), (other, second) = map(_take_apart, sides)
        if outline == other:
            for a, b in zip(first, second, strict=True):
                if a is b:
                    self._slots.append((None, (a, b)))
                elif kind := _common([a, b]):
                    self._slots.append((_Slot(a, _base(a) if _base(a) is _base(b) else None, [kind]), (a, b)))
            if len(self._slots) == len(first):
                return
        rule = f"must give '{name}' tiles, numbers or pointers of one type"
        self._like = Unavailable(f"the two sides of a run-time branch {rule}, not {sides[0]!r} and {sides[1]!r}")
        self._slots = []

    def _numbered(self, pointer: Pointer, block: ir.Block) -> tuple[Tile, Tile]:
        """Where the sides point into different arrays, what crosses is the number of one, and the offset."""
        arrays, which = choices(pointer)
        with builder().inside(block):
            number = which + len(self._arrays)
        self._arrays += arrays
        return number, pointer.offset

    def send(self) -> None:
        for side, block in enumerate(self._blocks):
            with builder().inside(block):
                block.yields += tuple(slot.sent(leaves[side]) for slot, leaves in self._slots if slot)

    def receive(self, results: Iterator[ir.Value]) -> Any:
        merged = [slot.received(next(results)) if slot else leaves[0] for slot, leaves in self._slots]
        value = _put_together(self._like, iter(merged))
        return Pointer(OneOf(self._arrays, value[0]), value[1]) if self._arrays and merged else value
