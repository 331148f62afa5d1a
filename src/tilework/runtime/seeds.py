"""The seeds of random operators. A run takes one when it first needs it, and keeps it if it has to start again."""

import os
from typing import NamedTuple

import numpy as np

from tilework.system.forks import Lock

CALL_SHIFT = 32  # a call's number goes above this many bits of the run's


class RunSeed(NamedTuple):
    """All that decides the random numbers of one run."""

    entropy: int  # 63 bits, which an operator with a seed of its own ignores
    number: int  # how many runs have taken a seed before

    def for_call(self, call: int) -> np.ndarray:
        """A block's hidden last input, given how many of the run's calls have taken one before."""
        return np.array([self.entropy, self.number + (call << CALL_SHIFT)], np.uint64)


class SeedSeries:
    """Gives each run of a model a new seed, whichever plan serves it. Any number of threads may use it at once."""

    def __init__(self) -> None:
        self._taken, self._lock = 0, Lock()
        self.entropy: int | None = None  # of every run, if the series is to be repeatable

    def take(self) -> RunSeed:
        with self._lock:
            number = self._taken
            self._taken += 1
        entropy = int.from_bytes(os.urandom(8)) if self.entropy is None else self.entropy
        return RunSeed(entropy % 2**63, number)
