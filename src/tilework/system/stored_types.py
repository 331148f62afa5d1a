"""Converts arrays of types that kernels lack, such as bfloat16 and strings, to and from the types that store them."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.system.forks import lazy_imports

INTEGER_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4}


def carrier(dtype: DType) -> DType:
    """The type that kernels compute in for `dtype`: itself, if they support it."""
    if dtype in dtypes.SUPPORTED or dtype == dtypes.string:
        return dtypes.storage(dtype)
    if dtype.name not in INTEGER_BITS:
        return dtypes.float32
    return dtypes.uint8 if dtype.name.startswith("u") else dtypes.int8


def dtype_named(name: str) -> DType:
    """The element type of this name. `ml_dtypes` is slow to import, so it serves only the types that NumPy lacks."""
    if name != "object" and not hasattr(np, name):
        with lazy_imports():
            import ml_dtypes

        name = getattr(ml_dtypes, name)
    return np.dtype(name)


def array_to_json(x: np.ndarray) -> dict[str, Any]:
    """An array of any element type, as values that JSON can hold."""
    elements = x.ravel().tolist() if x.dtype == dtypes.string else base64.b64encode(x.tobytes()).decode()
    return {"dtype": x.dtype.name, "shape": list(x.shape), "elements": elements}


def array_from_json(fields: dict[str, Any]) -> np.ndarray:
    """The inverse of `array_to_json`."""
    dtype, elements = dtype_named(fields["dtype"]), fields["elements"]
    flat = np.array(elements, object) if dtype == dtypes.string else np.frombuffer(base64.b64decode(elements), dtype)
    return flat.reshape(fields["shape"])


class StorageCodec:
    """Converts one run's inputs to their storage types, and its outputs back.

    Strings are numbered, which is all that moving and comparing them takes. Other types are viewed as their bits.
    """

    def __init__(self) -> None:
        self._numbers = {"": 0}  # so that padding with zeros pads with empty strings

    def stored(self, arrays: Sequence[Any]) -> list[Any]:
        return [self._numbered(x) if x.dtype == dtypes.string else _viewed(x, dtypes.storage(x.dtype)) for x in arrays]

    def restored(self, arrays: Sequence[Any], types: Sequence[DType]) -> list[Any]:
        strings = np.array(list(self._numbers) if dtypes.string in types else [], object)
        return [
            strings[x.ravel()].reshape(x.shape) if dtype == dtypes.string else _viewed(x, dtype)
            for x, dtype in zip(arrays, types, strict=True)
        ]

    def _numbered(self, x: np.ndarray) -> np.ndarray:
        numbers = [self._numbers.setdefault(text, len(self._numbers)) for text in x.flat]
        return np.array(numbers, np.int64).reshape(x.shape)


def _viewed(x: Any, dtype: DType) -> Any:
    """View a NumPy array's bits as another type. An array on a device is only relabelled, if DLPack has the type."""
    if x is not None and not isinstance(x, np.ndarray) and dtypes.is_bfloat16(dtype):
        x.dtype = dtype
    return x.view(dtype) if isinstance(x, np.ndarray) and x.dtype != dtype else x
