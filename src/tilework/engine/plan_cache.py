"""Compiled models in the disk cache. Reading one needs neither `onnx` nor the compiler.

An entry holds no path, so it serves a model that has been moved, as into a container. For a model with external data
the entry only names the files, and their digests lead to another that holds the plan.
"""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from tilework.engine.identity import Source, file_digest
from tilework.engine.plan import Compiled, Plan
from tilework.runtime import cache
from tilework.runtime.backend import Backend


def store(key: str, compiled: Compiled, source: Source, files: Sequence[Path], read_at: int) -> None:
    """`files` are the external data, none of which was read before `read_at`, in nanoseconds."""
    with contextlib.suppress(OSError):
        if files and source.folder:
            names = [str(path.relative_to(source.folder)) for path in files]
            index, key = key, _with_files(key, source.folder, names)
            if any(path.stat().st_ctime_ns > read_at for path in files):
                return
            cache.store(index, [json.dumps({"files": names}).encode()])
        if not source.has_changed():
            header = {"plan": vars(compiled.plan), "binaries": len(compiled.binaries), "weights": compiled.weights.size}
            cache.store(key, [json.dumps(header).encode(), *compiled.binaries, compiled.weights.data])


def load(key: str, source: Source, backend: Backend) -> Compiled | None:
    try:
        with contextlib.closing(cache.Entry(key)) as entry:
            header = json.loads(bytes(entry.section()))
            if "files" in header:
                folder = source.folder
                return load(_with_files(key, folder, header["files"]), source, backend) if folder else None
            binaries = [bytes(entry.section()) for _ in range(header["binaries"])]
            weights = backend.host_memory(header["weights"])
            entry.section(into=weights.data)
    except (OSError, ValueError):
        return None
    return Compiled(Plan(**header["plan"]), binaries, weights)


def _with_files(key: str, folder: Path, names: Sequence[str]) -> str:
    return cache.key("plan", key, [file_digest(folder / name) for name in names])
