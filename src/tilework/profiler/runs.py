"""A run of a table, as the profiler keeps it."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilework.profiler.frames import Metrics
from tilework.profiler.paths import FramePath
from tilework.runtime.backend import Label, Processor, Table


@dataclass(frozen=True, eq=False)
class Launches:
    """What stays the same from run to run. It does not keep the table alive."""

    key: str  # equal for equal tables, so that loading a model again and again adds nothing to a tree
    processor: Processor
    names: list[str]
    kernels: list[str]
    codes: list[bytes]
    extents: np.ndarray  # on a CPU, the address of each one's code, and a bound on its length

    @staticmethod
    def of(table: Table) -> Launches:
        loaded: list[Any] = [kernel for kernel, _ in table.launches]
        labels = table.labels or [Label("kernel")] * len(loaded)
        names, codes = list(map(frame_name, labels)), [kernel.code for kernel in loaded]
        key = hashlib.sha256(repr((table.processor, names, list(map(hash, codes)))).encode()).hexdigest()
        extents = np.array([(getattr(kernel, "entry", 0), len(kernel.code)) for kernel in loaded], np.int64)
        return Launches(key, table.processor, names, [label.kernel for label in labels], codes, extents)

    def renamed(self, name: str) -> Launches:
        return replace(self, key=self.key + name, names=[name])


def frame_name(label: Label) -> str:
    return f"{', '.join(label.nodes)} [{label.kernel}]" if label.nodes else label.kernel


class Target(NamedTuple):
    """Where one session files a run."""

    store: Store
    path: FramePath
    launches: Launches


class Store(ABC):
    """A session's data. Any thread may add to it."""

    @abstractmethod
    def add_run(
        self, target: Target, times: np.ndarray, spans: np.ndarray | None, work: np.ndarray | None, metrics: Metrics
    ) -> None:
        """The arrays are as in `Watch.finish` and `Binding`. `metrics` are a hook's, for a table of one launch."""

    @abstractmethod
    def add_frame(self, path: FramePath, metrics: Metrics, start: int, end: int) -> None:
        """A scope, or a node that ran on the host."""

    @abstractmethod
    def save(self, path: Path) -> None: ...
