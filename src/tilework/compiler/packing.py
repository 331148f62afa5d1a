"""Packing: puts each weight in the format that its kernel reads, and lays all of them out in one block of memory.

Selection only names a format. To add one, subclass `WeightFormat` here, and give it to a `Weight` in the kernel's
specification. The kernel then gets an array of the format's type and shape.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from threading import Event

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.executor.weights import have_same_bytes, sharing_key
from tilework.kernels.cpu.winograd import INTEGER_LAST_FACTOR, INTEGER_SCALES

ALIGNMENT = 64  # bytes, of every weight and temporary
WORD = 4  # the bytes that one lane of an int8 dot instruction multiplies and sums
_BLOCK_COLUMNS = 512
ArrayType = tuple[DType, tuple[int, ...]]


class WeightFormat(ABC):
    """An arrangement of a weight's values in memory."""

    @abstractmethod
    def packed_type(self, values: np.ndarray) -> ArrayType:
        """The element type and shape of what `pack` returns."""

    @abstractmethod
    def pack(self, values: np.ndarray) -> np.ndarray: ...

    def pack_into(self, out: np.ndarray, values: np.ndarray) -> None:
        """Pack into a contiguous array. A format overrides this to spare a temporary."""
        np.copyto(out, self.pack(values), casting="no")


@dataclass(frozen=True)
class RowMajor(WeightFormat):
    """The values as they are."""

    def packed_type(self, values: np.ndarray) -> ArrayType:
        return values.dtype, values.shape

    def pack(self, values: np.ndarray) -> np.ndarray:
        return values


@dataclass(frozen=True)
class Int8Words(WeightFormat):
    """Bytes as 32-bit words along the last axis, which is padded with zeros. A GPU's int8 GEMM reads these."""

    def packed_type(self, values: np.ndarray) -> ArrayType:
        return word_type(values.dtype), (*values.shape[:-1], -(-values.shape[-1] // WORD))

    def pack(self, values: np.ndarray) -> np.ndarray:
        whole = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % WORD)])
        return np.ascontiguousarray(whole).view(word_type(values.dtype))


