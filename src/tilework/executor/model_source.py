"""A model's file or bytes, with the digest that identifies it in the cache."""

import contextlib
import functools
import hashlib
import os
import stat
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tilework.core.errors import InputError, ModelError, require
from tilework.runtime import cache
from tilework.system import host
from tilework.system.background import PIECE, by_pieces
from tilework.system.shortage import raise_if_out_of_memory, require_memory

_ALWAYS_HASHED_UNDER = 4 << 20


class _OpenFile:
    """A file that is held open, so that it can still be read after its path is removed or given to another file."""

    def __init__(self, path: Path) -> None:
        self._descriptor = host.open_to_read(path)
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, start: int = 0, size: int | None = None) -> memoryview:
        data = np.empty(self.size if size is None else size, np.uint8).data
        return data[: host.read_into(self._descriptor, data, start)]


@dataclass(frozen=True)
class ModelSource:
    """A model's path or bytes, and a digest of its contents.

    Bytes are copied, so the caller cannot change them later. For a path, the digest shows when the file has changed.
    """

    content: Path | bytes
    digest: str
    _file: _OpenFile | None = field(default=None, compare=False)
    _data: dict[Path, str] = field(default_factory=dict, compare=False)  # the first digest of each external data file
    name: str = field(default="", compare=False)  # for a model that has no path of the user's

    @classmethod
    def of(cls, given: Any) -> Self:
        """Make a source from a path, bytes or an `onnx.ModelProto`."""
        if isinstance(given, cls):
            return given
        if isinstance(given, str | os.PathLike):
            path = Path(given).absolute()
            try:
                if not path.is_fifo():
                    return cls(path, file_digest(path), _OpenFile(path))
                given = path.read_bytes()  # a pipe gives its bytes only once
            except (OSError, ValueError) as error:
                raise_if_out_of_memory(error)
                raise ModelError(f"cannot read {given}: {getattr(error, 'strerror', None) or error}") from None
        if type(given).__name__ == "ModelProto":
            try:
                given = given.SerializeToString()
            except Exception as error:  # protobuf's own error type differs between its implementations
                raise_if_out_of_memory(error)
                require_memory(2 << 30, "copying the largest ModelProto")  # older versions do not give the cause
                message = "a model of over 2 GB must be saved with external data, and given by its path"
                raise InputError(message) from None
        if not isinstance(given, bytes | bytearray | memoryview):
            raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(given).__name__}")
        view = memoryview(content := bytes(given))
        return cls(content, _digest(lambda start, size: view[start : start + size], len(content)))

    def __reduce__(self) -> tuple[type[Self], tuple[Path | bytes, str]]:
        return type(self), (self.content, self.digest)

    def __str__(self) -> str:
        return str(self.content) if isinstance(self.content, Path) else "the model"

    @property
    def label(self) -> str:
        """What the log calls the model: its name, or else its path, or else the start of its digest."""
        return self.name or (str(self.content) if isinstance(self.content, Path) else f"model-{self.digest[:8]}")

    @property
    def folder(self) -> Path | None:
        """The folder that holds the model's external data, or None if the model was given as bytes."""
        return self.content.parent if isinstance(self.content, Path) else None

    def has_changed(self) -> bool:
        try:
            return isinstance(self.content, Path) and file_digest(self.content) != self.digest
        except OSError:
            return True

    def data_digest(self, path: Path) -> str:
        """The digest of one of the model's external data files, which `as_it_was` will expect from now on."""
        self._data.setdefault(path, digest := file_digest(path))
        return digest

    def knows_data(self, path: Path) -> bool:
        return path in self._data

    def as_it_was(self) -> "ModelSource":
        """Return a source with the original contents, even if the file has since been deleted or replaced.

        In that case it has no external data. Raises `ModelError` if the file was overwritten in place, or if its
        external data has changed, since other weights would then take the place of the model's own.
        """
        for path, digest in list(self._data.items()):
            with contextlib.suppress(OSError):  # reading it will say what is wrong
                require(file_digest(path) == digest, f"{path} has changed since the model was loaded")
        if not self.has_changed():
            return self
        with contextlib.suppress(OSError):
            if self._file and (held := ModelSource.of(self._file.read())).digest == self.digest:
                return replace(held, name=self.label)
        raise ModelError(f"that needs another plan, but {self} has changed in place since it was compiled")


def file_digest(path: Path) -> str:
    """The digest of a file.

    A small file is hashed every time, since it can be rewritten within one tick of the file system's clock. A large one
    takes too long, so its digest is cached under its `stat`. That includes the change time, which cannot be set back as
    the modification time can.
    """
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not a regular file")
    return _hash(path) if status.st_size < _ALWAYS_HASHED_UNDER else _remembered(path, _version(path))


def _version(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, host.change_time(path)


@functools.lru_cache(256)  # for where the cache is read-only
def _remembered(path: Path, version: tuple[int, ...]) -> str:
    key = cache.key("digest", str(path), version)
    if known := cache.load(key):
        return known.decode()
    digest = _hash(path)
    if _version(path) != version:
        raise OSError("it is still being written")
    cache.store(key, [digest.encode()])
    return digest


def _hash(path: Path) -> str:
    file = _OpenFile(path)
    return _digest(file.read, file.size)


def _digest(read: Callable[[int, int], memoryview], size: int) -> str:
    """The SHA-256 of each piece's SHA-256, which threads can share. `read` takes an offset and a size."""

    def of_piece(start: int) -> bytes:
        if len(piece := read(start, wanted := min(PIECE, size - start))) < wanted:
            raise OSError("it is still being written")
        return hashlib.sha256(piece).digest()

    return hashlib.sha256(b"".join(by_pieces(of_piece, size))).hexdigest()
