"""The reference evaluator, which defines the meaning of every primitive in NumPy.

It folds constants, and is the oracle that passes and kernels are tested against.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilework.core import dtypes, scalar, symbolic
from tilework.core.errors import InputError, ModelError
from tilework.core.symbolic import Size
from tilework.graph import nodes
from tilework.graph.graph import Graph
from tilework.graph.nodes import Node
from tilework.graph.scans import check_indices
from tilework.system.stored_types import StorageCodec


def evaluate(
    graph: Graph, feeds: Mapping[str, np.ndarray], dimensions: Mapping[str, int] | None = None
) -> dict[str, np.ndarray]:
    """Compute the graph's outputs. Feeds and results have the types that the model declares.

    `dimensions` gives the named dimensions that no input's shape determines.
    """
    codec, outputs = StorageCodec(), set(graph.outputs.values())
    stored = dict(zip(feeds, codec.stored(list(feeds.values())), strict=True))
    values = {node: value for node, value in each_value(graph, stored, dimensions) if node in outputs}
    results = [np.array(values[node], order="C") for node in graph.outputs.values()]
    types = [graph.types.get(name, node.dtype) for name, node in graph.outputs.items()]
    return dict(zip(graph.outputs, codec.restored(results, types), strict=True))


def each_value(
    graph: Graph, feeds: Mapping[str, np.ndarray], dimensions: Mapping[str, int] | None = None
) -> Iterator[tuple[Node, np.ndarray]]:
    """Yield every node with its value, in topological order. The feeds have their `dtypes.storage` types."""
    feeds = {nodes.RANDOM_SEED: np.zeros(2, np.uint64), **feeds}
    bound, order = _bind(graph, feeds, dict(dimensions or {})), graph.nodes()
    last_user = {operand: node for node in order for operand in node.operands}
    values: dict[Node, np.ndarray] = {}
    for node in order:
        if isinstance(node, nodes.Input):
            values[node] = feeds[node.name]
        else:
            values[node] = evaluate_node(node, [values[operand] for operand in node.operands], bound)
        yield node, values[node]
        for operand in set(node.operands):
            if last_user[operand] is node:
                del values[operand]


def evaluate_node(node: Node, operand_values: list[np.ndarray], dimensions: Mapping[str, int]) -> np.ndarray:
    """Compute any node but an `Input` from its operands' values. The result may share memory with them."""
    with np.errstate(all="ignore"):
        return np.asarray(_compute(node, operand_values, dimensions), node.dtype)


def rearrange(node: Node, values: list[np.ndarray], dimensions: Mapping[str, int]) -> np.ndarray | None:
    """Evaluate a node that only moves elements, or return None for any other. The elements may be symbolic sizes."""
    match node:
        case nodes.Reshape():
            return values[0].reshape(_numbers(node.shape, dimensions))
        case nodes.Transpose():
            return values[0].transpose(node.order)
        case nodes.Broadcast():
            return np.broadcast_to(values[0], _numbers(node.shape, dimensions))
        case nodes.Slice():
            ranges = zip(_numbers(node.starts, dimensions), node.steps, _numbers(node.shape, dimensions), strict=True)
            result = values[0]
            for axis, (start, step, size) in enumerate(ranges):
                leading = (slice(None),) * axis
                result = result[(*leading, slice(start, None, step))][(*leading, slice(size))]
            return result
        case nodes.Concat():
            return np.concatenate(values, node.axis)
        case nodes.Gather():
            x, indices = values[0], values[1].astype(np.int64)
            check_indices(indices, x.shape[node.axis])
            return np.asarray(np.take(x, indices, node.axis), x.dtype)
    return None


