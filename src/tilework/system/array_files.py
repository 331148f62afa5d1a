"""Puts any of a model's inputs or outputs into NumPy's files, with nothing pickled."""

import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from tilework.core import dtypes


def flattened(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Flatten values to arrays. A sequence `y` becomes `y.0`, `y.1` and so on, and an empty optional is left out.

    A map, or a sequence of maps with the same keys, becomes an array `y.KEY` for each key.
    """
    arrays: dict[str, np.ndarray] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            arrays |= {f"{name}.{key}": _of_items(x) for key, x in value.items()}
        elif isinstance(value, list) and _are_alike_maps(value):
            arrays |= {f"{name}.{key}": _of_items([each[key] for each in value]) for key in value[0]}
        elif isinstance(value, list):
            arrays |= flattened({f"{name}.{at}": x for at, x in enumerate(value)})
        elif value is not None:
            arrays[name] = value
    return arrays


def _are_alike_maps(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(each, dict) and each.keys() == values[0].keys() for each in values)


def _of_items(items: Any) -> np.ndarray:
    array = np.array(items)
    return array.astype(object) if array.dtype.kind == "U" else array


def portable_type(dtype: dtypes.DType) -> dtypes.DType:
    """A type that NumPy's files can hold, and that has every value of this one."""
    if dtype in dtypes.SUPPORTED:
        return dtype
    return np.dtype(str) if dtype == dtypes.string else dtypes.float32 if "float" in dtype.name else dtypes.int8


def portable(array: np.ndarray) -> np.ndarray:
    """The same values in a type that NumPy's files can hold."""
    return array.astype(portable_type(array.dtype), copy=False)


def write_npz(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    # numpy.savez takes names as keywords, so it would fail on a tensor called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
