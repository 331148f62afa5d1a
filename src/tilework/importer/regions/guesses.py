"""Predicts the types of host operators' results, so that what follows them is compiled before the first run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.executor.host.ml import label_table
from tilework.importer.regions.values import Guess
from tilework.system.stored_types import dtype_named


def guess_results(operator: str, inputs: Sequence[Guess], attributes: Mapping[str, Any]) -> list[Guess]:
    """Guess the first results of a host operator. A wrong or missing guess only costs a compile at the first run."""
    first = inputs[0] if inputs else Guess(is_never_tensor=True)
    dtype, rank = first.dtype, first.rank

    def rank_plus(more: int) -> int | None:
        return None if rank is None else rank + more

    match operator:
        case "Identity" | "Optional" | "OptionalGetElement" | "SequenceErase" | "StringNormalizer":
            return [first]
        case "SequenceConstruct" | "SequenceInsert":
            return [inputs[operator == "SequenceInsert"].merged(first)._replace(is_never_tensor=True)]
        case "SplitToSequence":
            return [Guess(dtype, rank_plus(-(len(inputs) < 2 and not attributes.get("keepdims", 1))), True)]
        case "SequenceAt":
            return [Guess(dtype, rank)]
        case "ConcatFromSequence":
            return [Guess(dtype, rank_plus(bool(attributes.get("new_axis"))))]
        case "SequenceLength":
            return [Guess(dtypes.int64, 0)]
        case "OptionalHasElement":
            return [Guess(dtypes.bool_, 0)]
        case "Constant":
            return [Guess(dtypes.string, np.ndim(next(iter(attributes.values()))))]
        case "Cast":
            return [Guess(dtype_named(attributes["to"]), rank)]
        case "CastLike":
            return [Guess(inputs[1].dtype, rank)]
        case "StringConcat":
            return [Guess(dtypes.string, max(each.rank or 0 for each in inputs))]
        case "RegexFullMatch":
            return [Guess(dtypes.bool_, rank)]
        case "StringSplit":
            return [Guess(dtypes.string, rank_plus(1)), Guess(dtypes.int64, rank)]
        case "TfIdfVectorizer":
            return [Guess(dtypes.float32, rank)]
        case "Tokenizer":
            return [Guess(dtypes.string, rank_plus(1))]
        case "OneHotEncoder":
            return [Guess(dtypes.float32, rank_plus(1))]
        case "CategoryMapper" | "LabelEncoder" if "cats_strings" in attributes or "classes_strings" in attributes:
            return [Guess(dtypes.int64 if dtype == dtypes.string else dtypes.string, rank)]
        case "LabelEncoder":
            return [Guess(label_table(**attributes)[1].dtype, rank)]
        case "DictVectorizer":
            return [Guess(dtype, 2)]
        case "CastMap":
            types = {"TO_INT64": dtypes.int64, "TO_STRING": dtypes.string}
            return [Guess(types.get(attributes.get("cast_to", ""), dtypes.float32), 2)]
        case "ZipMap":
            return [Guess(is_never_tensor=True)]
        case "ImageDecoder":
            return [Guess(dtypes.uint8, 3)]
        case "NonMaxSuppression":
            return [Guess(dtypes.int64, 2)]
        case "Unique":
            return [Guess(dtype, rank if "axis" in attributes else 1), *[Guess(dtypes.int64, 1)] * 3]
    return []
