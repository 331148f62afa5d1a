"""Pattern-matching helpers that several passes share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.symbolic import Shape, Size
from tilework.graph.builder import Tensor
from tilework.graph.nodes import (
    Broadcast,
    Const,
    Conv,
    Elementwise,
    MatMul,
    MatMulLike,
    Node,
    Reshape,
    Slice,
    Transpose,
    View,
)


def number(node: Node) -> float | None:
    """The value of a constant that has one element, or None for any other node."""
    return node.value.item() if isinstance(node, Const) and node.value.size == 1 else None


def is_single(node: Node) -> bool:
    """Whether the node has exactly one element."""
    return all(size == 1 for size in node.shape)


def is_matrix(node: Node) -> bool:
    """Whether the node is a constant with more than one axis longer than 1, as weights and tables are.

    A vector is not worth narrowing: it takes little memory, and may be a Range.
    """
    return isinstance(node, Const) and sum(size != 1 for size in node.shape) > 1


def either_order(node: Node, op: str) -> list[tuple[Node, Node]]:
    """The two operands of a commutative `op`, both ways round. Empty if the node is something else."""
    match node:
        case Elementwise(found, (a, b)) if found == op:
            return [(a, b), (b, a)]
    return []


def quotient(node: Elementwise) -> tuple[Node, ...]:
    """Match `a / b` or `a * (1 / b)`, and return (a, b). Empty if the node is something else."""
    for a, inverse in either_order(node, "mul"):
        match inverse:
            case Elementwise("div", (one, b)) if number(one) == 1:
                return a, b
    return node.arguments if node.op == "div" else ()


def scaled(node: Node) -> tuple[Node, float] | None:
    """Match a float `x * c` or `x / (1 / c)` for a finite, nonzero number c, and return (x, c)."""
    match node:
        case Elementwise("mul" | "div", (x, c)) if (factor := number(c)) and np.isfinite(factor):
            return x, factor if node.op == "mul" else 1 / factor
    return None


def is_integer_matmul(node: Node) -> bool:
    """Whether the node is the int32 result of a matmul or conv, perhaps with corrections added."""
    while isinstance(node, Elementwise) and node.op == "add":
        node = node.arguments[0]
    return isinstance(node, Conv | MatMul) and node.dtype == dtypes.int32


def suits_matrix_instructions(node: MatMulLike) -> bool:
    """Whether a GPU could give the node to its matrix instructions, once its factors have 16 bits."""
    is_unsuited_conv = isinstance(node, Conv) and (node.is_depthwise or number(node.fill) != 0)
    return node.dtype == dtypes.float32 and not is_unsuited_conv


def with_factors(node: MatMulLike, factors: Sequence[Node]) -> Node:
    """Copy the node with other factors, which may have other types. A conv's padding takes the type of its data."""
    changes: dict[str, Any] = dict(zip(node.FACTORS, factors, strict=True))
    if isinstance(node, Conv):
        changes["fill"] = Tensor(node.fill).cast(factors[0].dtype).node
    return replace(node, **changes)


def summed_axes(product: Conv | MatMul) -> tuple[int, ...]:
    """The axes of the weights that one output sums over."""
    return tuple(range(1, product.rank)) if isinstance(product, Conv) else (product.rank - 2,)


def shrink(value: np.ndarray) -> np.ndarray:
    """Return the smallest array that broadcasts to `value`."""
    for axis in range(value.ndim):
        if value.shape[axis] > 1 and (value == (first := value.take([0], axis))).all():
            value = first
    return value


def reshape_groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Split a reshape into independent ones: pairs of runs of old and new axes that hold the same elements."""
    groups = []
    i = j = 0
    while i < len(old) or j < len(new):
        first_old, first_new = i, j
        if old[i : i + 1] == (1,) != new[j : j + 1]:
            i += 1
        elif new[j : j + 1] == (1,) != old[i : i + 1]:
            j += 1
        else:
            i, j = min(i + 1, len(old)), min(j + 1, len(new))
            while (a := symbolic.product(old[first_old:i])) != (b := symbolic.product(new[first_new:j])):
                if i < len(old) and (j == len(new) or _is_smaller(a, b)):
                    i += 1
                elif j < len(new):
                    j += 1
                else:
                    break  # the totals are equal only by a shape guard
        groups.append((range(first_old, i), range(first_new, j)))
    return groups


def _is_smaller(a: Size, b: Size) -> bool:
    return symbolic.at_most(a, b) or symbolic.exact_div(b, a) is not None


def view_of_operand(view: View, operand: Node) -> Node | None:
    """Apply `view` to an `operand` that broadcasts to the view's source, without expanding it first.

    Returns None if a reshape mixes axes along which the operand is broadcast with axes along which it is not.
    """
    if is_single(operand):
        return operand if operand.rank == view.rank else Reshape(operand, (1,) * view.rank)
    match view:
        case Broadcast():
            return operand
        case Transpose():
            return replace(view, x=operand)
        case Slice():
            axes = zip(operand.shape, view.starts, view.steps, view.sizes, strict=True)
            starts, steps, counts = zip(*((0, 1, 1) if size == 1 else rest for size, *rest in axes), strict=True)
            return replace(view, x=operand, starts=starts, steps=steps, sizes=counts)
    sizes: list[Size] = []
    for old, new in reshape_groups(view.x.shape, view.shape):
        if all(operand.shape[axis] == view.x.shape[axis] for axis in old):
            sizes += [view.shape[axis] for axis in new]
        elif all(operand.shape[axis] == 1 for axis in old):
            sizes += [1] * len(new)
        else:
            return None
    # An empty tensor can take any empty shape, which says nothing about the axes that the operand keeps.
    fits = operand.shape == view.x.shape or symbolic.product(sizes) == symbolic.product(operand.shape)
    return replace(view, x=operand, sizes=tuple(sizes)) if fits else None
