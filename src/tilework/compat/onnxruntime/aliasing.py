"""Decides which bound buffers a run may write in directly, from how they overlap the others.

Kernels assume that their output overlaps nothing that they read. So an output whose buffer does is computed elsewhere
and copied in after the run, unless it is a cache that the plan can update in place.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tilework.compat.onnxruntime.values import Extent, OrtValue
from tilework.core.options import States
from tilework.runtime.backend import Backend

_GPU_WORD = 4  # bytes; a GPU's kernels read narrower elements a word at a time


class Placement(NamedTuple):
    direct: list[str]  # the outputs whose buffers overlap nothing
    states: States  # the caches whose buffers are exactly those of their inputs, and overlap nothing else


class _Use(NamedTuple):
    extent: Extent
    is_output: bool
    name: str


def place_outputs(
    inputs: Mapping[str, OrtValue], outputs: Mapping[str, OrtValue], caches: Mapping[str, str], backend: Backend
) -> Placement:
    """Sort out the `outputs` that have buffers. `caches` gives the input that the model updates to make an output."""
    sides = (False, inputs), (True, outputs)
    uses = [_Use(x._extent, is_output, name) for is_output, side in sides for name, x in side.items() if x.is_tensor()]
    direct, states = [], []
    for group in _overlapping(uses):
        match group:
            case [_Use(_, True, name)] if is_usable(outputs[name], backend):
                direct.append(name)
            case [_Use(read, False, past), _Use(written, True, name)] if read == written and caches.get(name) == past:
                old, new = inputs[past]._tensor, outputs[name]._tensor
                if (old.shape, old.dtype) == (new.shape, new.dtype) and is_usable(outputs[name], backend):
                    states.append((name, past))
    return Placement(direct, tuple(sorted(states)))


def is_usable(value: OrtValue, backend: Backend) -> bool:
    """Whether a back end's kernels can use a tensor where it lies."""
    x = value._tensor
    if isinstance(x, np.ndarray):
        return backend.in_place and x.flags.aligned
    return backend.holds(x) and value._extent.start % max(_GPU_WORD, x.dtype.itemsize) == 0


def _overlapping(uses: list[_Use]) -> Iterator[list[_Use]]:
    """Group the uses so that no two of different groups share a byte. Empty ones are left out."""
    group, end = list[_Use](), 0
    for use in sorted(each for each in uses if each.extent.start < each.extent.end):
        if group and (use.extent.device != group[0].extent.device or use.extent.start >= end):
            yield group
            group, end = [], 0
        group.append(use)
        end = max(end, use.extent.end)
    if group:
        yield group
