"""Turns what a caller feeds a model into arrays of the model's types, or says why it cannot."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import InputError
from tilework.executor.host.maps import Map
from tilework.executor.signature import TensorInfo, nearest_hint, shape_text

_PYTHON_NUMBERS = (dtypes.bool_, dtypes.int64, dtypes.float64)


class UnknownInput(InputError):
    """A feed has a name that is not among the model's inputs."""


def ordered_arrays(
    inputs: Sequence[TensorInfo], feeds: Mapping[str, Any], resident: Callable[[object], Any]
) -> list[Any]:
    """Convert feeds to contiguous arrays of the model's types, in the model's order.

    The caller's arrays are never changed. `resident` is `Backend.resident`, which recognizes arrays that are already on
    the device.
    """
    if not isinstance(feeds, Mapping):
        names = ", ".join(f"{info.name!r}: ..." for info in inputs)
        raise InputError(f"run takes a dict of arrays by name, as in {{{names}}}, not a {type(feeds).__name__}")
    if len(feeds) != len(inputs) or not all(info.name in feeds for info in inputs):
        feeds = {info.name: None for info in inputs if info.optional} | dict(feeds)
        if feeds.keys() != {info.name for info in inputs}:
            raise _wrong_names(inputs, feeds)
    return [_converted(info, feeds[info.name], resident) for info in inputs]


def _wrong_names(inputs: Sequence[TensorInfo], feeds: Mapping[str, Any]) -> InputError:
    names = [info.name for info in inputs]
    takes = ", ".join(f"{info.name!r} ({info.dtype} {shape_text(info.shape)})" for info in inputs) or "no inputs"
    for name in feeds:
        if name not in names:
            return UnknownInput(f"the model has no input {name!r}; it takes {takes}{nearest_hint(name, names)}")
    missing = ", ".join(repr(name) for name in names if name not in feeds)
    return InputError(f"no value was given for {missing}; the model takes {takes}")


def _converted(info: TensorInfo, value: Any, resident: Callable[[object], Any]) -> Any:
    if value is None and info.optional:
        return None
    if info.kind == "sequence":
        if not isinstance(value, list | tuple):
            raise InputError(f"input {info.name!r} is a sequence, so it takes a list of arrays")
        return [_converted(TensorInfo(info.name, info.dtype, None), each, resident) for each in value]
    if info.kind == "sequence of maps":
        if not isinstance(value, list | tuple):
            raise InputError(f"input {info.name!r} is a sequence of maps, so it takes a list of dicts")
        return [_map(info, each) for each in value]
    if info.kind == "map":
        return _map(info, value)
    if info.dtype.kind == "O":
        return _strings(info, value)
    if (on_device := resident(value)) is not None:
        if on_device.dtype != info.dtype:
            raise InputError(f"input {info.name!r} is {on_device.dtype}, but the model takes {info.dtype}")
        return on_device
    try:
        array = np.asarray(_from_torch(value) if hasattr(value, "requires_grad") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {info.name!r} is not an array of {info.dtype}: {error}") from None
    if array.dtype != info.dtype:
        # Python's own numbers have no element type. A list of arrays has theirs.
        is_plain = isinstance(value, list | tuple | range | int | float) and array.dtype in _PYTHON_NUMBERS
        array = _retyped(info, array, typed=not is_plain and str(getattr(value, "dtype", "")) != f"torch.{info.dtype}")
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def _map(info: TensorInfo, value: Any) -> Map:
    if not isinstance(value, Mapping):
        raise InputError(f"input {info.name!r} is a map, so it takes a dict, not a {type(value).__name__}")
    for key in value:
        if not isinstance(key, str | int | np.integer):
            raise InputError(f"input {info.name!r} has the key {key!r}, but a map's keys are strings or integers")
    listed = [each.item() if isinstance(each, np.generic) else each for each in value.values()]
    values = _converted(TensorInfo(info.name, info.dtype, None), listed, lambda _: None)
    if values.ndim != 1:
        raise InputError(f"input {info.name!r} is a map, so each of its values must be one {info.dtype}")
    keys = (str(key) if isinstance(key, str) else int(key) for key in value)
    return Map(zip(keys, values.tolist(), strict=True), info.dtype)


def _from_torch(tensor: Any) -> Any:
    """Make a torch tensor acceptable to NumPy: detach it, and widen bfloat16 to float32, which is exact."""
    return tensor.detach().float() if str(tensor.dtype) == "torch.bfloat16" else tensor.detach()


def _strings(info: TensorInfo, value: Any) -> np.ndarray:
    array = np.array(value, object, order="C")
    for at, text in enumerate(array.flat):
        if not isinstance(text, str | bytes):
            raise InputError(f"input {info.name!r} holds {text!r}, but the model takes strings")
        array.flat[at] = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return array


def _retyped(info: TensorInfo, array: np.ndarray, typed: bool) -> np.ndarray:
    """Convert an array to an input's type, or raise `InputError` if a value does not fit.

    An array that the caller has `typed` may only change in width, since integers for floats usually mean an image that
    was never scaled.
    """
    problem = f"input {info.name!r} is {array.dtype}, but the model takes {info.dtype}"
    same_kind = array.dtype.kind == info.dtype.kind or (
        dtypes.is_integer(array.dtype) and dtypes.is_integer(info.dtype)
    )
    home = "np" if info.dtype in dtypes.SUPPORTED else "ml_dtypes"
    if typed and not (same_kind and home == "np"):
        raise InputError(f"{problem}\nhint: if the values are right as they are, use .astype({home}.{info.dtype})")
    with np.errstate(all="ignore"):
        result = array.astype(info.dtype)
    lost = ~np.isfinite(result) & np.isfinite(array) if "float" in info.dtype.name else result != array
    if lost.any():
        raise InputError(f"{problem}, in which its value {array[lost].flat[0]} does not fit")
    return result