def _compute(node: Node, values: list[np.ndarray], dimensions: Mapping[str, int]) -> np.ndarray:
    if isinstance(node, nodes.MatMulLike):  # 16-bit floats are widened exactly, and summed in the accumulator's type
        values = [x.astype(node.dtype) if nodes.is_16_bit_float(x.dtype) else x for x in values]
    match node:
        case nodes.Const():
            return node.value
        case nodes.Sizes():
            return np.array(_numbers(list(node.value.flat), dimensions), np.int64).reshape(node.value.shape)
        case nodes.Iota():
            return np.arange(symbolic.evaluate(node.length, dimensions))
        case nodes.Elementwise():
            return scalar.compute(node.op, *values)
        case nodes.Cast():
            return scalar.cast(values[0], node.to)
        case nodes.Bitcast():
            return values[0].view(node.to)
        case nodes.Lookup():
            return np.asarray(node.table[values[0].view(np.uint8)])
        case nodes.SelfEvaluating():
            return node.compute(_numbers(node.shape, dimensions), *values)
        case nodes.Custom():
            raise ModelError(f"{', '.join(node.origin)}: a user's operator has no meaning outside its kernel")
        case nodes.BlockQuantizedMatMul():
            a, packed, scales, zeros = values
            codes = packed[..., None] >> np.arange(0, 8, node.bits, dtype=np.uint8) & (2**node.bits - 1)
            weights = (codes.reshape(*scales.shape, -1) - zeros[..., None]) * scales[..., None]
            return _matmul(a, weights.reshape(len(scales), -1).T)
        case nodes.Quantize():
            x, scale, zero = values
            return scalar.cast(np.asarray(np.rint(x / scale) + zero.astype(np.float32)), node.dtype)
        case nodes.Dequantize():
            x, scale, zero = values
            return np.asarray((x.astype(np.int32) - zero.astype(np.int32)).astype(np.float32) * scale)
        case nodes.Pad():
            return _pad(values[0], _numbers(node.before, dimensions), _numbers(node.shape, dimensions), values[1])
        case nodes.Reduce():
            return scalar.reduce(node.op, values[0], node.axes)
        case nodes.MatMul():
            return _matmul(*values)
        case nodes.Conv():
            return _conv(node, values, dimensions)
        case nodes.Pool():
            fill = np.array(scalar.identity(node.op, node.dtype), node.dtype)
            result = np.full(_numbers(node.shape, dimensions), fill)
            for _, pixels in _taps(values[0], node.window, fill, dimensions):
                result = scalar.compute(node.op, result, pixels)
            return result
        case nodes.Softmax():
            return _softmax(values[0], node.axis)
        case nodes.Normalize():
            wide = values[0].astype(np.float64)
            count = np.prod([wide.shape[axis] for axis in node.axes])
            centred = wide - wide.sum(node.axes, keepdims=True) / count
            return np.asarray(centred / np.sqrt((centred**2).sum(node.axes, keepdims=True) / count + node.epsilon))
        case nodes.Attention():
            return _attention(node, node.by_field(values))
    moved = rearrange(node, values, dimensions)
    if moved is None:
        raise TypeError(f"{node} has no value of its own")
    return moved


def _bind(graph: Graph, feeds: Mapping[str, np.ndarray], dimensions: dict[str, int]) -> dict[str, int]:
    """Read the named dimensions off the feeds, and check the feeds' types and shapes and the graph's guards."""
    for node in graph.inputs:
        if node.name not in feeds:
            raise InputError(f"input {node.name!r} is missing")
        value = feeds[node.name]
        pairs = zip(node.shape, value.shape, strict=False)
        for size, given in pairs:
            if symbolic.symbols(size) == {str(size)}:
                dimensions.setdefault(str(size), given)
        expected = _numbers(node.shape, dimensions) if value.ndim == node.rank else []
        if value.dtype != node.dtype or value.ndim != node.rank or tuple(expected) != value.shape:
            raise InputError(f"input {node.name!r} is {value.dtype}{value.shape}, not {node.dtype}{node.shape}")
    for guard in graph.guards:
        if not guard.holds(dimensions):
            raise InputError(f"the graph assumes {guard.value} {'==' if guard.exact else '>='} 0")
    return dimensions


def _numbers(sizes: Sequence[Size], dimensions: Mapping[str, int]) -> list[int]:
    return [symbolic.evaluate(size, dimensions) for size in sizes]


