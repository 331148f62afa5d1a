"""Constant folding of a single node, which the builder and the passes share."""

import math

import numpy as np

from tilework.core import symbolic
from tilework.graph.evaluate import evaluate_node
from tilework.graph.nodes import Broadcast, Const, Conv, Custom, Dequantize, Input, Node, Pad, Pool, Sizes, Slice
from tilework.graph.shape_values import MAX_ELEMENTS, fold_sizes

MAX_GROWTH = 2**16  # elements that folding may add to the model


def fold(node: Node, *, dequantize: bool = False) -> Node:
    """Return a `Const` or `Sizes` with the node's value if that is known at compile time, or else the node.

    A result that is much larger than its operands is not folded. Quantized weights stay quantized unless `dequantize`
    is set, so that the int8 pass can find them.
    """
    if isinstance(node, Input | Const | Sizes | Custom) or (isinstance(node, Dequantize) and not dequantize):
        return node
    operands = node.operands
    if not all(isinstance(operand, Const | Sizes) for operand in operands) or not _is_static(node):
        return node
    values = [operand.value for operand in operands if isinstance(operand, Const)]
    if len(values) < len(operands):
        return fold_sizes(node)
    allowance = MAX_ELEMENTS if isinstance(node, Broadcast) else MAX_GROWTH
    elements = math.prod(symbolic.evaluate(size, {}) for size in node.shape)
    if elements > sum(value.size for value in values) + allowance:
        return node
    return Const(np.asarray(evaluate_node(node, values, {}), order="C"))


def _is_static(node: Node) -> bool:
    """Whether neither the node's shape nor its attributes depend on a named dimension."""
    sizes = node.shape
    match node:
        case Slice():
            sizes += node.starts
        case Pad():
            sizes += node.before
        case Conv() | Pool():
            sizes += node.window.before
    return all(isinstance(size, int) for size in sizes)
