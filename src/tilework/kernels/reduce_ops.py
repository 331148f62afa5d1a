"""The operations that kernels reduce with. A kernel gets one by name: "add", "mul", "maximum" or "minimum"."""

import math

import tilework.language as tl
from tilework.language import Tile


def identity(op: str, dtype: tl.dtype) -> int | float:
    """The identity element of `op`: the result of reducing no elements of this type."""
    if op in ("add", "mul"):
        return 0 if op == "add" else 1
    bits = 8 * dtype.itemsize
    ranges: dict[str, tuple[float, float]] = {
        "b": (False, True),
        "u": (0, 2**bits - 1),
        "i": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1),
        "f": (-math.inf, math.inf),
    }
    lowest, highest = ranges[dtype.kind]
    return {"maximum": lowest, "minimum": highest}[op]


def combine(op: str, a: Tile, b: Tile) -> Tile:
    """Apply `op` to two tiles, element by element."""
    return {"add": tl.add, "mul": tl.mul, "maximum": tl.maximum, "minimum": tl.minimum}[op](a, b)


def reduce_tile(op: str, x: Tile) -> Tile:
    """Reduce a whole tile to a scalar of the same type."""
    if op in ("add", "mul"):
        return (tl.sum if op == "add" else tl.prod)(x, dtype=x.dtype)
    extreme: Tile = {"maximum": tl.max, "minimum": tl.min}[op](x)
    return extreme
