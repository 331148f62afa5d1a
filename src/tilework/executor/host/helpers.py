"""Host operators that are not ONNX's. The importer uses them where control flow meets host values."""

from typing import Any, NoReturn

import numpy as np

from tilework.core.errors import InputError, require
from tilework.executor.host.registry import host_operator

HELPERS = ("Fail", "Scalar", "Stack")


@host_operator("Fail")
def fail(*, problem: str) -> NoReturn:
    """Stop a run that has reached a part of the model which is invalid."""
    raise InputError(f"the model cannot take these inputs: {problem}")


@host_operator("Scalar")
def scalar(x: Any, *, to: str) -> np.ndarray:
    """A condition or count as a tensor of rank 0."""
    require(isinstance(x, np.ndarray) and x.size == 1, "a condition or a count must be one element")
    return np.array(x.item(), to)


@host_operator("Stack")
def stack(rows: list[np.ndarray], *, no_rows: np.ndarray) -> np.ndarray:
    return np.stack(rows) if rows else no_rows
