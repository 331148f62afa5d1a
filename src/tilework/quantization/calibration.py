"""Finds the range of each activation by running the float model on one sample at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto

from tilework.api.compile import compile_model
from tilework.core.errors import InputError
from tilework.quantization.arithmetic import Encoding, encoding_for
from tilework.system.progress import Progress

Feeds = Mapping[str, Any]
_DROPPED_BITS = 16  # a bin is the floats that share their other bits, so it is under 1% wide at any magnitude
_BINS = 1 << 32 - _DROPPED_BITS


class RangeObserver:
    """Tracks the range of one tensor, with a histogram if a percentile is wanted.

    It takes a fixed amount of memory, and its result does not depend on the order of the samples.
    """

    def __init__(self, percentile: float) -> None:
        self._tail = 1 - percentile / 100
        self.low, self.high = 0.0, 0.0
        self._counts = np.zeros(_BINS, np.int64) if self._tail else None

    def add(self, x: np.ndarray) -> bool:
        """Record one sample. Returns False if any element is not finite."""
        low, high = float(x.min(initial=0)), float(x.max(initial=0))
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self._counts is not None:
            self._counts += np.bincount(x.reshape(-1).view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        return math.isfinite(low) and math.isfinite(high)

    def range(self) -> tuple[float, float]:
        """The range seen, with the tail beyond the percentile cut off at each end, unless only zero would be left."""
        if self._counts is None:
            return self.low, self.high
        allowed, ends = self._tail * self._counts.sum(), []
        for by_size in self._counts.reshape(2, -1):  # the positive numbers, then the negative ones
            last = np.count_nonzero(by_size[::-1].cumsum() > allowed) - 1
            ends.append(float(np.uint32((last + 1 << _DROPPED_BITS) - 1).view(np.float32)) if last > 0 else 0.0)
        return (max(self.low, -ends[1]), min(self.high, ends[0])) if any(ends) else (self.low, self.high)


def each_result(
    model: ModelProto, tensors: Sequence[str], samples: Iterable[Feeds], progress: Progress
) -> Iterator[dict[str, np.ndarray]]:
    """Run the model on each sample, and yield the named tensors."""
    compiled = compile_model(model, device="cpu", outputs=tensors, progress=progress)
    for number, feeds in enumerate(samples):
        try:
            results = compiled.run(feeds)
        except InputError as error:
            raise InputError(f"calibration sample {number}: {error}") from None
        yield results


def calibrate(
    model: ModelProto, tensors: Sequence[str], samples: Iterable[Feeds], percentile: float, progress: Progress
) -> dict[str, Encoding]:
    """Choose an encoding for each named tensor, from its range over the samples."""
    observers, count = {name: RangeObserver(percentile) for name in tensors}, 0
    for results in each_result(model, tensors, samples, progress):
        for name, x in results.items():
            if not observers[name].add(x):
                raise InputError(
                    f"calibration sample {count}: the tensor {name!r} is not finite, so it has no range\n"
                    "hint: check the sample, or exclude the nodes that read this tensor"
                )
        count += 1
        results.clear()  # or two samples' tensors would be alive at once
    if not count:
        raise InputError("the calibration data is empty\nhint: for dynamic quantization, give none")
    return {name: encoding_for(*observer.range()) for name, observer in observers.items()}
