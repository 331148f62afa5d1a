"""Parses a model file while reading the data of its large initializers straight into arrays.

Protobuf alone would copy each weight three times: into the file's bytes, into the message, and out of it.
"""

import io
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from tilework.importer.element_types import bit_width, element_type
from tilework.system import host
from tilework.system.background import PIECE, by_pieces

_LARGE = 1 << 16  # bytes
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


class LargeTensors:
    """The arrays of a model's large initializers, which the model itself marks as external data."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        # The key of an `external_data` entry whose value is an array's number. Being random, it is in no file.
        self._key = f"tilework.large_tensor.{os.urandom(16).hex()}"

    def find(self, tensor: TensorProto) -> np.ndarray | None:
        """A tensor's array, or None if its data is elsewhere."""
        return next((self._arrays.get(each.value) for each in tensor.external_data if each.key == self._key), None)

    def parse(self, file: BinaryIO) -> ModelProto:
        """Parse a binary model. It may raise any exception for a file that is not one."""
        model, end = ModelProto(), file.seek(0, io.SEEK_END)
        unread: dict[int, np.ndarray] = {}
        file.seek(0)
        for graph_end in _merge_all_but(ModelProto.GRAPH_FIELD_NUMBER, model, file, end):
            for tensor_end in _merge_all_but(GraphProto.INITIALIZER_FIELD_NUMBER, model.graph, file, graph_end):
                self._read_tensor(model.graph.initializer.add(), file, tensor_end, unread)
        _fill(unread, file, end)
        return model

    def _read_tensor(self, tensor: TensorProto, file: BinaryIO, end: int, unread: dict[int, np.ndarray]) -> None:
        """Parse a tensor. If it gets an array, the pieces of that are added to `unread`, by their file offsets."""
        if end - file.tell() < _LARGE:
            tensor.MergeFromString(file.read(end - file.tell()))
            return
        place = None
        for data_end in _merge_all_but(TensorProto.RAW_DATA_FIELD_NUMBER, tensor, file, end):
            place = file.tell(), data_end - file.tell()
        if place is None:
            return
        (start, size), dtype = place, element_type(tensor.data_type)
        is_plain = not dtype.hasobject and bit_width(dtype) >= 8 and tensor.data_location == TensorProto.DEFAULT
        if not is_plain or tensor.HasField("segment") or size != math.prod(tensor.dims) * dtype.itemsize:
            file.seek(start)
            tensor.raw_data = file.read(size)
            return
        data = np.empty(size, np.uint8)
        unread.update({start + at: data[at : at + PIECE] for at in range(0, size, PIECE)})
        self._arrays[number := str(len(self._arrays))] = array = data.view(dtype).reshape(tuple(tensor.dims))
        array.flags.writeable = False
        tensor.ClearField("external_data")
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key=self._key, value=number)


def _fill(arrays: Mapping[int, np.ndarray], file: BinaryIO, size: int) -> None:
    """Read arrays of bytes from their offsets in a file of this size, in several threads if it is large."""
    by_piece = defaultdict[int, list[int]](list)
    for start in arrays:
        by_piece[start - start % PIECE].append(start)

    def read(piece: int) -> None:
        for start in by_piece.get(piece, ()):
            if host.read_into(file.fileno(), arrays[start].data, start) < len(arrays[start]):
                raise ValueError("the file is cut short")

    by_pieces(read, size)


def _merge_all_but(
    number: int, message: ModelProto | GraphProto | TensorProto, file: BinaryIO, end: int
) -> Iterator[int]:
    """Merge the fields from here to `end` into a message, except those of one number, which the caller reads.

    For each of those it yields the offset of its end, with the file at the start of its contents.
    """

    def merge_up_to(stop: int) -> None:
        if stop > unmerged:
            file.seek(unmerged)
            message.MergeFromString(file.read(stop - unmerged))

    unmerged = start = file.tell()
    while start < end:
        field, kind = divmod(_varint(file), 8)
        if kind == _VARINT:
            _varint(file)
        length = 0 if kind == _VARINT else _varint(file) if kind == _LENGTH_DELIMITED else _FIXED_BYTES[kind]
        if (stop := (contents := file.tell()) + length) > end or not field:
            raise ValueError("a field is malformed")
        if field == number and kind == _LENGTH_DELIMITED:
            merge_up_to(start)
            file.seek(contents)
            yield stop
            unmerged = stop
        start = file.seek(stop)
    merge_up_to(end)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")
