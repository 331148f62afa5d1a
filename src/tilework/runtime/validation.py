"""Checks on plain values, which turn what a user passes into what an adapter may rely on."""

import numbers
import operator
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import Limits, Parameter


def count(value: Any, what: str, code: ErrorCode = ErrorCode.INVALID_SIZE) -> int:
    """Validate an integer from 0 to 2**63 - 1."""
    try:
        number = operator.index(value)
    except TypeError:
        raise DeviceError(f"{what} must be an integer, not {value!r}", ErrorCode.INVALID_ARGUMENT) from None
    if not 0 <= number < 2**63:
        raise DeviceError(f"{what} cannot be {number}", code)
    return number


def host_bytes(data: Any, what: str, *, written: bool = False) -> np.ndarray:
    """View an array or bytes-like object as flat uint8. It is copied to be contiguous only if it is not `written`."""
    if data is None:
        raise DeviceError(f"{what} is missing", ErrorCode.INVALID_NULL_POINTER)
    try:
        array = np.asarray(data if isinstance(data, np.ndarray | np.generic) else memoryview(data))
    except (TypeError, ValueError):
        message = f"{what} must be a NumPy array or bytes-like, not {type(data).__name__}"
        raise DeviceError(message, ErrorCode.INVALID_ARGUMENT) from None
    if array.dtype.hasobject:
        raise DeviceError(f"{what} holds Python objects", ErrorCode.INVALID_ARGUMENT)
    if written and (isinstance(data, np.generic) or not (array.flags.writeable and array.flags.c_contiguous)):
        raise DeviceError(f"{what} must be writable and contiguous", ErrorCode.INVALID_ARGUMENT)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def text(value: object, what: str) -> bytes:
    """Encode a string as UTF-8 that a C string can hold."""
    if value is None:
        raise DeviceError(f"{what} is missing", ErrorCode.INVALID_NULL_POINTER)
    if not isinstance(value, str):
        raise DeviceError(f"{what} must be a str, not {type(value).__name__}", ErrorCode.INVALID_ARGUMENT)
    if "\0" in value:
        raise DeviceError(f"{what} holds a null character", ErrorCode.INVALID_VALUE)
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise DeviceError(f"{what} is not valid Unicode: {error}", ErrorCode.INVALID_VALUE) from None


def options(value: object) -> tuple[str, list[str]]:
    """Parse build options, and return them both as one line and as a list."""
    if isinstance(value, list | tuple):
        flags = [text(flag, "an option").decode() for flag in value]
        return shlex.join(flags), flags
    line = "" if value is None else text(value, "the line of options").decode()
    try:
        return line, shlex.split(line)
    except ValueError as error:
        raise DeviceError(f"cannot read the options {line!r}: {error}", ErrorCode.INVALID_VALUE) from None


def grid(value: object, limits: Limits) -> tuple[int, int, int]:
    """Validate a grid of work groups, and pad it to three axes."""
    if value is None:
        raise DeviceError("the grid is missing", ErrorCode.INVALID_NULL_POINTER)
    axes = value if isinstance(value, Sequence) else (value,)
    if not 1 <= len(axes) <= 3:
        raise DeviceError(f"a grid has one to three axes, not {len(axes)}", ErrorCode.INVALID_WORK_DIMENSION)
    x, y, z, *_ = *(count(axis, "a grid's size", ErrorCode.INVALID_WORK_DIMENSION) for axis in axes), 1, 1
    if x * y * z and any(map(operator.gt, (x, y, z), limits.max_grid)):
        message = f"the grid {(x, y, z)} exceeds this device's {limits.max_grid}"
        raise DeviceError(message, ErrorCode.INVALID_WORK_DIMENSION)
    return x, y, z


def scalar(value: object, parameter: Parameter, what: str) -> np.generic:
    """Convert a kernel's scalar argument to its parameter's type, or raise `DeviceError`."""
    if parameter.is_buffer:
        raise DeviceError(f"{what} must be a Buffer, not {type(value).__name__}", ErrorCode.INVALID_ARGUMENT)
    dtype = parameter.dtype
    if not isinstance(value, np.generic):
        return _typed(value, dtype, what)
    wanted = f"{parameter.size} bytes" if dtype is None else str(dtype)
    if not isinstance(value, np.bool_ | np.number) or (dtype is not None and _family(dtype) != _family(value.dtype)):
        wanted = "a number" if dtype is None else wanted
        raise DeviceError(f"{what} must be {wanted}, not {value.dtype}", ErrorCode.INVALID_ARGUMENT)
    if value.itemsize != (parameter.size or value.itemsize):
        raise DeviceError(f"{what} must be {wanted}, not {value.dtype}", ErrorCode.INVALID_KERNEL_ARGUMENT_SIZE)
    return value


def _family(dtype: np.dtype[Any]) -> str:
    return "i" if dtype.kind in "biu" else dtype.kind


def _typed(value: object, dtype: np.dtype[Any] | None, what: str) -> np.generic:
    if dtype is None:
        message = f"{what} must be a NumPy scalar or a Buffer, not {type(value).__name__}"
        raise DeviceError(f"{message}: the driver does not tell its type", ErrorCode.INVALID_ARGUMENT)
    if not isinstance(value, numbers.Real if dtype.kind == "f" else int):
        raise DeviceError(f"{what} must be {dtype}, not {type(value).__name__}", ErrorCode.INVALID_ARGUMENT)
    try:
        with np.errstate(over="raise"):
            typed: np.generic = dtype.type(value)
    except (OverflowError, FloatingPointError):
        raise DeviceError(f"{what} is {dtype}, which cannot hold {value}", ErrorCode.INVALID_VALUE) from None
    return typed
