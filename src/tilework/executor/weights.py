"""Puts packed weights on the device, once for all of a model's blocks and plans."""

import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilework.runtime.backend import Backend, WeightPlace
from tilework.system.forks import Lock

_SMALLEST_SHARED = 4096  # bytes; a smaller weight, such as a bias, is better off beside the next one that is read
_SAMPLE = 1024  # bytes at each end of a weight, by which it is looked up
_Key = tuple[int, int]  # a weight's size, and the checksum of its sample


@dataclass(eq=False)
class Chunk:
    """One allocation of weights on the device. It lives as long as a block uses any of them."""

    memory: Any
    offsets: dict[_Key, list[int]] = field(default_factory=dict)  # of those that may be shared


class WeightStore:
    """The weights that a model has on its device. It keeps none of them alive.

    Weights are shared by content, since two plans may or may not pack a constant alike.
    """

    def __init__(self) -> None:
        self._chunks: weakref.WeakSet[Chunk] = weakref.WeakSet()
        self._lock = Lock()

    def place(
        self, packed: np.ndarray, extents: Sequence[Sequence[int]], backend: Backend
    ) -> tuple[list[WeightPlace], set[Chunk]]:
        """Find a place for each weight in `packed`, given its offset and size. Also returns the chunks to keep alive.

        Those that are new go into one chunk, in the same order.
        """
        weights = [packed[offset : offset + size] for offset, size in extents]
        keys = list(map(sharing_key, weights))
        with self._lock:
            chunks = list(self._chunks)
            found = [key and _find(each, key, chunks, backend) for each, key in zip(weights, keys, strict=True)]
            new = [each for each, place in zip(weights, found, strict=True) if not place]
            if len(new) < len(weights):
                packed = backend.host_memory(sum(map(len, new)))
                np.concatenate([packed[:0], *new], out=packed)
            self._chunks.add(own := Chunk(backend.upload(packed)))
            places, end = [], 0
            for key, place, (offset, size) in zip(keys, found, extents, strict=True):
                chunk, start = place or (own, end)
                places.append(WeightPlace(chunk.memory, start - offset))
                end += 0 if place else size
                if key and not place:
                    own.offsets.setdefault(key, []).append(start)
        return places, {own, *(place[0] for place in found if place)}


def have_same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.view(np.int64), b.view(np.int64))


def sharing_key(weight: np.ndarray) -> _Key | None:
    """A cheap key that equal packed weights have in common, or None for one that is too small to share."""
    if len(weight) < _SMALLEST_SHARED:
        return None
    return len(weight), zlib.crc32(weight[-_SAMPLE:].data, zlib.crc32(weight[:_SAMPLE].data))


def _find(weight: np.ndarray, key: _Key, chunks: Sequence[Chunk], backend: Backend) -> tuple[Chunk, int] | None:
    """The chunk and offset of a weight with the very same bytes, if there is one."""
    for chunk in chunks:
        for offset in chunk.offsets.get(key, ()):
            if have_same_bytes(backend.download(chunk.memory, offset, len(weight)), weight):
                return chunk, offset
    return None
