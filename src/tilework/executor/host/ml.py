"""The operators of `ai.onnx.ml` that take or make maps, or that look strings up. The others are compiled."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import require, supported
from tilework.executor.host.maps import Map
from tilework.executor.host.registry import ML, Memo, host_operator, once
from tilework.executor.host.strings import converted

_NAN = object()  # the key of every NaN, which in a dict would equal nothing
_UNUSED = "_Unused"


def _is_strings(x: np.ndarray) -> bool:
    return x.dtype == dtypes.string


def _positions(keys: np.ndarray, x: np.ndarray, memo: Memo) -> np.ndarray:
    """For each element of `x`, the last position in `keys` that equals it, or else their number."""
    require(_is_strings(keys) == _is_strings(x), f"it takes {'strings' if _is_strings(keys) else 'numbers'}")

    def hashable(array: np.ndarray) -> list[Any]:
        items: list[Any] = array.ravel().tolist()
        return [each if each == each else _NAN for each in items] if dtypes.is_float(array.dtype) else items

    places, absent = once(memo, "places", lambda: {key: at for at, key in enumerate(hashable(keys))}), len(keys)
    return np.array([places.get(each, absent) for each in hashable(x)], np.int64).reshape(x.shape)


def _one_of(what: str, **lists: Any) -> np.ndarray:
    """The one attribute among these that is given, as a vector. The end of its name tells its type."""
    types = {"strings": dtypes.string, "int64s": dtypes.int64, "floats": dtypes.float32, "tensor": None}
    given = [np.array(x, types[name]).ravel() for name, x in lists.items() if x is not None and np.size(x)]
    require(len(given) == 1, f"it must have exactly one list of {what}")
    return given[0]


def label_table(
    *,
    classes_strings: Sequence[str] = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = _UNUSED,
    default_tensor: np.ndarray | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: np.ndarray | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A LabelEncoder's keys, and its values with the default after them. `classes_strings` is for `label_encoder`."""
    keys = _one_of("keys", floats=keys_floats, int64s=keys_int64s, strings=keys_strings, tensor=keys_tensor)
    values = _one_of("values", floats=values_floats, int64s=values_int64s, strings=values_strings, tensor=values_tensor)
    require(len(keys) == len(values), f"it has {len(keys)} keys but {len(values)} values")
    require(default_tensor is None or default_tensor.size == 1, "its default_tensor must be one element")
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    last = np.array([default], object if _is_strings(values) else None) if default_tensor is None else default_tensor
    require(_is_strings(last) == _is_strings(values), "its default is not of its values' type")
    return keys, np.append(values, last.astype(values.dtype))


@host_operator("LabelEncoder", ML, forwards_to=label_table)
def label_encoder(x: np.ndarray, *, memo: Memo = None, **table: Any) -> np.ndarray:
    if classes := table.get("classes_strings"):  # the form of opset 1
        defaults = {name: table[name] for name in ("default_int64", "default_string") if name in table}
        return map_categories(x, cats_int64s=range(len(classes)), cats_strings=classes, memo=memo, **defaults)
    keys, values = once(memo, "table", lambda: label_table(**table))
    return np.asarray(values[_positions(keys, x, memo)], values.dtype)


@host_operator("CategoryMapper", ML)
def map_categories(
    x: np.ndarray,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = _UNUSED,
    memo: Memo = None,
) -> np.ndarray:
    """Map strings to their integers, or integers to their strings, by the input's type."""
    memo = once(memo, x.dtype.kind, dict[str, Any])
    if _is_strings(x):
        table = {"keys_strings": cats_strings, "values_int64s": cats_int64s, "default_int64": default_int64}
    else:
        table = {"keys_int64s": cats_int64s, "values_strings": cats_strings, "default_string": default_string}
    return label_encoder(x, memo=memo, **table)


@host_operator("OneHotEncoder", ML)
def one_hot(x: np.ndarray, *, cats_strings: Sequence[str], zeros: int = 1, memo: Memo = None) -> np.ndarray:
    count = len(cats_strings)
    places = _positions(once(memo, "keys", lambda: np.array(cats_strings, object)), x, memo).ravel()
    is_known, result = places < count, np.zeros((x.size, count), np.float32)
    for unknown in () if zeros else x.ravel()[~is_known][:1]:
        raise ValueError(f"{unknown!r} is not one of its categories")
    result[is_known, places[is_known]] = 1
    return result.reshape(*x.shape, count)


@host_operator("ZipMap", ML)
def zip_map(
    x: np.ndarray, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = (), memo: Memo = None
) -> list[dict[Any, float]]:
    """Make a dict of each row, by label. The keys are in rising order, as in ONNX Runtime."""
    labels: Sequence[Any] = classlabels_strings or classlabels_int64s
    require(x.ndim in (1, 2) and x.shape[-1] == len(labels), f"it has {len(labels)} labels for the shape {x.shape}")
    keys, order = once(memo, "order", lambda: (sorted(labels), np.argsort(np.array(labels, object), kind="stable")))
    rows = x.reshape(-1, len(labels)).take(order, 1).tolist()
    return list(map(dict, map(zip, itertools.repeat(keys), rows)))


def _check_keys(x: Any, kind: type) -> None:
    require(isinstance(x, Map), "it takes a map")
    for key in x:
        require(isinstance(key, kind), f"its keys are of type {kind.__name__}, but the map has the key {key!r}")


@host_operator("DictVectorizer", ML)
def vectorize(
    x: Map, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = (), memo: Memo = None
) -> np.ndarray:
    """Turn a map into one row, with a column for each key of the vocabulary. A key outside it is ignored."""
    _check_keys(x, str if string_vocabulary else int)
    vocabulary: Sequence[Any] = string_vocabulary or int64_vocabulary

    def columns_by_key() -> dict[Any, list[int]]:
        found: dict[Any, list[int]] = {}
        for at, key in enumerate(vocabulary):
            found.setdefault(key, []).append(at)
        return found

    columns = once(memo, "columns", columns_by_key)
    result = np.full((1, len(vocabulary)), "" if x.dtype == dtypes.string else 0, x.dtype)
    for key, value in x.items():
        for column in columns.get(key, ()):
            result[0, column] = value
    return result


@host_operator("CastMap", ML)
def cast_map(x: Map, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> np.ndarray:
    """Turn a map's values into one row. A sparse row has each at its key, and leaves out keys from `max_map` on."""
    supported("cast_to", cast_to, "TO_FLOAT", "TO_INT64", "TO_STRING")
    supported("map_form", map_form, "DENSE", "SPARSE")
    _check_keys(x, int)
    keys = sorted(key for key in x if map_form == "DENSE" or key < max_map)
    values = _cast_values([x[key] for key in keys], cast_to)
    if map_form == "DENSE":
        return values[None]
    require(min(keys, default=0) >= 0, f"the key {min(keys, default=0)} is negative")
    result = np.full((1, max_map), "0.f" if cast_to == "TO_STRING" else 0, values.dtype)  # as ONNX Runtime pads
    result[0, keys] = values
    return result


def _cast_values(values: list[Any], cast_to: str) -> np.ndarray:
    if cast_to == "TO_STRING":
        return np.array([each if isinstance(each, str) else f"{each:f}" for each in values], object)
    return converted(np.array(values, object), dtypes.float32 if cast_to == "TO_FLOAT" else dtypes.int64)
