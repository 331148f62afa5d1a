"""PC sampling on NVIDIA GPUs. Each launch is sampled alone, since nodes share kernels and an address names no node."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

from tilework.backends.cuda import cupti
from tilework.backends.cuda.driver import call
from tilework.core.location import is_builtin
from tilework.profiler.frames import SAMPLES, Line
from tilework.profiler.options import Sampling
from tilework.profiler.runs import Destination
from tilework.profiler.sources import definition_at
from tilework.profiler.tree import Tree
from tilework.runtime import Device

_DEFAULT_PERIOD, _LEAST_PERIOD, _MOST_PERIOD = 10, 5, 31  # each is a power of two, in cycles


class CudaSampler:
    """Samples one GPU through CUPTI, for all sessions."""

    def __init__(self, device: Device, sampling: Sampling) -> None:
        adapter: Any = device._adapter
        self._driver, self._lock = adapter._driver, threading.Lock()
        megahertz, period = self._driver.attribute("CLOCK_RATE") / 1000, _DEFAULT_PERIOD
        if sampling.interval:
            period = min(max(round(math.log2(sampling.interval * megahertz)), _LEAST_PERIOD), _MOST_PERIOD)
        self._facts = {"sampler": "cupti", "interval (us)": round(2**period / megahertz, 3)}
        self._checksum, self._line = functools.cache(cupti.checksum), functools.cache(_line)
        with self._driver.current():
            self._cupti: cupti.PcSampling | None = cupti.PcSampling(int(call("cuCtxGetCurrent")), period)

    @contextlib.contextmanager
    def sampling(self, destinations: tuple[Destination, ...], launch: int) -> Iterator[None]:
        """Sample the launch that is made inside this block, and add its lines and stall reasons to the trees."""
        with self._lock, self._driver.current():
            if self._cupti is None:  # another thread has ended the session
                yield
                return
            call("cuCtxSynchronize")
            self._cupti.start()
            try:
                yield
                call("cuCtxSynchronize")
            finally:
                samples = self._cupti.stop()
            lost, self._cupti.dropped = self._cupti.dropped, 0
        launches = destinations[0].launches
        cubin = launches.codes[launch]
        # Another library's kernels may run in the same context meanwhile.
        ours = [each for each in samples if each.checksum == self._checksum(cubin) and each.stalls]
        for destination in destinations:
            assert isinstance(destination.store, Tree)
            destination.store.add_facts(launches.processor, self._facts, lost)
            for each in ours:
                line = self._line(cubin, each.function, each.offset, launches.kernels[launch])
                destination.store.add_line(
                    destination, launch, line, {SAMPLES: sum(each.stalls.values()), **each.stalls}
                )

    def close(self) -> None:
        with self._lock, self._driver.current():
            if self._cupti:
                self._cupti.close()
            self._cupti = None


def _line(cubin: bytes, function: bytes, offset: int, kernel: str) -> Line | None:
    """The Python line of an offset in a cubin, or None for code from a builtin or a header."""
    place = cupti.source_line(cubin, function, offset)
    if place is None or is_builtin(place[0]) or place[0].endswith((".cu", ".h", ".hpp")):
        return None
    found = definition_at(*place)
    return Line(*place, found.name if found else kernel)
