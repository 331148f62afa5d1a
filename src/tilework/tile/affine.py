"""Affine analysis: restates int32 addresses and masks in the forms that back ends turn into vector loads.

An address is computed in 64 bits, as if its sums and products could not overflow. Cast as a whole, a run of
consecutive int32 offsets could wrap in the middle, and every load would be a gather.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tilework.core import dtypes, scalar
from tilework.tile import ir
from tilework.tile.builder import Builder
from tilework.tile.intervals import interval

_SIGNED = (dtypes.int32, dtypes.int64)
_LINEAR = ("add", "sub", "mul", "neg")
_INT32_END = 2**31
_MODERATE = 2**54  # an index within this can be moved by as much again, and still be followed by the CPU back end
_MAX_DEPTH = 100  # the analysis recurses; what lies deeper is left as it is


def _apply(builder: Builder, op: str, *operands: ir.Value | int) -> ir.Value:
    values = [builder.constant(np.int64(x)) if isinstance(x, int) else x for x in operands]
    return builder.value(ir.Elementwise(op, tuple(values)))


def _rebuilt(builder: Builder, value: ir.Value, change: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """Rebuild an element-wise or unary value with `change` applied to each operand."""
    if isinstance(value, ir.Elementwise):
        return _apply(builder, value.op, *map(change, value.arguments))
    assert isinstance(value, ir.Unary)
    return builder.value(replace(value, x=change(value.x)))


def _fits_int32(value: ir.Value) -> bool:
    low, high = interval(value)
    return -_INT32_END <= low <= high < _INT32_END


def is_unsigned_size(builder: Builder, value: ir.Value) -> bool:
    """Whether a value is one of the builder's `unsigned_sizes`, in any shape. An address treats it as an int32."""
    while isinstance(value, ir.Broadcast | ir.Rearrange):
        value = value.x
    return value in builder.unsigned_sizes


def widen(builder: Builder, value: ir.Value, trusting: bool = True) -> ir.Value:
    """Convert an integer to int64, pushing the cast down through its sums and products to keep it affine.

    If `trusting`, those sums and products are assumed not to overflow, both here and in later masks.
    """
    done: dict[tuple[ir.Value, bool], ir.Value] = {}

    def visit(value: ir.Value, trusting: bool, depth: int) -> ir.Value:
        if (value, trusting) not in done:
            trusted = trusting or value in builder.unwrapped
            is_index = value.dtype in _SIGNED or (trusted and is_unsigned_size(builder, value))
            wide = pushed(value, trusted, depth + 1) if is_index and depth < _MAX_DEPTH else None
            if wide is None or not (trusted or value.dtype == ir.INDEX or _fits_int32(wide)):
                wide = builder.value(ir.Cast(value, ir.INDEX))
            elif trusting and not isinstance(value, ir.Cast):
                builder.unwrapped.add(value)
            done[value, trusting] = wide
        return done[value, trusting]

    def pushed(value: ir.Value, trusting: bool, depth: int) -> ir.Value | None:
        match value:
            case _ if value in builder.unsigned_sizes:
                op, operands = builder.unsigned_sizes[value]
                return _apply(builder, op, *(visit(x, trusting, depth) for x in operands))
            case ir.Cast(x, _, False) if dtypes.is_integer(x.dtype):
                # Narrowing may be meant to drop bits, as at the end of a hash.
                wide = visit(x, trusting and (x.dtype == dtypes.int32 or is_unsigned_size(builder, x)), depth)
                return wide if value.dtype == ir.INDEX or value in builder.unwrapped or _fits_int32(wide) else None
            case ir.Elementwise("shl", (x, ir.Constant(count))) if 0 <= count.item() < 31:
                return _apply(builder, "mul", visit(x, trusting, depth), 1 << int(count.item()))
            case ir.Elementwise("neg", (x,)):
                return _apply(builder, "sub", 0, visit(x, trusting, depth))
            case ir.Broadcast() | ir.Rearrange() | ir.Elementwise("add" | "sub" | "mul"):
                return _rebuilt(builder, value, lambda x: visit(x, trusting, depth))
            case ir.Elementwise("div" | "rem" | "minimum" | "maximum" as op, arguments):
                a, b = (visit(x, False, depth) for x in arguments)
                return _apply(builder, op, a, b) if interval(a)[0] >= 0 and interval(b)[0] >= 0 else None
        return None

    return visit(value, trusting, 0)


