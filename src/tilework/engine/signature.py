"""A model's inputs and outputs, and the checks on what a caller feeds it."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import InputError
from tilework.core.symbolic import MAX_DIMENSION

_PYTHON_NUMBERS = (dtypes.bool_, dtypes.int64, dtypes.float64)


@dataclass(frozen=True)
class TensorInfo:
    """In `shape`, a string is a named dimension, or for an output an expression in them.

    A sequence is described by its tensors. Whatever the model leaves open, and only a run shows, is None.
    """

    name: str
    dtype: Any
    shape: tuple[int | str, ...] | None
    kind: Literal["tensor", "sequence"] = "tensor"
    optional: bool = False


class UnknownInput(InputError):
    """A feed has a name that is not among the model's inputs."""


def nearest_hint(name: object, names: Sequence[str]) -> str:
    """A line to add to a message, if one of `names` is much like `name`."""
    by_spelling = {each.lower(): each for each in names}
    near = difflib.get_close_matches(str(name).lower(), by_spelling, 1)
    return f"\nhint: did you mean {by_spelling[near[0]]!r}?" if near else ""


def shape_text(shape: Sequence[int | str] | None) -> str:
    return "(...)" if shape is None else f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def ordered_arrays(
    inputs: Sequence[TensorInfo], feeds: Mapping[str, Any], resident: Callable[[object], Any]
) -> list[Any]:
    """The feeds in the model's order, contiguous and of the model's types. The caller's arrays are never changed."""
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


def _from_torch(tensor: Any) -> Any:
    """NumPy takes neither a tensor that tracks gradients nor bfloat16, which float32 holds exactly."""
    return tensor.detach().float() if str(tensor.dtype) == "torch.bfloat16" else tensor.detach()


def _strings(info: TensorInfo, value: Any) -> np.ndarray:
    array = np.array(value, object, order="C")
    for at, text in enumerate(array.flat):
        if not isinstance(text, str | bytes):
            raise InputError(f"input {info.name!r} holds {text!r}, but the model takes strings")
        array.flat[at] = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return array


def _retyped(info: TensorInfo, array: np.ndarray, typed: bool) -> np.ndarray:
    """Only a change of width is made unasked. Integers for floats usually mean an image that was never scaled."""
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


def bind_dimensions(inputs: Sequence[TensorInfo], shapes: Sequence[tuple[int, ...] | None]) -> dict[str, int]:
    values: dict[str, int] = {}
    sources: dict[str, str] = {}
    for info, shape in zip(inputs, shapes, strict=True):
        if shape is None or info.shape is None:
            continue
        if not _fits(info, shape):
            problem = f"input {info.name!r} has shape {shape}, but the model takes {shape_text(info.shape)}"
            raise InputError(problem + _shape_hint(info, shape))
        for name, size in zip(info.shape, shape, strict=True):
            if isinstance(name, str):
                first = sources.setdefault(name, info.name)
                if values.setdefault(name, size) != size:
                    raise InputError(
                        f"input {info.name!r} has shape {shape}, but the model takes {shape_text(info.shape)}, "
                        f"and input {first!r} has made {name} {values[name]}"
                    )
    return values


def _fits(info: TensorInfo, shape: tuple[int, ...]) -> bool:
    pairs = zip(info.shape or (), shape, strict=False)
    return len(shape) == len(info.shape or ()) and all(
        size <= MAX_DIMENSION if isinstance(wanted, str) else size == wanted for wanted, size in pairs
    )


def _shape_hint(info: TensorInfo, shape: tuple[int, ...]) -> str:
    if _fits(info, (1, *shape)):
        return "\nhint: the batch axis seems to be missing; try x[None]"
    if len(shape) == 3 and _fits(info, (1, shape[2], *shape[:2])):
        return "\nhint: the channels seem to be last; try x.transpose(2, 0, 1)[None]"
    if len(shape) == 4 and _fits(info, (shape[0], shape[3], *shape[1:3])):
        return "\nhint: the channels seem to be last; try x.transpose(0, 3, 1, 2)"
    return ""
