"""ONNX's maps, which are dicts on the host."""

from collections.abc import Iterable
from typing import Any

from tilework.core.dtypes import DType


class Map(dict[Any, Any]):
    """A map that a caller has fed. It knows the type of its values, which an empty dict could not show."""

    def __init__(self, items: Iterable[tuple[Any, Any]], dtype: DType) -> None:
        super().__init__(items)
        self.dtype = dtype
