"""The disk cache. It is disposable: whatever goes wrong here costs a compile, never an error or a wrong result."""

import contextlib
import functools
import hashlib
import os
import re
import struct
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import llvmlite
import platformdirs

SIZE_LIMIT = 4 << 30
_HEADER = struct.Struct("<QI")  # a section's length and checksum
_OUR_FILES = re.compile(r"[0-9a-f]{40}\.\w+(\.\w+\.partial)?")
_ABANDONED_AFTER = 3600  # seconds without a write to an unfinished entry
Section = bytes | memoryview


def folder() -> Path:
    if chosen := os.environ.get("TILEWORK_CACHE"):
        return Path(chosen)
    # For a user with no home, as in some containers, platformdirs raises or else leaves the "~" in the path.
    with contextlib.suppress(RuntimeError):
        if (usual := platformdirs.user_cache_path("tilework")).is_absolute():
            return usual
    raise FileNotFoundError("there is no home folder to keep the cache in; set TILEWORK_CACHE")


@functools.cache
def _compiler_version() -> bytes:
    """A digest of the package's own source, so that no edit or upgrade finds another's entries."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*")):
        # A deployment may keep only the bytecode, in the place of the source.
        if path.suffix in (".py", ".pyc", ".ll", ".h") and path.parent.name != "__pycache__":
            digest.update(path.read_bytes())
    return digest.digest()


def key(kind: str, *parts: object) -> str:
    """The name of the entry for whatever `parts` decide, when their `repr` says all about them."""
    return f"{hashlib.sha256(_compiler_version() + repr(parts).encode()).hexdigest()[:40]}.{kind}"


def _checksum(name: str, data: Section) -> int:
    """The name goes in too, so that neither another entry's bytes nor the zeros that a crash leaves will pass."""
    return zlib.crc32(data, zlib.crc32(name.encode()))


class Entry:
    """An open entry, whose sections are read in the order that they were stored. Damage raises `OSError`."""

    def __init__(self, name: str) -> None:
        path = folder() / name
        self._name, self._file = name, path.open("rb")
        status = os.fstat(self._file.fileno())
        self._size = status.st_size
        # An entry holds machine code, so one that another user could have written is not run.
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
            self.close()
            raise PermissionError(f"{path} is not private")
        with contextlib.suppress(OSError):
            os.utime(path)

    def close(self) -> None:
        self._file.close()

    def section(self, into: memoryview | None = None) -> memoryview:
        header = self._file.read(_HEADER.size)
        length, checksum = _HEADER.unpack(header) if len(header) == _HEADER.size else (self._size + 1, 0)
        if length > self._size:
            raise OSError("the entry is cut short")
        data = memoryview(bytearray(length)) if into is None else into
        if self._file.readinto(data) != length or _checksum(self._name, data) != checksum:
            raise OSError("the entry is damaged")
        return data


def load(name: str) -> bytes | None:
    try:
        with contextlib.closing(Entry(name)) as entry:
            return bytes(entry.section())
    except OSError:
        return None


def store(name: str, sections: Sequence[Section]) -> None:
    """Write an entry, which appears whole or not at all."""
    if sum(map(len, sections)) > SIZE_LIMIT:
        return
    with contextlib.suppress(OSError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        handle, unfinished = tempfile.mkstemp(".partial", f"{name}.", folder())
        try:
            with open(handle, "wb") as file:
                for section in sections:
                    file.write(_HEADER.pack(len(section), _checksum(name, section)))
                    file.write(section)
            os.replace(unfinished, folder() / name)
        finally:
            Path(unfinished).unlink(missing_ok=True)
        # Listing the folder for every small entry would cost more than writing it, so about one in 64 does.
        if name[:2] < "04" or sum(map(len, sections)) > 1 << 20:
            trim()


def entries() -> dict[Path, os.stat_result]:
    """Unfinished ones too. Other files in the folder are not ours, and are always left alone."""
    found = {}
    for path in folder().iterdir() if folder().exists() else ():
        if _OUR_FILES.fullmatch(path.name):
            with contextlib.suppress(OSError):
                found[path] = path.stat()
    return found


def trim() -> None:
    """Remove what killed writers have left, and the least recently used entries until the rest fit."""
    found = entries()
    excess = sum(status.st_size for status in found.values()) - SIZE_LIMIT
    for path, status in sorted(found.items(), key=lambda item: item[1].st_mtime):
        if excess > 0 or (path.suffix == ".partial" and status.st_mtime < time.time() - _ABANDONED_AFTER):
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
                excess -= status.st_size
