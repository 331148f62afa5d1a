"""Kernels of a few statements, for tables of cases."""

import runpy

import numpy as np

SOURCE = """
@jit
def twice(n):
    return n + n

@jit
def kernel(pointer, out, yes, N: tl.constexpr = 8):
    at = tl.arange(0, 4)
    x = tl.load(pointer + at)
    {body}
    tl.store(out + at, {result})
"""


def evaluate(folder, text, x, jit, tl, **names):
    """Run statements, parted by `;`, on the four elements `x`. The last is an expression, whose values are returned."""
    *body, result = text.split("; ")
    path = folder / "short.py"
    path.write_text(SOURCE.format(body="\n    ".join(body), result=result))
    kernel = runpy.run_path(str(path), {"jit": jit, "tl": tl, **names})["kernel"]
    kernel[(1,)](x, out := np.zeros(4), 3)
    return out
