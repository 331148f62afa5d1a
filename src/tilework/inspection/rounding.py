"""Monte Carlo arithmetic: evaluates a graph with random rounding errors, to tell whether they explain a result."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from tilework.core import dtypes
from tilework.graph import nodes
from tilework.graph.evaluate import evaluate_node
from tilework.graph.graph import Graph
from tilework.graph.nodes import Node
from tilework.graph.scans import TopK

MARGIN = 8  # errors of this many times what noise gives still count as rounding
_SEEDS = 2
# Relative errors. A long sum or a polynomial is off by several last bits, and a conversion by half of one.
_ERRORS = {"float64": 2.0**-49, "float32": 2.0**-20, "float16": 2.0**-10, "f16": 2.0**-10, "bf16": 2.0**-7}
_EXACT_OPS = {"maximum", "minimum", "neg", "abs", "rem", "where", "floor", "ceil", "round", "eq", "ne", "lt", "le"}
_EXACT = nodes.Movement | nodes.Input | nodes.Const | nodes.Cast | nodes.Bitcast | nodes.Lookup | TopK


def narrowed_to(graph: Graph) -> str | None:
    """The narrow type in which any float32 tensor of the graph may be stored, if there is one."""
    if graph.precision.name:
        return None if graph.precision.name == "f32" else graph.precision.name
    has_halves = bool(graph.halves) or any(node.dtype == dtypes.float16 for node in graph.nodes())
    return "f16" if has_halves and graph.precision.device_multiplies_halves else None


def noisy_values(
    graph: Graph, feeds: Mapping[str, np.ndarray], dimensions: Mapping[str, int], wanted: Collection[Node]
) -> Iterator[dict[Node, np.ndarray]]:
    """The wanted nodes' values in each of a few trials.

    A node that rounds gets noise on its result and on its operands, which stands for the errors inside a sum that
    cancels. Each trial is repeated with the opposite noise, so that a value on the edge of a step falls both ways.
    """
    order, narrow = graph.nodes(), narrowed_to(graph)
    last_user = {operand: node for node in order for operand in node.operands}
    for trial in range(2 * _SEEDS):
        noise = _Noise(np.random.default_rng(trial // 2), (-1) ** trial, _ERRORS[narrow] if narrow else 0)
        values: dict[Node, np.ndarray] = {}
        for node in order:
            if isinstance(node, nodes.Input):
                values[node] = feeds[node.name]
                continue
            disturb = noise.add_to if _rounds(node) or (narrow and not isinstance(node, nodes.Movement)) else np.asarray
            operands = {each: disturb(values[each]) for each in dict.fromkeys(node.operands)}
            values[node] = disturb(evaluate_node(node, [operands[each] for each in node.operands], dimensions))
            for each in operands:
                if last_user[each] is node and each not in wanted:
                    del values[each]
        yield {node: values[node] for node in wanted}


def _rounds(node: Node) -> bool:
    """Whether computing the node may round its result."""
    if isinstance(node, nodes.Elementwise | nodes.Reduce | nodes.Pool):
        return node.op not in _EXACT_OPS
    return not isinstance(node, _EXACT)


class _Noise:
    """Adds random relative errors to floats, of about the size of their type's rounding."""

    def __init__(self, random: np.random.Generator, sign: int, least_error: float) -> None:
        self._random, self._sign, self._least_error = random, sign, least_error

    def add_to(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.name not in _ERRORS:
            return x
        error = self._sign * max(_ERRORS[x.dtype.name], self._least_error)
        with np.errstate(over="ignore"):
            return np.asarray(x * (1 + error * self._random.uniform(-1, 1, x.shape)), x.dtype)


def errors_of(result: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each element's absolute error. It is infinite where a NaN or an infinity is not matched."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors = abs(result.astype(np.float64) - truth.astype(np.float64))
        is_same = (result == truth) | ((result != result) & (truth != truth))
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))


def is_rounding(errors: np.ndarray, noise: np.ndarray, truth: np.ndarray, tolerance: float, has_poles: bool) -> bool:
    """Whether the errors are about as few and as small as those of the noise.

    Both are needed: one element that noise tips or blows up must not excuse the others, nor any size of error. But near
    a pole, as in a division by almost nothing, a few trials show only that no digit is left, and not how far it may go.
    """
    sizes = np.nan_to_num(abs(truth.astype(np.float64)), nan=0, posinf=0)
    with np.errstate(over="ignore"):
        allowed = tolerance * (sizes + np.median(sizes))
        if np.count_nonzero(errors > MARGIN * allowed) > MARGIN * np.count_nonzero(noise > allowed):
            return False
        finite = np.isfinite(errors) & np.isfinite(noise)
        if not has_poles and np.isinf(errors).any() and np.isfinite(noise).all():
            return False
        scale = sizes.max() or 1  # squares could overflow
        found, moved, whole = (np.linalg.norm(x[finite] / scale) for x in (errors, noise, sizes))
    return bool(MARGIN * moved >= (min(found, whole or 1) if has_poles else found))
