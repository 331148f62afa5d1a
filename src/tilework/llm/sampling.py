"""Chooses the next token from logits."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.core.errors import InputError, ModelError

_GREEDY_BELOW = 1e-6  # a temperature
_LOWEST_EXPONENT = -60  # below it exp is as good as 0, and would soon give denormals, which are slow
_BLOCK = 512
# For each option: its type, its range, and how to say them. An integer may also be None.
_RULES: tuple[tuple[str, type, Callable[[Any], bool], str], ...] = (
    ("temperature", Real, lambda x: 0 <= x < 1e30, "a number of at least 0"),
    ("top_k", Integral, lambda x: x >= 1, "a positive integer or None"),
    ("top_p", Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    ("min_p", Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    ("repetition_penalty", Real, lambda x: 1e-6 <= x <= 1e6, "a positive number, such as 1.1"),
    ("seed", Integral, lambda x: x >= 0, "an integer of at least 0, or None"),
)


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. The steps come in transformers' order: penalty, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, kind, is_valid, wanted in _RULES:
            value = getattr(self, name)
            if not (value is None and kind is Integral) and not (isinstance(value, kind) and is_valid(value)):
                raise InputError(f"{name} must be {wanted}, not {value!r}")


class Sampler:
    """Chooses the tokens of one text. It never sorts the vocabulary: each filter is a floor under the probabilities."""

    def __init__(self, options: Sampling, prompt: Iterable[int]) -> None:
        self._options, self._random = options, Random(None if options.seed is None else int(options.seed))
        self._seen = np.fromiter(set(prompt), np.intp)

    def choose(self, logits: NDArray[np.float32]) -> int:
        options = self._options
        if options.repetition_penalty != 1:
            logits, seen, penalty = logits.copy(), logits[self._seen], np.float32(options.repetition_penalty)
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise ModelError("the model gave logits that are not finite, so its weights may be damaged")
        if options.temperature >= _GREEDY_BELOW:
            if options.top_k is not None and options.top_k < len(logits):
                # By the logits, since a high temperature rounds unequal probabilities to one value.
                tokens = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
                token = int(tokens[self._draw_among_likely(logits[tokens] - logits[token])])
            else:
                token = self._draw_among_likely(logits - logits[token])
        if options.repetition_penalty != 1 and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def _draw_among_likely(self, logits: NDArray[np.float32]) -> int:
        """Draw an index that passes top-p and min-p, given logits whose highest is 0. They are overwritten."""
        options = self._options
        logits *= np.float32(1 / options.temperature)
        weights = np.exp(np.maximum(logits, _LOWEST_EXPONENT, out=logits), out=logits)
        floor = _nucleus_floor(weights, options.top_p) if options.top_p < 1 else 0.0
        if not (floor := max(floor, options.min_p)):
            return self._draw(weights)
        tokens = np.flatnonzero(weights >= np.float32(floor))
        return int(tokens[self._draw(weights[tokens])])

    def _draw(self, weights: NDArray[np.float32]) -> int:
        """Draw a block of indices and then an index within it, since a running sum of all of them is slow."""
        start = _BLOCK * self._index(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._index(weights[start : start + _BLOCK])

    def _index(self, weights: NDArray[np.float32]) -> int:
        ends = weights.cumsum(dtype=np.float64)
        return int(ends[:-1].searchsorted(self._random.random() * ends[-1], "right"))


def _nucleus_floor(weights: NDArray[np.float32], share: float) -> float:
    """The least of the fewest weights that together have this share of the sum."""
    total = float(weights.sum())
    # All the weights below this come to less than the rest of the sum, so the nucleus needs none of them.
    likely = np.sort(weights[weights >= min(1.0, (1 - share) * total / len(weights))])[::-1]
    return float(likely[likely.cumsum(dtype=np.float64)[:-1].searchsorted(share * total)])
