"""The autotuner's search: build each candidate, reject those that fail, time the rest, and keep the fastest.

`@autotune`, a model's first run and `tilework tune` all use it. They differ in how they build and time a candidate.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from tilework.core.errors import CompileError

C = TypeVar("C")  # a candidate
T = TypeVar("T")  # a trial: a candidate that is ready to run


@dataclass(frozen=True)
class Measured(Generic[C, T]):
    candidate: C
    trial: T
    time: float


class Search(ABC, Generic[C, T]):
    """A search for the fastest of some candidates. It goes step by step, so that a caller can keep to a budget."""

    rejects: ClassVar[tuple[type[Exception], ...]] = (CompileError,)  # the errors that only rule a candidate out
    least_gain: ClassVar[float] = 0  # the share of the best time that a candidate must save to become the best

    def __init__(self, candidates: Iterable[C]) -> None:
        self.untried = list(candidates)
        self.times: list[tuple[C, float]] = []
        self.rejected: list[tuple[C, Exception]] = []
        self.best: Measured[C, T] | None = None

    @abstractmethod
    def build(self, candidate: C) -> T:
        """Make a candidate ready to run."""

    @abstractmethod
    def time(self, trial: T) -> float:
        """Measure a trial, in any unit that is the same for the whole search."""

    def next_candidate(self) -> C:
        return self.untried[0]

    def step(self) -> None:
        """Try one more candidate."""
        candidate = self.next_candidate()
        try:
            time = self.time(trial := self.build(candidate))
        except self.rejects as error:
            self.rejected.append((candidate, error))
        else:
            self.times.append((candidate, time))
            if self.best is None or time < self.best.time * (1 - self.least_gain):
                self.best = Measured(candidate, trial, time)
        self.untried.remove(candidate)

    def finish(self) -> Measured[C, T]:
        """Try the remaining candidates, and return the fastest. If all were rejected, raises the first one's error."""
        while self.untried:
            self.step()
        if self.best is None:
            raise self.rejected[0][1]
        return self.best
