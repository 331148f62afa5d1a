"""Symbolic evaluation of the arithmetic that a model does on shapes, over object arrays of sizes."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.symbolic import Size
from tilework.graph.evaluate import rearrange
from tilework.graph.graph import operands_first
from tilework.graph.guards import speculate_at_most, speculate_equal
from tilework.graph.nodes import Cast, Const, Elementwise, Gather, Node, Reduce, Sizes, Slice

MAX_ELEMENTS = 256
FLOAT32_INTEGERS = 2**24  # float32 holds every integer up to here

_EXACT: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "maximum": symbolic.maximum,
    "minimum": symbolic.minimum,
    "abs": lambda a: symbolic.maximum(a, -a),
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda a: 1 - a,
}


class _UnknownError(Exception):
    """Raised where a tensor's value cannot be written as symbolic sizes."""


@dataclass(frozen=True)
class _Ratio:
    """A float quotient of sizes, which is a size again once it is rounded."""

    dividend: Size
    divisor: Size


def sizes_node(values: np.ndarray) -> Node:
    """Make the int64 node for an object array of sizes: a `Const` if all of them are numbers, else a `Sizes`."""
    if all(isinstance(size, int) for size in values.flat):
        return Const(values.astype(np.int64))
    return Sizes(values)


def fold_sizes(node: Node) -> Node:
    """Fold a node whose operands are `Const` or `Sizes`. It is returned unchanged if that would take a guard."""
    if node.dtype not in (dtypes.int64, dtypes.bool_):
        return node
    try:
        values = _value(node, [_value(operand, [], speculate=False) for operand in node.operands], speculate=False)
        return Const(values.astype(bool)) if node.dtype == dtypes.bool_ else sizes_node(values)
    except (_UnknownError, OverflowError):
        return node


def resolve(node: Node) -> list[Size] | None:
    """Evaluate a tensor that decides a shape to symbolic sizes. Returns None if it depends on data.

    Unlike `fold_sizes`, it looks through other element types, and speculates on comparisons that could go either way.
    """
    values: dict[Node, np.ndarray] = {}
    try:
        for each in small_sources(node) or ():
            values[each] = _value(each, [values[operand] for operand in each.operands], speculate=True)
    except _UnknownError:
        return None
    sizes = list(values[node].flat) if values else None
    return None if sizes is None or any(isinstance(size, _Ratio) for size in sizes) else sizes


def is_small(node: Node) -> bool:
    """Whether the node has a static shape, and few enough elements to be part of a shape computation."""
    is_static = all(isinstance(size, int) for size in node.shape)
    return is_static and symbolic.at_most(symbolic.product(node.shape), MAX_ELEMENTS)


def small_sources(node: Node) -> list[Node] | None:
    """The node and all that it depends on, in topological order. None if any of them is not `is_small`."""

    class Large:
        def __contains__(self, each: Any) -> bool:
            return not is_small(each)

    order = operands_first([node], Large())
    return order if order and all(is_small(operand) for each in order for operand in each.operands) else None


def _value(node: Node, operands: list[np.ndarray], speculate: bool) -> np.ndarray:
    """Evaluate one node over sizes, or raise `_UnknownError`. `speculate` allows it to record guards."""
    if not is_small(node):
        raise _UnknownError
    match node:
        case Sizes():
            return node.value
        case Const() if np.isfinite(node.value).all() and (node.value == np.trunc(node.value)).all():
            return _each(int, node.value)
        case Cast():
            return _each(lambda size: _cast(node, size, speculate), *operands)
        case Elementwise():
            return _each(lambda *sizes: _elementwise(node, sizes, speculate), *operands)
        case Reduce() if node.dtype == dtypes.int64 and operands[0].size:
            result = operands[0]
            for axis in node.axes:
                result = np.frompyfunc(_EXACT[node.op], 2, 1).reduce(result, axis, keepdims=True)
            return result
        case Gather() if not all(isinstance(index, int) for index in operands[1].flat):
            raise _UnknownError
        case Slice() if not all(isinstance(start, int) for start in node.starts):
            raise _UnknownError
    moved = rearrange(node, operands, {})
    if moved is None:
        raise _UnknownError
    return moved


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _cast(node: Cast, size: Size | _Ratio, speculate: bool) -> Size:
    if isinstance(size, _Ratio):
        if not dtypes.is_integer(node.to):
            raise _UnknownError
        size = size.dividend // size.divisor
    if node.to == dtypes.bool_:
        return 1 - _is_zero(size, speculate)
    return _within_type(size, node, speculate)


def _within_type(size: Size, node: Node, speculate: bool) -> Size:
    """Return `size` if the node's type holds it exactly, or raise `_UnknownError`: sizes never wrap or round."""
    if node.dtype == dtypes.int64:
        return size
    if node.dtype == dtypes.float16:
        raise _UnknownError
    low, high = (-FLOAT32_INTEGERS, FLOAT32_INTEGERS)
    if not dtypes.is_float(node.dtype):
        low, high = int(dtypes.lowest(node.dtype)), int(dtypes.highest(node.dtype))
    if not (_not_negative(size - low, speculate) and _not_negative(high - size, speculate)):
        raise _UnknownError
    return size


def _elementwise(node: Elementwise, sizes: tuple[Any, ...], speculate: bool) -> Any:
    match node.op, sizes:
        case "floor", (_Ratio(a, b),):
            return a // b
        case "ceil", (_Ratio(a, b),):
            return symbolic.ceil_div(a, b)
        case _ if any(isinstance(size, _Ratio) for size in sizes):
            raise _UnknownError
        case "floor" | "ceil" | "round", (a,):
            return a
        case op, _ if op in _EXACT:
            return _within_type(_EXACT[op](*sizes), node, speculate)
        case op, _ if op in _LOGIC and node.dtype == dtypes.bool_:
            return _LOGIC[op](*sizes)
        case "where", (condition, a, b):
            return a if condition else b
        case "eq" | "ne", (a, b):
            return int(_is_zero(a - b, speculate) == (node.op == "eq"))
        case "lt" | "le", (a, b):
            return int(_not_negative(b - a - (node.op == "lt"), speculate))
        case "div" | "rem", (a, b) if _not_negative(b - 1, speculate):
            if node.op == "div" and dtypes.is_float(node.dtype):
                if not _not_negative(a, speculate):
                    raise _UnknownError
                return _Ratio(a, b) if (exact := symbolic.exact_div(a, b)) is None else exact
            quotient = a // b if _not_negative(a, speculate) else -(-a // b)
            return quotient if node.op == "div" else a - quotient * b
    raise _UnknownError


def _not_negative(size: Size, speculate: bool) -> bool:
    low, high = symbolic.bounds(size)
    if low < 0 <= high and not speculate:
        raise _UnknownError
    return speculate_at_most(0, size)


def _is_zero(size: Size, speculate: bool) -> bool:
    low, high = symbolic.bounds(size)
    if low <= 0 <= high and low != high and not speculate:
        raise _UnknownError
    return speculate_equal(size, 0)