def mask_bounds(builder: Builder, mask: ir.Value, depth: int = 0) -> list[ir.Bound]:
    """Restate a mask as bounds checks that hold exactly where it does.

    A back end can test such a check at the two ends of a run of elements.
    """
    match mask:
        case _ if depth > _MAX_DEPTH:
            pass
        case ir.Constant(number) if number:
            return []
        case ir.Elementwise("and", parts):
            return [bound for part in parts for bound in mask_bounds(builder, part, depth + 1)]
        case ir.Broadcast(x):
            return mask_bounds(builder, x, depth + 1)
        case ir.Rearrange(x):
            bounds = [(bound, bound.index.shape) for bound in mask_bounds(builder, x, depth + 1)]
            if all(shape in ((), x.shape) for _, shape in bounds):
                return [
                    replace(bound, index=builder.value(replace(mask, x=bound.index))) if shape else bound
                    for bound, shape in bounds
                ]
        case ir.Elementwise("lt" | "le" as op, (a, b)) if a.dtype in _SIGNED and bool(a.shape) != bool(b.shape):
            index, limit = (widen(builder, x, trusting=False) for x in (a, b))
            low, high = interval(index if a.shape else limit)
            if -_MODERATE < low <= high < _MODERATE:
                return [_below(builder, index, limit, op) if a.shape else _above(builder, limit, index, op)]
    hidden = builder.value(ir.Cast(_apply(builder, "not", _compared_in_64_bits(builder, mask)), ir.INDEX))
    return [ir.Bound(hidden, builder.constant(np.int64(1)))]


def _compared_in_64_bits(builder: Builder, mask: ir.Value) -> ir.Value:
    """Rebuild a mask so that it compares indices in 64 bits, as addresses are computed.

    If an offset wrapped in the mask and not in the address, the mask would let the access run past its end.
    """

    @functools.cache
    def visit(value: ir.Value, depth: int) -> ir.Value:
        match value:
            case ir.Elementwise(op, (a, b)) if scalar.OPS[op].compares and (
                a.dtype in _SIGNED or any(is_unsigned_size(builder, x) for x in (a, b))
            ):
                wide = [widen(builder, x, trusting=False) for x in (a, b)]
                return value if all(map(_fits_int32, wide)) else _apply(builder, op, *wide)
            case ir.Broadcast() | ir.Rearrange() | ir.Elementwise("and" | "or" | "xor" | "not") if depth < _MAX_DEPTH:
                return _rebuilt(builder, value, lambda x: visit(x, depth + 1))
        return value

    return visit(mask, 0)


def _clamped(builder: Builder, limit: ir.Value, index: ir.Value) -> ir.Value:
    """Clamp `limit` to just outside the index's range.

    Comparisons keep their results, and later sums cannot overflow.
    """
    low, high = interval(index)
    return _apply(builder, "maximum", _apply(builder, "minimum", limit, high + 1), low - 1)


def _below(builder: Builder, index: ir.Value, limit: ir.Value, op: str) -> ir.Bound:
    """Return the bound for `index < limit`, or `index <= limit` if `op` is "le"."""
    origin = min(interval(index)[0], 0)
    size = _apply(builder, "add", _clamped(builder, limit, index), (op == "le") - origin)
    return ir.Bound(_apply(builder, "sub", index, origin), _apply(builder, "maximum", size, 0))


def _above(builder: Builder, index: ir.Value, limit: ir.Value, op: str) -> ir.Bound:
    """Return the bound for `index > limit`, or `index >= limit` if `op` is "le"."""
    negated = _apply(builder, "sub", 0, _clamped(builder, limit, index))
    return _below(builder, _apply(builder, "sub", 0, index), negated, op)


def _tiles_behind(value: ir.Value) -> Iterator[ir.Value]:
    """Yield a tile and all the tiles that it is computed from, each once."""
    seen, pending = set(), [value]
    while pending:
        if (tile := pending.pop()).shape and tile not in seen:
            seen.add(tile)
            pending += tile.operands
            yield tile


def _keeps_affine(tile: ir.Value) -> bool:
    match tile:
        case ir.Elementwise("mul", (a, b)) if a.shape and b.shape:
            return False
        case ir.Iota() | ir.Broadcast() | ir.Rearrange() | ir.Elementwise("add" | "sub" | "mul") | ir.Cast():
            return tile.dtype in _SIGNED
    return False


