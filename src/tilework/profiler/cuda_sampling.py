"""PC sampling on NVIDIA GPUs. Each launch is sampled alone, since nodes share kernels and an address names no node."""

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from tilework.backends.cuda import cupti
from tilework.backends.cuda.driver import call
from tilework.core.errors import DeviceError
from tilework.core.location import is_builtin
from tilework.profiler.frames import FAILED_SAMPLINGS, LOST_SAMPLES, SAMPLES, UNKNOWN_SAMPLES, Line
from tilework.profiler.options import Sampling
from tilework.profiler.runs import Destination
from tilework.profiler.sources import definition_at
from tilework.profiler.tree import Tree
from tilework.runtime import Device

_DEFAULT_PERIOD, _LEAST_PERIOD, _MOST_PERIOD = 10, 5, 31  # each is a power of two, in cycles


class CudaSampler:
    """Samples one GPU through CUPTI, for all sessions.

    An error from CUPTI costs a launch its samples, and never fails the run. The first one gives a warning.
    """

    def __init__(self, device: Device, sampling: Sampling) -> None:
        adapter: Any = device._adapter
        self._name, self._driver, self._lock = device.name, adapter._driver, threading.Lock()
        megahertz, period = self._driver.attribute("CLOCK_RATE") / 1000, _DEFAULT_PERIOD
        if sampling.interval:
            period = min(max(round(math.log2(sampling.interval * megahertz)), _LEAST_PERIOD), _MOST_PERIOD)
        self._facts = {"sampler": "cupti", "interval (us)": round(2**period / megahertz, 3)}
        self._checksum, self._line = functools.cache(cupti.checksum), functools.cache(_line)
        self._is_closed = self._has_warned = False
        with self._driver.current():
            self._enable = functools.partial(cupti.PcSampling, int(call("cuCtxGetCurrent")), period)
            self._cupti: cupti.PcSampling | None = self._enable()

    @contextlib.contextmanager
    def sampling(self, destinations: tuple[Destination, ...], launch: int) -> Iterator[None]:
        """Sample the launch that is made inside this block, and add its lines and stall reasons to the trees."""
        launches, collected, errors = destinations[0].launches, cupti.Collected(), list[DeviceError]()
        cubin, ours = launches.codes[launch], []
        with self._lock, self._driver.current():
            if self._is_closed:  # another thread has ended the session
                yield
                return
            call("cuCtxSynchronize")
            with self._recovering(errors):
                self._cupti = self._cupti or self._enable()
                self._cupti.start()
            try:
                yield
                call("cuCtxSynchronize")
            finally:
                with self._recovering(errors):
                    if self._cupti:
                        self._cupti.stop(collected)
            with self._recovering(errors):
                # Another library's kernels may run in the same context meanwhile.
                ours = [each for each in collected.samples if each.checksum == self._checksum(cubin) and each.stalls]
        unknown = collected.without_cubin + _count(collected.samples) - _count(ours)
        counts = {LOST_SAMPLES: collected.dropped, UNKNOWN_SAMPLES: unknown, FAILED_SAMPLINGS: int(bool(errors))}
        for destination in destinations:
            assert isinstance(destination.store, Tree)
            destination.store.add_facts(launches.processor, self._facts, counts)
            for each in ours:
                line = self._line(cubin, each.function, each.offset, launches.labels[launch].kernel)
                destination.store.add_line(destination, launch, line, {SAMPLES: _count([each]), **each.stalls})
        if errors and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self._name} has lost samples of a launch: {errors[0]}", RuntimeWarning, stacklevel=1)

    def close(self) -> None:
        with self._lock, self._driver.current():
            self._is_closed = True
            self._disable()

    @contextlib.contextmanager
    def _recovering(self, errors: list[DeviceError]) -> Iterator[None]:
        """Catch an error from CUPTI, and disable sampling until the next launch enables it again.

        That drops whatever CUPTI still holds, which would otherwise count for the next launch.
        """
        try:
            yield
        except DeviceError as error:
            errors.append(error)
            self._disable()

    def _disable(self) -> None:
        enabled, self._cupti = self._cupti, None
        if enabled:
            with contextlib.suppress(DeviceError):
                enabled.close()


def _count(samples: list[cupti.Sampled]) -> int:
    return sum(count for each in samples for count in each.stalls.values())


def _line(cubin: bytes, function: bytes, offset: int, kernel: str) -> Line | None:
    """The Python line of an offset in a cubin, or None for code from a builtin or a header."""
    place = cupti.source_line(cubin, function, offset)
    if place is None or is_builtin(place[0]) or place[0].endswith((".cu", ".h", ".hpp")):
        return None
    found = definition_at(*place)
    return Line(*place, found.name if found else kernel)
