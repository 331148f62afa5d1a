"""Pairwise coupling, which gives a support vector machine's class probabilities."""

import tilework.language as tl
from tilework.language import Array, constexpr
from tilework.language.jit import jit


@jit
def couple(q: Array, out: Array, TOLERANCE: constexpr, SWEEPS: constexpr) -> None:
    """Find the `p` of sum 1 that minimizes `p @ q @ p`, by Gauss-Seidel sweeps.

    Arguments:
        q: [row, class, class], symmetric.
        out: [row, class].
        TOLERANCE: the sweeps end once every element of `q @ p` is this close to `p @ q @ p`.
        SWEEPS: the most that are made.

    Grid: (row).
    """
    row, count = tl.program_id(0), out.shape[1]
    matrix, classes = q[row], tl.arange(0, count)
    p = tl.full((count,), 1 / count, q.dtype)
    sweep = 0
    while sweep < SWEEPS:
        qp = tl.zeros((count,), q.dtype)  # made anew, so that the updates' rounding errors do not add up
        for at in range(count):
            qp += p[at] * matrix.load([at, 0], [count])
        if tl.max(tl.abs(qp - tl.sum(p * qp))) < TOLERANCE:
            sweep = SWEEPS
        else:
            for at in range(count):
                step = (tl.sum(p * qp) - qp[at]) / matrix.load([at, at])
                p = tl.where(classes == at, p + step, p) / (1 + step)
                qp = (qp + step * matrix.load([at, 0], [count])) / (1 + step)
            sweep += 1
    out.store([row, 0], p)
