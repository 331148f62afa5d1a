"""Compiled models in the disk cache. Reading one needs neither `onnx` nor the compiler."""

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from tilework.engine.plan import Compiled, Plan
from tilework.runtime import cache
from tilework.runtime.backend import Backend

_HASHED_UNDER = 4 << 20


def file_identity(path: Path) -> list[int | str]:
    """Stands for a file's contents.

    A small file is hashed, since it can be rewritten within one tick of the file system's clock. A large one takes too
    long, so it is known by its status, whose change time cannot be set back as the modification time can.
    """
    status = os.stat(path)
    if status.st_size < _HASHED_UNDER and stat.S_ISREG(status.st_mode):
        return [hashlib.sha256(path.read_bytes()).hexdigest()]
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def store(key: str, compiled: Compiled, files: Sequence[Path]) -> None:
    """`files` are what the model was read from beside its own file."""
    with contextlib.suppress(OSError):
        header = {
            "plan": vars(compiled.plan),
            "files": {str(path): file_identity(path) for path in files},
            "binaries": len(compiled.binaries),
            "weights": compiled.weights.size,
        }
        cache.store(key, [json.dumps(header).encode(), *compiled.binaries, compiled.weights.data])


def load(key: str, backend: Backend) -> Compiled | None:
    try:
        with contextlib.closing(cache.Entry(key)) as entry:
            header = json.loads(bytes(entry.section()))
            if any(file_identity(Path(path)) != identity for path, identity in header["files"].items()):
                return None
            binaries = [bytes(entry.section()) for _ in range(header["binaries"])]
            weights = backend.host_memory(header["weights"])
            entry.section(into=weights.data)
    except (OSError, ValueError):
        return None
    return Compiled(Plan(**header["plan"]), binaries, weights)