@dataclass(frozen=True)
class Panels(WeightFormat):
    """GEMM weights in panels of a few columns, from [batch, taps, channels, width].

    The packed shape is [batch, panel, taps * channels, columns].

    A CPU's microkernel then reads its weights as one contiguous run. Bytes go four channels to a word.
    """

    columns: int

    def packed_type(self, values: np.ndarray) -> ArrayType:
        batch, taps, channels, width = values.shape
        dtype = word_type(values.dtype) if values.itemsize == 1 else values.dtype
        depth = taps * -(-channels * values.itemsize // dtype.itemsize)
        return dtype, (batch, -(-width // self.columns), depth, self.columns)

    def pack(self, values: np.ndarray) -> np.ndarray:
        dtype, shape = self.packed_type(values)
        return self.by_tap(values).view(dtype).reshape(shape)

    def pack_into(self, out: np.ndarray, values: np.ndarray) -> None:
        elements = self._strided(values)
        np.copyto(out.reshape(-1).view(values.dtype).reshape(elements.shape), elements)

    def by_tap(self, values: np.ndarray) -> np.ndarray:
        """The packed elements as [batch, panel, tap, word, column, element of the word]."""
        return np.ascontiguousarray(self._strided(values))

    def _strided(self, values: np.ndarray) -> np.ndarray:
        batch, taps, channels, width = values.shape
        group = WORD if values.itemsize == 1 else 1
        if channels % group or width % self.columns:
            values = np.pad(values, [(0, 0), (0, 0), (0, -channels % group), (0, -width % self.columns)])
        split = values.reshape(batch, taps, -(-channels // group), group, -1, self.columns)
        return split.transpose(0, 4, 1, 2, 5, 3)


@dataclass(frozen=True)
class WinogradPanels(WeightFormat):
    """Filters after Winograd's transform, in panels of a few columns.

    [group, 9 taps, channels, width] becomes [group, panel, point, depth, columns].

    Bytes become pairs of int16 in a word, scaled so that the transform is exact.
    """

    roots: tuple[float, ...]  # as in the kernel's `Patches`
    columns: int
    lanes: int
    dtype: DType  # of the result: float32, float16, or int32 for bytes

    def packed_type(self, values: np.ndarray) -> ArrayType:
        groups, _, channels, width = values.shape
        depth = channels // 2 if values.itemsize == 1 else channels
        return self.dtype, (groups, -(-width // self.columns), (2 * len(self.roots) + 2) ** 2, depth, self.columns)

    def pack(self, values: np.ndarray) -> np.ndarray:
        dtype, shape = self.packed_type(values)
        self.pack_into(out := np.empty(shape, dtype), values)
        return out

    def pack_into(self, out: np.ndarray, values: np.ndarray) -> None:
        side, is_int8 = 2 * len(self.roots), values.itemsize == 1
        places = [0, *(sign * root for root in self.roots for sign in (1, -1))]
        rows = [np.array([1, at, at * at]) / math.prod(at - other for other in places if other != at) for at in places]
        matrix = np.array([*rows, [0, 0, 1]])
        panels = Panels(self.columns).by_tap(values)
        outer = panels.shape[:3]
        if is_int8:
            matrix[-1] /= INTEGER_LAST_FACTOR[side]
            matrix = np.rint(matrix * INTEGER_SCALES[side])
            # Each vector of words becomes a vector of their even bytes, and one of their odd bytes.
            panels = panels.reshape(*outer, -1, self.lanes, self.columns, 2, 2).transpose(0, 1, 2, 3, 7, 4, 5, 6)
        taps = panels.reshape(*outer, -1).astype(np.float32, copy=False)
        elements = out.view(np.int16 if is_int8 else self.dtype).reshape(*outer[:2], len(matrix) ** 2, -1)
        _product_in_blocks(np.kron(matrix, matrix).astype(np.float32), taps, elements)


def _product_in_blocks(matrix: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """Write `matrix @ x` to `out`, in its type, for a small matrix and a few columns at a time.

    BLAS would share one long product among its threads, which then spin on the cores that LLVM needs.
    """

    def blocks(y: np.ndarray) -> np.ndarray:
        return y.reshape(*y.shape[:-1], -1, math.gcd(y.shape[-1], _BLOCK_COLUMNS)).swapaxes(-2, -3)

    result = out if out.dtype == x.dtype else np.empty(out.shape, x.dtype)
    np.matmul(matrix, blocks(x), out=blocks(result))
    if result is not out:
        np.copyto(out, result, casting="unsafe")


@dataclass(frozen=True)
class PanelsByBlock(WeightFormat):
    """The codes, scales or zero points of block-quantized weights, from [width, ...] to [panel, ..., columns]."""

    columns: int

    def packed_type(self, values: np.ndarray) -> ArrayType:
        return values.dtype, (-(-len(values) // self.columns), *values.shape[1:], self.columns)

    def pack(self, values: np.ndarray) -> np.ndarray:
        whole = np.pad(values, [(0, -len(values) % self.columns)] + [(0, 0)] * (values.ndim - 1))
        return np.moveaxis(whole.reshape(-1, self.columns, *values.shape[1:]), 1, -1)


def word_type(byte: DType) -> DType:
    """The type of a 32-bit word that holds four bytes of this type, as `tl.dot` takes it."""
    return dtypes.int32 if dtypes.is_signed(byte) else dtypes.uint32


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant of the model, with the format that it is to be packed in. `dtype` and `shape` are the packed ones."""

    values: np.ndarray
    format: WeightFormat = RowMajor()

    @property
    def dtype(self) -> DType:
        return self.format.packed_type(self.values)[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.packed_type(self.values)[1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Packing:
    """The result of packing: all the weights in one block of memory, and the offset of each."""

    memory: np.ndarray  # bytes
    offsets: dict[Weight, int]

    @property
    def extents(self) -> list[tuple[int, int]]:
        """Each distinct weight's offset and size, with the padding after it."""
        starts = sorted(set(self.offsets.values()))
        return [(start, end - start) for start, end in itertools.pairwise([*starts, len(self.memory)])]


def pack_weights(weights: Iterable[Weight], allocate: Callable[[int], np.ndarray], unwanted: Event) -> Packing:
    """Pack the weights one after another. Given in the order of first use, a run reads them sequentially.

    Weights that come out the same, as those of layers with tied parameters do, are kept once. Raises `CancelledError`
    once `unwanted` is set.
    """
    sizes = {weight: -(-weight.nbytes // ALIGNMENT) * ALIGNMENT for weight in weights}
    memory, offsets, end = allocate(sum(sizes.values())), {}, 0  # pages that are never touched cost nothing
    earlier: dict[Hashable, list[int]] = {}
    for weight, size in sizes.items():
        if unwanted.is_set():
            raise CancelledError
        place = memory[end : end + size]
        packed = place[: weight.nbytes].view(weight.dtype).reshape(weight.shape)
        weight.format.pack_into(packed, weight.values)
        alike = earlier.setdefault(key, []) if (key := sharing_key(place)) else []
        offsets[weight] = next((at for at in alike if have_same_bytes(memory[at : at + size], place)), end)
        if offsets[weight] == end:
            alike.append(end)
            end += size
        else:
            place[:] = 0
    return Packing(memory[:end], offsets)
