"""The disk cache of kernels, plans and weights. A failure here costs a compile, never an error or a wrong result."""

import contextlib
import functools
import hashlib
import io
import os
import re
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import llvmlite

from tilework.system import host
from tilework.system.background import PIECE, by_pieces
from tilework.system.forks import lazy_imports

SIZE_LIMIT = 4 << 30  # but see `size_limit`
_HEADER = struct.Struct("<QI")  # a section's length and checksum
_OUR_FILES = re.compile(r"[0-9a-f]{40}\.\w+(\.\w+\.partial)?")
_ABANDONED_AFTER = 3600  # seconds without a write to an unfinished entry
Section = bytes | memoryview
Kind = Literal["plan", "kernel", "tuning", "tokenizer", "decoder", "declarations", "data_files", "digest"]


def folder() -> Path:
    """The cache's folder: TILEWORK_CACHE, or else the platform's usual place."""
    if chosen := os.environ.get("TILEWORK_CACHE"):
        return Path(chosen)
    try:
        with lazy_imports():
            import platformdirs
    except ImportError as error:  # a checkout that is not installed still runs
        raise FileNotFoundError(f"the cache's usual place is unknown ({error}); set TILEWORK_CACHE") from None
    # For a user with no home, as in some containers, platformdirs raises or else leaves the "~" in the path.
    with contextlib.suppress(RuntimeError):
        if (usual := platformdirs.user_cache_path("tilework")).is_absolute():
            return usual
    raise FileNotFoundError("there is no home folder to keep the cache in; set TILEWORK_CACHE")


@functools.cache
def _compiler_version() -> bytes:
    """A digest of the package's own source. It is in every key, so an edit or upgrade finds no stale entry."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for parent, folders, names in os.walk(Path(__file__).parents[1]):  # every start does this, and pathlib is slow
        folders[:] = sorted(set(folders) - {"__pycache__"})
        # A deployment may keep only the bytecode, in the place of the source.
        for name in sorted(each for each in names if each.endswith((".py", ".pyc", ".h"))):
            with open(f"{parent}/{name}", "rb", buffering=0) as file:
                digest.update(file.readall())
    return digest.digest()


def key(kind: Kind, *parts: object) -> str:
    """Make an entry's name by hashing `parts`, whose `repr` must hold everything that the entry depends on."""
    return f"{hashlib.sha256(_compiler_version() + repr(parts).encode()).hexdigest()[:40]}.{kind}"


def _checksum(name: str, data: Section) -> int:
    """A CRC of a section and its entry's name, so that another entry's bytes, or a crash's zeros, do not pass."""
    return _checksum_by_pieces(name, memoryview(data), lambda start, piece: None)


def _checksum_by_pieces(name: str, data: memoryview, fill: Callable[[int, memoryview], object]) -> int:
    """Compute `_checksum`, calling `fill` first on each piece, with its offset.

    Threads share the pieces of a large section, since reading a large model is most of its warm start.
    """

    def crc(start: int) -> int:
        fill(start, piece := data[start : start + PIECE])
        return zlib.crc32(piece)

    return zlib.crc32(repr([name, *by_pieces(crc, len(data))]).encode())


class Entry:
    """An open entry, whose sections are read in the order that they were stored. Damage raises `OSError`."""

    def __init__(self, name: str) -> None:
        path = folder() / name
        self._name, self._file = name, io.FileIO(path, opener=lambda *_: host.open_to_read(path))
        self._size = os.fstat(self._file.fileno()).st_size
        # An entry holds machine code, so one that another user could have written is not run.
        if not host.is_private(self._file.fileno()):
            self.close()
            raise PermissionError(f"{path} is not private")
        with contextlib.suppress(OSError):
            os.utime(path)

    def close(self) -> None:
        self._file.close()

    def section(self, into: memoryview | None = None) -> memoryview:
        header = self._file.read(_HEADER.size)
        length, checksum = _HEADER.unpack(header) if len(header) == _HEADER.size else (self._size + 1, 0)
        if (offset := self._file.tell()) + length > self._size:
            raise OSError("the entry is cut short")
        data = memoryview(bytearray(length)) if into is None else into

        def read(start: int, piece: memoryview) -> None:
            host.read_into(self._file.fileno(), piece, offset + start)

        if len(data) != length or _checksum_by_pieces(self._name, data, read) != checksum:
            raise OSError("the entry is damaged")
        self._file.seek(offset + length)
        return data


def load(name: str) -> bytes | None:
    """Read the first section of an entry. Returns None if the entry is missing or damaged."""
    try:
        with contextlib.closing(Entry(name)) as entry:
            return bytes(entry.section())
    except OSError:
        return None


def store(name: str, sections: Sequence[Section]) -> None:
    """Write an entry atomically. A failure is ignored."""
    with contextlib.suppress(OSError), contextlib.closing(Draft(name)) as draft:
        draft.write(sections)
        draft.publish()


class Draft:
    """An entry that is being written, which no reader sees until it is published. A failure raises `OSError`."""

    def __init__(self, name: str) -> None:
        folder().mkdir(0o700, parents=True, exist_ok=True)
        self._name, self._path = name, folder() / f"{name}.{os.urandom(8).hex()}.partial"
        self._file = io.BufferedWriter(io.FileIO(host.create_private(self._path), "wb"))

    def write(self, sections: Sequence[Section]) -> None:
        for section in sections:
            self._file.write(_HEADER.pack(len(section), _checksum(self._name, section)))
            self._file.write(section)
        self._file.flush()  # or a forked child would write the rest again

    def publish(self) -> None:
        size = self._file.tell()
        self._file.close()
        os.replace(self._path, self._path.with_name(self._name))
        # Listing the folder for every small entry would cost more than writing it, so about one in 64 does.
        if self._name[:2] < "04" or size > 1 << 20:
            trim()

    def close(self) -> None:
        """Discard the draft, unless it has been published."""
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            self._path.unlink()


def entries() -> dict[Path, os.stat_result]:
    """List the cache's entries, unfinished ones too. Other files in the folder are always left alone."""
    found = {}
    for path in folder().iterdir() if folder().exists() else ():
        if _OUR_FILES.fullmatch(path.name):
            with contextlib.suppress(OSError):
                found[path] = path.stat()
    return found


def size_limit(sizes: Iterable[int]) -> int:
    """The most bytes that the cache holds, given the sizes of its entries.

    A large model must not be evicted by the next few entries, so the limit is at least three times the largest.
    """
    return max(SIZE_LIMIT, 3 * max(sizes, default=0))


def trim() -> None:
    """Remove unfinished entries that were abandoned, and the least recently used entries until the rest fit."""
    total = largest = 0
    is_full = False
    for path, status in sorted(entries().items(), key=lambda item: item[1].st_mtime, reverse=True):
        is_abandoned = path.suffix == ".partial" and status.st_mtime < time.time() - _ABANDONED_AFTER
        if not is_abandoned:
            total, largest = total + status.st_size, max(largest, status.st_size)
            is_full |= total > size_limit([largest])
        if is_abandoned or is_full:
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
