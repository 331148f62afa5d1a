"""Arrays of the types that kernels lack, on their way into a plan and out of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType


class Codes:
    """Serves one run. Strings are numbered, which is all that moving and comparing them takes."""

    def __init__(self) -> None:
        self._numbers = {"": 0}  # so that padding with zeros pads with empty strings

    def stored(self, arrays: Sequence[Any]) -> list[Any]:
        return [self._numbered(x) if x.dtype == dtypes.string else _viewed(x, dtypes.storage(x.dtype)) for x in arrays]

    def restored(self, arrays: Sequence[Any], types: Sequence[DType]) -> list[Any]:
        strings = np.array(list(self._numbers), object)
        return [
            strings[x.ravel()].reshape(x.shape) if dtype == dtypes.string else _viewed(x, dtype)
            for x, dtype in zip(arrays, types, strict=True)
        ]

    def _numbered(self, x: np.ndarray) -> np.ndarray:
        numbers = [self._numbers.setdefault(text, len(self._numbers)) for text in x.flat]
        return np.array(numbers, np.int64).reshape(x.shape)


def _viewed(x: Any, dtype: DType) -> Any:
    """An array that stays on a device keeps the type of its bits."""
    return x.view(dtype) if isinstance(x, np.ndarray) and x.dtype != dtype else x