def is_affine(value: ir.Value) -> bool:
    """Whether a tile is a sum of scalars, and of ranges times scalars."""
    return all(count < _MAX_DEPTH and _keeps_affine(tile) for count, tile in enumerate(_tiles_behind(value)))


def is_straight(index: ir.Value, may_wrap: bool = False) -> bool:
    """Whether an index is affine and cannot wrap, so that it is least and greatest at the ends of each axis."""
    low, high = interval(index)
    if not is_affine(index) or not (may_wrap or high - low < 2**63):
        return False
    return all(tile.dtype == ir.INDEX for tile in _tiles_behind(index))


def _spread(value: ir.Value) -> int:
    """A limit on how far apart a tile's elements are. The scalars that were added to it make no difference."""
    match value:
        case _ if not value.shape:
            return 0
        case ir.Broadcast(x) | ir.Rearrange(x):
            return _spread(x)
        case ir.Elementwise("add" | "sub", (a, b)) if not (a.shape and b.shape):
            return _spread(a) + _spread(b)
    low, high = interval(value)
    return high - low


def without_wrapping(builder: Builder, offset: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Strip from an offset the `% n`, `minimum` or `where` that keeps its columns in range.

    Returns the plain offset and the scalar condition under which it equals the original, or None if there is nothing to
    strip. Only tiles at an edge fail that condition, so the rest can be read in whole vectors.
    """
    conditions: list[ir.Value] = []

    @functools.cache
    def end(value: ir.Value, last: bool) -> ir.Value:
        match value:
            case ir.Iota(length):
                return builder.constant(np.int64((length - 1) * last))
            case ir.Broadcast(x) | ir.Rearrange(x):
                return end(x, last)
        return _rebuilt(builder, value, lambda x: end(x, last)) if value.shape else value

    def within(x: ir.Value, limit: ir.Value, op: str) -> ir.Value | None:
        unwrapped = set(builder.unwrapped)
        run, size = widen(builder, x), widen(builder, limit, trusting=False)
        builder.unwrapped = unwrapped  # that it does not overflow is tested here, not trusted
        if limit.shape or not is_straight(run, may_wrap=True) or sum(length > 1 for length in run.shape) != 1:
            return None
        if _spread(run) >= 2**63:  # a shorter run cannot wrap between two ends that pass the tests below
            return None
        for last in (False, True):
            at = end(run, last)
            conditions.extend([_apply(builder, "le", 0, at), _apply(builder, op, at, size)])
            conditions.append(_apply(builder, "lt", at, _INT32_END))
        return run

    @functools.cache
    def visit(value: ir.Value, axis: int, depth: int) -> ir.Value:
        if not value.shape or value.shape[axis] == 1 or depth > _MAX_DEPTH:
            return value
        match value.x if isinstance(value, ir.Cast) and value.x.dtype in _SIGNED else value:
            case ir.Elementwise("rem" | "minimum" as op, (x, limit)):
                return within(x, limit, "lt" if op == "rem" else "le") or value
            case ir.Elementwise("where", (ir.Elementwise("lt", (x, limit)), chosen, _)) if chosen is x:
                return (within(x, limit, "lt") if x.shape == value.shape else None) or value
        if isinstance(value, ir.Rearrange):
            return _rebuilt(builder, value, lambda x: visit(x, value.axes[axis] or 0, depth + 1))
        linear = isinstance(value, ir.Broadcast) or (isinstance(value, ir.Elementwise) and value.op in _LINEAR)
        return _rebuilt(builder, value, lambda x: visit(x, axis, depth + 1)) if linear else value

    simple = visit(offset, -1, 0)
    return (simple, functools.reduce(functools.partial(_apply, builder, "and"), conditions)) if conditions else None


def split_scalars(value: ir.Value) -> tuple[ir.Value, list[tuple[str, ir.Value]]]:
    """Split a tile into a base tile and the scalars that were added to it or subtracted from it."""
    steps: list[tuple[str, ir.Value]] = []
    while value.shape:
        match value:
            case ir.Elementwise("add" | "sub" as op, (tile, step)) if not step.shape:
                steps.append((op, step))
            case ir.Elementwise("add", (step, tile)) if not step.shape:
                steps.append(("add", step))
            case _:
                break
        value = tile
    return value, steps