def _pad(x: np.ndarray, before: list[int], shape: list[int], fill: np.ndarray) -> np.ndarray:
    result = np.full(shape, fill, x.dtype)
    result[tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))] = x
    return result


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype in nodes.BYTES:
        # Sums of 8-bit products are exact in float64, where BLAS computes them.
        return np.asarray(a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(dtypes.int32)
    return np.asarray(a @ b)


def _taps(
    x: np.ndarray, window: nodes.Window, fill: np.ndarray, dimensions: Mapping[str, int]
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yield each tap of the filter, with the [N, C, *outputs] input elements that it reads."""
    before, outputs = _numbers(window.before, dimensions), _numbers(window.outputs, dimensions)
    lengths = [count * stride for count, stride in zip(outputs, window.strides, strict=True)]
    axes = zip(before, x.shape[2:], lengths, window.taps, window.dilations, strict=True)
    space = [max(start + size, length + (taps - 1) * dilation) for start, size, length, taps, dilation in axes]
    padded = _pad(x, [0, 0, *before], [*x.shape[:2], *space], fill)
    for tap in itertools.product(*map(range, window.taps)):
        ranges = zip(tap, window.dilations, lengths, window.strides, strict=True)
        spans = [slice(at * dilation, at * dilation + length, stride) for at, dilation, length, stride in ranges]
        yield tap, padded[(slice(None), slice(None), *spans)]


def _conv(node: nodes.Conv, values: list[np.ndarray], dimensions: Mapping[str, int]) -> np.ndarray:
    x, weight, fill = values
    shape = _numbers(node.shape, dimensions)
    filters, depth, area = shape[1] // node.groups, weight.shape[1], int(np.prod(shape[2:]))
    total = np.zeros((shape[0], node.groups, filters, area), node.dtype)
    for tap, pixels in _taps(x, node.window, fill, dimensions):
        matrix = np.ascontiguousarray(np.moveaxis(weight, (0, 1), (-2, -1))[tap]).reshape(node.groups, filters, depth)
        total += _matmul(matrix, pixels.reshape(shape[0], node.groups, depth, area))
    return total.reshape(shape)


def _softmax(x: np.ndarray, axis: int) -> np.ndarray:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _attention(node: nodes.Attention, given: Mapping[str, np.ndarray]) -> np.ndarray:
    key, value = (given[name].repeat(node.group, -3) if node.group > 1 else given[name] for name in ("key", "value"))
    scores = given["query"] @ key.swapaxes(-1, -2) * node.scale
    if node.soft_cap > 0:
        scores = np.tanh(scores / node.soft_cap) * node.soft_cap
    if node.masked_score is None:
        visible = _visible_keys(node, given, scores.shape)
    else:
        visible, scores = np.ones(scores.shape, bool), np.where(given.get("mask", True), scores, node.masked_score)
    scores = np.where(visible, scores + given.get("bias", 0), -np.inf)
    sinks = np.broadcast_to(given.get("sinks", np.array(-np.inf, node.dtype)), (*scores.shape[:-1], 1))
    weights = np.where(visible, _softmax(np.concatenate([scores, sinks], -1), -1)[..., :-1], 0)
    if node.nan_guard:
        weights[np.isnan(weights)] = 0
    # A hidden value is left out, since 0 times NaN or infinity is NaN.
    finite = np.isfinite(value)
    result = _matmul(weights, np.where(finite, value, 0))
    for at in sorted(set(np.nonzero(~finite)[-2].tolist())):
        taken = visible[..., at, None] & ~finite[..., at, None, :]
        result += np.where(taken, weights[..., at, None] * value[..., at, None, :], 0)
    return result


def _visible_keys(node: nodes.Attention, given: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """A boolean array of the scores' shape, which is true where a query sees a key."""
    keys, (before, after) = np.arange(shape[-1]), node.window
    ahead = keys - (np.arange(shape[-2])[:, None] + given.get("offset", 0))
    visible = np.ones(shape, bool) & given.get("mask", True) & (given.get("bias", 0) != -np.inf)
    visible &= keys < given.get("key_lengths", shape[-1])
    if node.causal:
        visible &= ahead <= 0
    if before is not None:
        visible &= ahead >= -before
    if after is not None:
        visible &= ahead <= after
    return np.asarray(visible)
