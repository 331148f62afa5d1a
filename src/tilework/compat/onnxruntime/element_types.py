"""Element types, by ONNX's codes and names. `onnx` has these tables too, but a warm start does not import it."""

import functools
from typing import Any

import numpy as np

from tilework.compat.onnxruntime.errors import BindingError
from tilework.core.dtypes import DType
from tilework.system.stored_types import dtype_named

# ONNX's name and NumPy's, by code.
_TYPES = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("string", "object"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    14: ("complex64", "complex64"),
    15: ("complex128", "complex128"),
    16: ("bfloat16", "bfloat16"),
    17: ("float8e4m3fn", "float8_e4m3fn"),
    18: ("float8e4m3fnuz", "float8_e4m3fnuz"),
    19: ("float8e5m2", "float8_e5m2"),
    20: ("float8e5m2fnuz", "float8_e5m2fnuz"),
    21: ("uint4", "uint4"),
    22: ("int4", "int4"),
    23: ("float4e2m1", "float4_e2m1fn"),
    24: ("float8e8m0", "float8_e8m0fnu"),
    25: ("uint2", "uint2"),
    26: ("int2", "int2"),
}
# ONNX Runtime packs these several to a byte, and Tilework gives each element a byte, so their buffers differ.
_PACKED = (21, 22, 23, 25, 26)
_CODES = {name: code for code, (_, name) in _TYPES.items()}
CODES_BY_TYPE_STRING = {f"tensor({name})": code for code, (name, _) in _TYPES.items()}


def type_string(dtype: DType) -> str:
    """A tensor's type in ONNX's spelling, as in "tensor(float)"."""
    code = _CODES.get(dtype.name)
    return f"tensor({_TYPES[code][0] if code else dtype.name.replace('_', '')})"


def code_of(dtype: DType) -> int:
    return _CODES[dtype.name]


def dtype_of(code: int) -> DType:
    return dtype_named(_TYPES[code][1])


@functools.lru_cache(64, typed=True)
def buffer_type(element_type: Any) -> DType:
    """The type of a buffer's elements, from a NumPy type or ONNX's code. It must be one with a plain layout."""
    try:
        code = int(element_type) if isinstance(element_type, int) else _CODES.get(np.dtype(element_type).name)
    except TypeError:
        code = None
    if element_type is None or code not in _TYPES:
        raise BindingError(f"{element_type!r} is neither a NumPy type of numbers nor one of ONNX's type codes")
    if code in _PACKED or _TYPES[code][0] == "string":
        raise BindingError(f"a buffer cannot hold {_TYPES[code][0]}\nhint: give such an array to run")
    return dtype_of(code)
