"""The operators that prepare numeric features: scalers, imputers and encoders."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.errors import require, supported
from tilework.executor.host.ml import label_table
from tilework.graph import nodes
from tilework.graph.builder import Tensor, concatenate, constant, iota, where
from tilework.importer.operators.indexing import checked_range
from tilework.importer.operators.ml.keys import positions_in
from tilework.importer.operators.ml.scores import as_floats, as_rows
from tilework.importer.registry import ML, operator


def _per_feature(name: str, values: Sequence[float], x: Tensor) -> tuple[Tensor, Tensor]:
    """An attribute that has one value, or one for each position of the last axis of `x`. Also returns `x`."""
    if len(values) == 1:
        return x, constant(values[0], x.dtype)
    problem = f"it has {len(values)} {name} for an input of shape {x.shape}"
    require(x.rank > 0, problem)
    return x.expect(-1, len(values), problem), constant(values, x.dtype)


@operator("Scaler", domain=ML)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x, offsets = _per_feature("offsets", offset, as_floats(x))
    x, factors = _per_feature("scales", scale, x)
    return ((x - offsets) * factors).cast(dtypes.float32)


@operator("Imputer", domain=ML)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if dtypes.is_float(x.dtype):
        x, imputed = _per_feature("imputed_value_floats", imputed_value_floats, x)
        return where(x.is_nan() if math.isnan(replaced_value_float) else x.equal(replaced_value_float), imputed, x)
    x, imputed = _per_feature("imputed_value_int64s", imputed_value_int64s, x)
    return where(x.cast(dtypes.int64).equal(replaced_value_int64), imputed, x)


@operator("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float = 0) -> Tensor:
    if dtypes.is_float(x.dtype):
        return (x > threshold).cast(x.dtype)
    limits = np.iinfo(x.dtype)
    if not limits.min <= threshold <= limits.max:
        return constant(threshold < 0, x.dtype).broadcast(x.shape)
    return (x > math.floor(threshold)).cast(x.dtype)


@operator("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    supported("norm", norm, "MAX", "L1", "L2")
    rows = as_floats(as_rows(x))
    if norm == "MAX":
        divisor = rows.reduce("maximum", [1])
    else:
        divisor = abs(rows).sum([1]) if norm == "L1" else (rows * rows).sum([1]).sqrt()
    return (rows / where(divisor.equal(0), 1, divisor)).cast(dtypes.float32).reshape(x.shape)


@operator("ArrayFeatureExtractor", domain=ML)
def extract_features(x: Tensor, indices: Tensor) -> Tensor:
    require(x.rank > 0, "it cannot take a scalar")
    places = checked_range(indices.reshape([indices.size]), x.shape[-1] - 1, "index")
    return x.with_rank(max(x.rank, 2)).take(places, -1)


@operator("FeatureVectorizer", domain=ML)
def join_features(*parts: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input is cut, or padded with zeros, to its width among the `inputdimensions`."""
    require(len(parts) == len(inputdimensions) > 0, f"it has {len(inputdimensions)} widths for {len(parts)} input(s)")
    rows = [x.with_rank(max(x.rank, 2)).cast(dtypes.float32) for x in parts]
    rows = [x.reshape((x.shape[0], symbolic.product(x.shape[1:]))) for x in rows]
    return concatenate([x.window(1, 0, width) for x, width in zip(rows, inputdimensions, strict=True)], 1)


def _category_places(table: np.ndarray, x: Tensor) -> Tensor:
    """`positions_in`, except that an integer that was cast from NaN is in no table.

    skl2onnx casts float features to integers before it encodes them. That makes a missing value 0, which is usually a
    category. The specification leaves that cast undefined, and the model's meaning is an unknown category.
    """
    places, source = positions_in(table, x.cast(table.dtype)), x.node
    while isinstance(source, nodes.Cast | nodes.Reshape) and dtypes.is_integer(source.dtype):
        source = source.x
    if dtypes.is_integer(x.dtype) and dtypes.is_float(source.dtype):
        return where(Tensor(source).is_nan().reshape(x.shape), len(table), places)
    return places


@operator("OneHotEncoder", domain=ML)
def one_hot(x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    count = len(cats_int64s)
    require(count > 0, "it has no categories")
    places = _category_places(np.array(cats_int64s, np.int64), x.cast(dtypes.int64))
    places = places.cast(dtypes.int64) if zeros else checked_range(places, count - 1, "position of an unknown category")
    return places.unsqueeze(-1).equal(iota(count)).cast(dtypes.float32)


@operator("LabelEncoder", domain=ML, forwards_to=label_table)
def label_encoder(x: Tensor, **table: Any) -> Tensor:
    """A binary search. With strings as keys or values, the operator runs on the host instead."""
    keys, values = label_table(**table)
    require(keys.dtype.kind == x.dtype.kind, f"its keys are {keys.dtype}, but its input is {x.dtype}")
    common = np.result_type(keys.dtype, x.dtype, np.int32 if dtypes.is_integer(x.dtype) else np.float32)
    return constant(values).take(_category_places(keys.astype(common), x), 0)
