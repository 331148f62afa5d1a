"""MatMul, Gemm, Einsum and Det."""

from collections import Counter

from tilework.core import dtypes, symbolic
from tilework.core.errors import require
from tilework.graph.builder import Tensor, align, constant, iota, where
from tilework.importer.data_dependent_sizes import integers
from tilework.importer.operators.reductions import arg_max
from tilework.importer.registry import operator
from tilework.system.limits import unrolled


@operator("MatMul", widens=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm", widens=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(b.rank == 2, f"the second operand must be a matrix, not {b.shape}")
    product = (a.swap_last_axes() if transA and a.rank > 1 else a) @ (b.swap_last_axes() if transB else b)
    if alpha != 1:
        product = product * alpha
    if c is None or beta == 0:
        return product
    c = c.with_rank(product.rank)
    for axis, size in enumerate(product.shape):
        if c.shape[axis] != 1:
            c = c.expect(axis, size, f"the bias {c.shape} does not broadcast to {product.shape}")
    return product + (c if beta == 1 else c * beta)


@operator("Einsum", widens=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    """Contract the operands from left to right, with one matmul for each pair.

    First, every operand gets one axis per label, of size 1 where it lacks that label.
    """
    terms, result = _parse_equation(equation, operands)
    labels = list(dict.fromkeys(result + "".join(terms)))
    total, *others = align(*(_spread(x, term, labels) for x, term in zip(operands, terms, strict=True)))
    for index, other in enumerate(others):
        later = set(result).union(*terms[index + 2 :])
        total = _contract(total, other, [axis for axis, label in enumerate(labels) if label not in later])
    summed = range(len(result), len(labels))
    return total.sum(summed).squeeze(summed)


def _parse_equation(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result. Digits label the axes that an ellipsis stands for."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    problem = f"the equation {equation!r} does not fit {list(operands)}"
    require(left.count(",") + 1 == len(operands), problem)
    terms = []
    for term, x in zip(left.split(","), operands, strict=True):
        terms.append(term.replace("...", "9876543210"[10 - (x.rank - len(term) + 3) :]))
        require(len(terms[-1]) == x.rank and all(map(str.isalnum, terms[-1])), problem)
    counts = Counter("".join(terms))
    batch = "".join(sorted(filter(str.isdigit, counts), reverse=True))
    implied = batch + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    result = right.replace("...", batch) if arrow else implied
    require(len(set(result)) == len(result) and set(result) <= set(counts), problem)
    return terms, result


def _spread(x: Tensor, term: str, labels: list[str]) -> Tensor:
    """Give `x` one axis for each of `labels`, in that order. A label that `term` repeats takes the diagonal."""
    for axis in reversed(range(len(term))):
        if (first := term.index(term[axis])) != axis:
            x = x.expect(axis, x.shape[first], f"a diagonal of {x.shape} needs equal sizes")
            positions = iota(x.shape[first])
            x = where(positions.along(first, x.rank).equal(positions.along(axis, x.rank)), x, 0)
            x, term = x.sum([axis]).squeeze([axis]), term[:axis] + term[axis + 1 :]
    ordered = x.transpose(term.index(label) for label in labels if label in term)
    return ordered.reshape(x.shape[term.index(label)] if label in term else 1 for label in labels)


def _contract(a: Tensor, b: Tensor, summed: list[int]) -> Tensor:
    """Compute `(a * b).sum(summed)` as one matmul."""
    a, b = a.sum(axis for axis in summed if b.shape[axis] == 1), b.sum(axis for axis in summed if a.shape[axis] == 1)
    kept = [axis for axis in range(a.rank) if axis not in summed]
    batch = [axis for axis in kept if a.shape[axis] == b.shape[axis]]
    rows = [axis for axis in kept if axis not in batch and b.shape[axis] == 1]
    columns = [axis for axis in kept if axis not in batch + rows]

    def matrices(x: Tensor, first: list[int], second: list[int], unit: list[int]) -> Tensor:
        merged = [symbolic.product(x.shape[axis] for axis in group) for group in (first, second)]
        return x.transpose(batch + first + second + unit).reshape([*(x.shape[axis] for axis in batch), *merged])

    wide = a.dtype if a.dtype.itemsize >= 4 else dtypes.int32
    left, right = matrices(a, rows, summed, columns), matrices(b, summed, columns, rows)
    product = (left.cast(wide) @ right.cast(wide)).cast(a.dtype)
    order = batch + rows + columns + summed
    shape = [*(a.shape[axis] for axis in batch + rows), *(b.shape[axis] for axis in columns), *[1] * len(summed)]
    return product.reshape(shape).transpose(map(order.index, range(a.rank)))


@operator("Det", widens=True)
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, unrolled. Rows are marked as used instead of being swapped."""
    size, other = integers(x.shape[-2:], "size")
    require(size == other, f"the matrices of {x.shape} are not square")
    rows = iota(size).along(0, 2)
    result, free = constant(1, x.dtype).broadcast([*x.shape[:-2], 1, 1]), constant(True).broadcast([size, 1])
    for column in unrolled(size, "columns"):
        own = x.slice(-1, column, 1)
        place = arg_max(where(free, abs(own), -1), axis=-2)
        pivot_row = where(rows.equal(place), x, 0).sum([-2])
        pivot, swaps = pivot_row.slice(-1, column, 1), (free & (rows < place)).cast(dtypes.int32).sum([-2])
        result, free = result * where((swaps & 1).equal(0), pivot, -pivot), free & ~rows.equal(place)
        x = x - where(pivot.equal(0), 0, own / pivot) * pivot_row
    return result.squeeze([-2, -1])
