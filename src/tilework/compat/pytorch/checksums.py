"""Checksums of tensors' memory, which show whether a weight has changed.

PyTorch's version counter misses a write through `.data`, through NumPy or by another process, so only the bytes can
tell. A checksum is the sum of 32-bit words times random 32-bit factors, modulo 2**64: a multilinear hash. It always
sees a change of one word, and misses any other change with a probability of at most 2**-31.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

import tilework.language as tl
from tilework.language.compiled import CompiledKernel
from tilework.language.jit import jit
from tilework.runtime.backend import find_backend
from tilework.tile import ir

_WORD = 4  # bytes
_CHUNK = 4096  # words with one checksum; their factors stay in the first-level cache
_STEP = 32
_FACTORS = np.random.default_rng(0).integers(2**31, size=_CHUNK, dtype=np.uint32) * np.uint32(2) + np.uint32(1)


@jit
def weight_checksums(factors: tl.Array, chunks: tl.Array, out: tl.Array, STEP: tl.constexpr) -> None:
    """The checksum of one chunk. A row of `chunks` is its offset from `factors` and its length, both in words."""
    chunk, lanes = tl.program_id(0), tl.arange(0, STEP)
    words, length = factors + tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1).to(tl.int32)
    sums, whole = tl.zeros((STEP,), tl.uint64), length // STEP * STEP
    for at in range(0, whole, STEP):
        sums += tl.load(words + at + lanes).to(tl.uint64) * tl.load(factors + at + lanes).to(tl.uint64)
    total = tl.sum(sums)
    for at in range(whole, length):
        total += tl.load(words + at).to(tl.uint64) * tl.load(factors + at).to(tl.uint64)
    tl.store(out + chunk, total)


class Checksums:
    """Reads some ranges of memory in one launch, as often as asked. It is for one thread at a time.

    A range is an address and a length in bytes. It is rounded out to whole words, which never reach another page.
    """

    def __init__(self, ranges: Sequence[tuple[int, int]], threads: int | None) -> None:
        rows, owners = [], []
        for owner, (address, length) in enumerate(ranges):
            first, end = address // _WORD, -(-(address + length) // _WORD) if length else 0
            starts = range(first, end, _CHUNK)
            rows += [(start - _FACTORS.ctypes.data // _WORD, min(_CHUNK, end - start)) for start in starts]
            owners += [owner] * len(starts)
        self._bounds = np.searchsorted(owners, np.arange(len(ranges) + 1))
        self._sums = np.zeros(len(rows), np.uint64)
        if rows:
            chunks = np.array(rows, np.int64).ravel()
            launch = weight_checksums._prepare((len(rows),), (_FACTORS, chunks, self._sums, _STEP), {})
            kernel = _on_cpu(launch.specialisation.function, threads)
            self._launch = functools.partial(kernel._run, launch.grid, launch.arguments.values)

    def read(self) -> bytes:
        """The checksums of what the memory holds now."""
        if len(self._sums):
            self._launch()
        return self._sums.tobytes()

    def by_range(self, checksums: bytes) -> list[bytes]:
        """Split what `read` gave into a part for each range."""
        offsets = (self._bounds * self._sums.itemsize).tolist()
        return [checksums[start:end] for start, end in itertools.pairwise(offsets)]


@functools.lru_cache(8)
def _on_cpu(function: ir.Function, threads: int | None) -> CompiledKernel:
    """The kernel for the CPU, whose addresses it reads, whatever TILEWORK_DEVICE says."""
    return CompiledKernel(function, find_backend("cpu"), threads)
