"""Chooses the kernel, tile sizes and packing for each node that is not a view or element-wise."""

from collections.abc import Callable

from tilework.engine.formulas import Formula
from tilework.engine.selection import movement, reductions
from tilework.engine.selection.cpu import attention, products, windows
from tilework.engine.steps import Steps
from tilework.graph import nodes

_SELECTORS: dict[type[nodes.Node], Callable[..., Formula]] = {
    nodes.Attention: attention.select_attention,
    nodes.Concat: movement.select_concat,
    nodes.Conv: windows.select_conv,
    nodes.Gather: movement.select_gather,
    nodes.MatMul: products.select_matmul,
    nodes.Normalize: reductions.select_normalize,
    nodes.Pad: movement.select_pad,
    nodes.Pool: windows.select_pool,
    nodes.Reduce: reductions.select_reduce,
    nodes.Softmax: reductions.select_softmax,
}


def select_kernel(steps: Steps, node: nodes.Node, *operands: Formula) -> Formula:
    return _SELECTORS[type(node)](steps, node, *operands)
