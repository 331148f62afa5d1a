"""The tile language: `import tilework.language as tl`. Only the names in `__all__` are public."""

from tilework.core.dtypes import bool_ as int1
from tilework.core.dtypes import float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64
from tilework.language.arrays import Array, scratch
from tilework.language.builtins import (
    arange,
    cdiv,
    check,
    constexpr,
    dot,
    full,
    max,
    maximum,
    min,
    minimum,
    num_programs,
    program_id,
    range,
    static_range,
    sum,
    trans,
    where,
    zeros,
)
from tilework.language.math import ceil, cos, erf, exp, floor, log, pow, round, sigmoid, sin, sqrt, tanh
from tilework.language.tiles import Tile, broadcast_to

__all__ = [
    "Array", "Tile", "arange", "broadcast_to", "cdiv", "ceil", "check", "constexpr", "cos", "dot", "erf", "exp",
    "float16", "float32", "float64", "floor", "full", "int1", "int8", "int16", "int32", "int64", "log", "max",
    "maximum", "min", "minimum", "num_programs", "pow", "program_id", "range", "round", "scratch", "sigmoid", "sin",
    "sqrt", "static_range", "sum", "tanh", "trans", "uint8", "uint16", "uint32", "uint64", "where", "zeros",
]  # fmt: skip
