"""Operators that make or look inside strings. Those that only move or compare them are compiled."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import require, supported
from tilework.executor.host.registry import MICROSOFT, Memo, host_operator, once
from tilework.system.stored_types import carrier, dtype_named


def _each(function: Callable[..., Any], dtype: DType, *arrays: np.ndarray) -> np.ndarray:
    """Apply a Python function to each element."""
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype)


@host_operator("Constant")
def literal(
    *, value: np.ndarray | None = None, value_string: str | None = None, value_strings: Sequence[str] | None = None
) -> np.ndarray:
    return np.array(next(each for each in (value, value_string, value_strings) if each is not None), object)


@host_operator("Cast")
def cast(x: np.ndarray, *, to: str, saturate: int = 1, round_mode: str = "up") -> np.ndarray:
    """Convert to or from strings. `to` is the type's name, which the importer puts in the place of ONNX's code."""
    return converted(x, dtype_named(to))


@host_operator("CastLike")
def cast_like(x: np.ndarray, like: np.ndarray, *, saturate: int = 1, round_mode: str = "up") -> np.ndarray:
    return converted(x, like.dtype)


def converted(x: np.ndarray, dtype: DType) -> np.ndarray:
    """Convert numbers to strings, or an array of strings or of Python's numbers to any type."""
    if dtype == dtypes.string:
        numbers = x if x.dtype == dtype else x.astype(np.uint8 if x.dtype == bool else carrier(x.dtype))
        return x if x.dtype == dtype else np.array([*map(_number_text, numbers.flat)], object).reshape(x.shape)
    rounded = scalar.cast(_each(float, dtypes.float64, x), dtype)
    if not dtypes.is_integer(dtype):
        return rounded
    # float64 cannot hold every integer.
    is_whole = _each(lambda text: re.fullmatch(r"\s*[-+]?\d+\s*", str(text)) is not None, dtypes.bool_, x)
    exact = _each(lambda text: int(text) % 2**64, dtypes.uint64, np.where(is_whole, x, "0"))
    return np.where(is_whole, exact.astype(dtype), rounded)


def _number_text(number: np.generic) -> str:
    return str(number).replace("inf", "INF").replace("nan", "NaN")


@host_operator("StringConcat")
def concatenate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _each(str.__add__, dtypes.string, a, b)


def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile one of RE2's patterns."""
    require(not re.search(r"\[:\^?[a-z]+:\]", pattern), "classes such as [:alpha:] are not supported in its pattern")
    try:
        return re.compile(pattern, re.ASCII)  # as in RE2, classes such as \w hold only ASCII
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} is invalid: {error}") from None


@host_operator("RegexFullMatch")
def full_match(x: np.ndarray, *, pattern: str) -> np.ndarray:
    expression = _compiled(pattern)
    return _each(lambda text: expression.fullmatch(text) is not None, dtypes.bool_, x)


@host_operator("Tokenizer", MICROSOFT)
def tokenize(
    x: np.ndarray, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> np.ndarray:
    """Cut each string into the matches of `tokenexp`, or else at each of the `separators`, along a new last axis."""
    require(bool(separators or tokenexp) and mincharnum > 0, "it needs separators or a tokenexp, and mincharnum > 0")
    if list(separators) == [""] or (not separators and tokenexp == "."):
        rows = [list(text) for text in x.flat]
    elif separators:
        rows = [[text] for text in x.flat]
        for expression in map(_compiled, separators):
            rows = [[part for text in row for part in _between(expression, text, mincharnum)] for row in rows]
    else:
        expression = _compiled(tokenexp)
        rows = [list(_matches(expression, text, mincharnum)) for text in x.flat]
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    width = max(map(len, rows), default=0)
    return np.array([row + [pad_value] * (width - len(row)) for row in rows], object).reshape(*x.shape, width)


def _matches(expression: re.Pattern[str], text: str, shortest: int) -> Iterator[str]:
    """Yield the matches that are long enough. After one that is not, the search goes on from its second character."""
    start = 0
    while start < len(text) and (match := expression.search(text, start)):
        if len(match[0]) >= shortest:
            yield match[0]
            start = match.end()
        else:
            start = match.start() + 1


def _between(expression: re.Pattern[str], text: str, shortest: int) -> list[str]:
    """The parts between matches that are long enough."""
    return [part for part in expression.split(text)[:: expression.groups + 1] if len(part) >= shortest]


@host_operator("StringSplit")
def split(x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[np.ndarray, np.ndarray]:
    rows = [text.split(delimiter, maxsplit) if delimiter else text.strip().split(None, maxsplit) for text in x.flat]
    counts = np.array([len(row) for row in rows], np.int64).reshape(x.shape)
    width = int(counts.max(initial=0))
    return np.array([row + [""] * (width - len(row)) for row in rows], object).reshape(*x.shape, width), counts


@host_operator("StringNormalizer")
def normalize(
    x: np.ndarray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> np.ndarray:
    """Remove stop words and change case. Case follows Unicode, whatever the locale."""
    supported("case_change_action", case_change_action, "NONE", "LOWER", "UPPER")
    require(x.shape[:-1] in ((), (1,)), f"it takes one row of strings, not {x.shape}")
    folded, change = str if is_case_sensitive else str.lower, {"LOWER": str.lower, "UPPER": str.upper}
    stops = set(map(folded, stopwords))
    kept = [change.get(case_change_action, str)(text) for text in x.flat if folded(text) not in stops]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


@host_operator("TfIdfVectorizer")
def count_ngrams(
    x: np.ndarray,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
    memo: Memo = None,
) -> np.ndarray:
    supported("mode", mode, "TF", "IDF", "TFIDF")
    pool: Sequence[object] = pool_strings or pool_int64s
    require(all(0 <= start <= len(pool) for start in ngram_counts), "its ngram_counts lie outside its pool")

    def tables() -> tuple[dict[tuple[object, ...], int], np.ndarray]:
        spans = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True), 1)
        grams = [tuple(pool[at : at + size]) for size, (start, end) in spans for at in range(start, end, size)]
        factors = np.ones(max(ngram_indexes) + 1, np.float32)
        if mode != "TF" and weights:
            factors[list(ngram_indexes)] = weights
        return dict(zip(grams, ngram_indexes, strict=True)), factors

    (places, factors), rows = once(memo, "tables", tables), np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), len(factors)), np.float32)
    for row, found in zip(rows, counts, strict=True):
        for size in range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1):
            for step in range(1, 2 + min(max_skip_count, len(row)) * (size > 1)):
                for gram in zip(*(row[at * step :] for at in range(size)), strict=False):
                    if gram in places:
                        found[places[gram]] += 1
    return np.asarray((counts.clip(max=1) if mode == "IDF" else counts) * factors).reshape(*x.shape[:-1], len(factors))
