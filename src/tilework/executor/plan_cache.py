"""Stores blocks and plans in the disk cache, and loads them with neither `onnx` nor the compiler.

An entry holds no path, so it serves a model that has been moved, as into a container. For a model with external data
the entry only names the files, and their digests lead to a second entry that holds the content.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilework.executor.model_source import ModelSource
from tilework.runtime import cache
from tilework.runtime.backend import Backend
from tilework.runtime.block import Block, CompiledBlock, PlannedLaunch
from tilework.runtime.plan import Plan
from tilework.system.host import change_time


@dataclass(frozen=True)
class Provenance:
    """What a model was compiled from. Nothing is cached once any of it has changed."""

    source: ModelSource
    files: Sequence[Path]  # its external data
    read_at: int  # in nanoseconds; none of the files was read before then


class BlockWriter:
    """Stores a block in two steps, so that its weights can be written while its kernels are still being compiled.

    A failure is ignored. Closing the writer before `finish` stores nothing.
    """

    def __init__(self, key: str, provenance: Provenance) -> None:
        self._key, self._provenance = key, provenance
        self._draft: cache.Draft | None = None

    def begin(self, weights: np.ndarray) -> None:
        """Write the packed weights, in the place of any earlier ones."""
        self.close()
        try:
            self._draft = cache.Draft(_content_key(self._key, self._provenance))
            self._draft.write([json.dumps({"weights": weights.size}).encode(), weights.data])
        except OSError:
            self.close()

    def finish(self, compiled: CompiledBlock) -> None:
        """Write the rest of the block whose weights `begin` was last given."""
        with contextlib.suppress(OSError):
            if self._draft and _publish_index(self._key, self._provenance):
                header = {"block": vars(compiled.block), "binaries": len(compiled.binaries)}
                self._draft.write([json.dumps(header).encode(), *compiled.binaries])
                self._draft.publish()

    def close(self) -> None:
        if self._draft:
            self._draft.close()
        self._draft = None


def load_block(key: str, source: ModelSource, backend: Backend) -> CompiledBlock | None:
    """Load a block with its code and weights. Returns None if the entry is missing or damaged."""
    try:
        with _opened(key, source) as (header, entry):
            weights = backend.host_memory(header["weights"])
            entry.section(into=weights.data)
            header = json.loads(bytes(entry.section()))
            binaries = [bytes(entry.section()) for _ in range(header["binaries"])]
    except (OSError, ValueError):
        return None
    launches = list(map(PlannedLaunch._make, header["block"].pop("launches")))
    return CompiledBlock(Block(**header["block"], launches=launches), binaries, weights)


def store_plan(key: str, plan: Plan, provenance: Provenance) -> None:
    """Store a plan's instructions. Each of its blocks is an entry of its own."""
    with contextlib.suppress(OSError):
        content_key = _content_key(key, provenance)
        if _publish_index(key, provenance):
            cache.store(content_key, [json.dumps({"plan": vars(plan)}).encode()])


def load_plan(key: str, source: ModelSource) -> Plan | None:
    """Load a plan's instructions. Returns None if the entry is missing or damaged."""
    try:
        with _opened(key, source) as (header, _):
            return Plan.from_json(header["plan"])
    except (OSError, ValueError):
        return None


def _file_names(provenance: Provenance) -> list[str]:
    folder = provenance.source.folder
    return [str(path.relative_to(folder)) for path in provenance.files] if folder else []


def _content_key(key: str, provenance: Provenance) -> str:
    """The name of the entry that holds the content. It is `key` itself unless the model has external data."""
    source, names = provenance.source, _file_names(provenance)
    return _with_files(key, source, source.folder, names) if names and source.folder else key


def _publish_index(key: str, provenance: Provenance) -> bool:
    """Store the entry that names a model's external data, if any. Returns False if the model's files have changed."""
    if names := _file_names(provenance):
        if any(change_time(path) > provenance.read_at for path in provenance.files):
            return False
        cache.store(key, [json.dumps({"files": names}).encode()])
    return not provenance.source.has_changed()


@contextlib.contextmanager
def _opened(key: str, source: ModelSource) -> Iterator[tuple[dict[str, Any], cache.Entry]]:
    """Open an entry, or the one that it leads to, and read its header."""
    with contextlib.closing(cache.Entry(key)) as entry:
        header = json.loads(bytes(entry.section()))
        if "files" not in header:
            yield header, entry
            return
    if not source.folder:
        raise FileNotFoundError("the model's external data is out of reach")
    with _opened(_with_files(key, source, source.folder, header["files"]), source) as opened:
        yield opened


def _with_files(key: str, source: ModelSource, folder: Path, names: Sequence[str]) -> str:
    return cache.key("plan", key, [source.data_digest(folder / name) for name in names])
