"""Writes an export's weights file: a header, then the packed weights of every CPU level, equal ones once."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from tilework.backends.cpu.native.loading import permanent_code
from tilework.backends.cpu.native.types import Ptr
from tilework.exporter.native.description import HEADER_BYTES, MAGIC, PIECE_BYTES, UNUSED, PieceRow
from tilework.exporter.native.weights import checksum
from tilework.runtime.backend import WEIGHTS
from tilework.runtime.block import CompiledBlock


@functools.cache
def _checksum() -> Callable[[Ptr[Any], int], int]:
    """The library's own checksum, linked into this process."""
    return permanent_code(checksum).function(checksum)


class WeightsFile:
    """A weights file that is being written. `model` is a digest of the model's own file."""

    def __init__(self, file: BinaryIO, model: str) -> None:
        self.pieces: list[PieceRow] = []
        self.size = HEADER_BYTES
        self._file, self._identity = file, hashlib.sha256(model.encode())
        self._written: dict[bytes, range] = {}
        file.write(bytes(HEADER_BYTES))

    def add(self, weight: np.ndarray) -> range:
        """Write a packed weight unless the file has it already, and return the numbers of its pieces."""
        if (digest := hashlib.sha256(weight.data).digest()) not in self._written:
            first = len(self.pieces)
            for start in range(0, len(weight), PIECE_BYTES):
                piece = weight[start : start + PIECE_BYTES]
                self.pieces.append(PieceRow(self.size, len(piece), _checksum()(Ptr(piece.ctypes.data), len(piece))))
                self.size += self._file.write(piece.data)
            self._written[digest] = range(first, len(self.pieces))
            self._identity.update(digest)
        return self._written[digest]

    def finish(self) -> bytes:
        """Write the header, and return the identity in it."""
        self._file.seek(0)
        self._file.write(MAGIC + (identity := self._identity.digest()))
        return identity


class LevelWeights:
    """Where one CPU level has its weights in memory: in the order of their first use, as `WeightStore` has them."""

    def __init__(self, file: WeightsFile) -> None:
        self.size = 0
        self._file, self._starts = file, dict[range, int]()

    def place(self, compiled: CompiledBlock) -> np.ndarray:
        """Add a block's weights, and return the `ArgumentRow.address` of each of its arguments."""
        block, shifts = compiled.block, []
        for offset, size in block.weights:
            pieces = self._file.add(compiled.weights[offset : offset + size])
            if pieces not in self._starts:
                self._starts[pieces], self.size = self.size, self.size + size
            shifts.append(self._starts[pieces] - offset)
        bases = np.array(block.bases, np.int64)
        addresses = np.zeros_like(bases)
        addresses[bases == WEIGHTS] = [shifts[number] for number in block.weight_numbers]
        return addresses

    def places(self) -> list[int]:
        """The result for `LevelRow.places`, once every level has added its weights to the file."""
        places = [UNUSED] * len(self._file.pieces)
        for pieces, start in self._starts.items():
            places[pieces.start : pieces.stop] = range(start, start + len(pieces) * PIECE_BYTES, PIECE_BYTES)
        return places
