"""The specifications of a tree ensemble, and the packing of its trees."""

from typing import Any

import numpy as np

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr
from tilework.compiler.packing import Weight
from tilework.compiler.selection.spec import fixed_spec
from tilework.core import scalar
from tilework.core.symbolic import ceil_div, maximum, minimum
from tilework.graph.trees import TreeEnsemble
from tilework.kernels import trees as kernels
from tilework.kernels.cpu import trees as cpu_kernels
from tilework.kernels.gpu import trees as gpu_kernels

_WALKS = 8  # at once, on a CPU: x86-64 has the scalar registers for no more
_MOST_STEPS, _STEPS_BETWEEN_CHECKS = 8, 4  # a deeper ensemble checks whether its walks have ended
_MOST_ROWS = 128  # of a CPU's program
_LEAST_PROGRAMS = 16  # so that threads can share a small batch
_MOST_VECTORS = 16  # of a leaf's weights, that a CPU's program takes
_GPU_COLUMNS = 8


@fixed_spec("cpu.trees")
def on_cpu(flow: Dataflow, node: TreeEnsemble, keys: Expr, _: Expr) -> Expr:
    (rows, groups, _width), width = node.shape, node.weights.value.shape[1]
    walks, columns = min(node.roots.shape[1], _WALKS), min(width, _MOST_VECTORS * flow.target.parallel_width)
    arguments = _arguments(flow, node, keys, walks, columns) | {"WALKS": walks, "ROWS": _MOST_ROWS}
    spans = maximum(ceil_div(rows, _MOST_ROWS), minimum(ceil_div(rows, 4), _LEAST_PROGRAMS))
    grid, cycles = (spans, groups, ceil_div(width, columns)), rows * node.roots.size * (2 * node.depth + 2)
    return flow.call(cpu_kernels.trees, arguments, grid, node.dtype, node.shape, cycles)


@fixed_spec("gpu.trees")
def on_gpu(flow: Dataflow, node: TreeEnsemble, keys: Expr, _: Expr) -> Expr:
    (rows, groups, _width), width = node.shape, node.weights.value.shape[1]
    height, columns = flow.target.parallel_width, min(width, _GPU_COLUMNS)
    arguments = _arguments(flow, node, keys, 1, columns) | {"ROWS": height}
    grid = ceil_div(rows, height), groups, ceil_div(width, columns)
    return flow.call(gpu_kernels.trees, arguments, grid, node.dtype, node.shape)


def _arguments(flow: Dataflow, node: TreeEnsemble, keys: Expr, walks: int, columns: int) -> dict[str, Any]:
    """What both kernels take. The trees are padded to a multiple of `walks`, and the weights to one of `columns`."""
    weights = node.weights.value
    # One more leaf, whose weights change nothing, stands for the trees of the padding.
    padded = np.pad(weights, [(0, 1), (0, -weights.shape[1] % columns)])
    padded[-1] = scalar.identity(node.op, node.dtype)
    roots = np.pad(node.roots, [(0, 0), (0, -node.roots.shape[1] % walks)], constant_values=~len(weights))
    is_deeper = node.depth > _MOST_STEPS
    return {
        "keys": flow.row_major(keys),
        "table": Expr.constant(Weight(_table(node, roots.ravel()))),
        "weights": Expr.constant(Weight(padded)),
        "OP": node.op,
        "TREES": roots.shape[1],
        "STEPS": _STEPS_BETWEEN_CHECKS if is_deeper else node.depth,
        "IS_DEEPER": is_deeper,
        "COLUMNS": columns,
    }


def _table(node: TreeEnsemble, roots: np.ndarray) -> np.ndarray:
    """Lay the trees out as `kernels/trees.py` describes: a pair of places for each root, then one for each split."""
    references = np.concatenate([roots[:, None].repeat(2, 1), node.children])
    places = np.arange(len(references))[:, None] * kernels.PAIR + np.arange(2)
    is_split = references >= 0
    splits, table = references[is_split], np.zeros(len(references) * kernels.PAIR, node.bounds.dtype)
    table[places[is_split] + kernels.COLUMN] = node.columns[splits]
    table[places[is_split] + kernels.BOUND] = node.bounds[splits]
    table[places + kernels.NEXT] = np.where(is_split, (len(roots) + references) * kernels.PAIR, places)
    table[places[~is_split] + kernels.LEAF] = ~references[~is_split]
    return table
