"""Predicts the types of host operators' results, so that what follows them is compiled before the first run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.executor.host.ml import label_table
from tilework.importer.regions.values import Prediction
from tilework.system.stored_types import dtype_named


def predict_results(operator: str, inputs: Sequence[Prediction], attributes: Mapping[str, Any]) -> list[Prediction]:
    """Predict the types of a host operator's first results. A wrong or missing one only costs a later compile."""
    first = inputs[0] if inputs else Prediction(is_never_tensor=True)
    dtype, rank = first.dtype, first.rank

    def rank_plus(more: int) -> int | None:
        return None if rank is None else rank + more

    match operator:
        case "Identity" | "Optional" | "OptionalGetElement" | "SequenceErase" | "StringNormalizer":
            return [first]
        case "SequenceConstruct" | "SequenceInsert":
            return [inputs[operator == "SequenceInsert"].merged(first)._replace(is_never_tensor=True)]
        case "SplitToSequence":
            return [Prediction(dtype, rank_plus(-(len(inputs) < 2 and not attributes.get("keepdims", 1))), True)]
        case "SequenceAt":
            return [Prediction(dtype, rank)]
        case "ConcatFromSequence":
            return [Prediction(dtype, rank_plus(bool(attributes.get("new_axis"))))]
        case "SequenceLength":
            return [Prediction(dtypes.int64, 0)]
        case "OptionalHasElement":
            return [Prediction(dtypes.bool_, 0)]
        case "Constant":
            return [Prediction(dtypes.string, np.ndim(next(iter(attributes.values()))))]
        case "Cast":
            return [Prediction(dtype_named(attributes["to"]), rank)]
        case "CastLike":
            return [Prediction(inputs[1].dtype, rank)]
        case "StringConcat":
            return [Prediction(dtypes.string, max(each.rank or 0 for each in inputs))]
        case "RegexFullMatch":
            return [Prediction(dtypes.bool_, rank)]
        case "StringSplit":
            return [Prediction(dtypes.string, rank_plus(1)), Prediction(dtypes.int64, rank)]
        case "TfIdfVectorizer":
            return [Prediction(dtypes.float32, rank)]
        case "Tokenizer":
            return [Prediction(dtypes.string, rank_plus(1))]
        case "OneHotEncoder":
            return [Prediction(dtypes.float32, rank_plus(1))]
        case "CategoryMapper" | "LabelEncoder" if "cats_strings" in attributes or "classes_strings" in attributes:
            return [Prediction(dtypes.int64 if dtype == dtypes.string else dtypes.string, rank)]
        case "LabelEncoder":
            return [Prediction(label_table(**attributes)[1].dtype, rank)]
        case "DictVectorizer":
            return [Prediction(dtype, 2)]
        case "CastMap":
            types = {"TO_INT64": dtypes.int64, "TO_STRING": dtypes.string}
            return [Prediction(types.get(attributes.get("cast_to", ""), dtypes.float32), 2)]
        case "ZipMap":
            return [Prediction(is_never_tensor=True)]
        case "ImageDecoder":
            return [Prediction(dtypes.uint8, 3)]
        case "NonMaxSuppression":
            return [Prediction(dtypes.int64, 2)]
        case "Unique":
            return [Prediction(dtype, rank if "axis" in attributes else 1), *[Prediction(dtypes.int64, 1)] * 3]
    return []
