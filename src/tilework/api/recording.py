"""TILEWORK_RECORD: saves a model and its first requests, as files that the command line takes.

A failure to record is only a warning in the log, since the program that is being watched must go on.
"""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tilework.api.declarations import data_files_of
from tilework.core.errors import InputError, TileworkError
from tilework.executor.feeds import ordered_arrays
from tilework.executor.model_source import ModelSource, file_digest
from tilework.executor.signature import TensorInfo
from tilework.system.array_files import flattened, portable, write_npz
from tilework.system.files import replacing
from tilework.system.forks import Lock
from tilework.system.logs import logger

REQUESTS = 8  # for each model, over all the processes that record into one folder


class Recorder:
    """Writes `NAME-DIGEST/model.onnx` under a folder, and then `NAME-DIGEST/requests/0.npz` and so on."""

    def __init__(self, root: Path, source: ModelSource) -> None:
        stem = source.content.stem if isinstance(source.content, Path) else "model"
        self.is_recording, self._lock, self._subject = True, Lock(), source.label
        with self._warning_of_failure():
            data = {name: source.folder / name for name in data_files_of(source)} if source.folder else {}
            digest = source.digest
            if data:  # two models may differ in nothing else
                digest = hashlib.sha256(" ".join([digest, *map(file_digest, data.values())]).encode()).hexdigest()
            self._folder = root.absolute() / f"{stem[:64]}-{digest[:8]}"
            self._save_model({**data, "model.onnx": source.content})
            self.is_recording = bool(self._free_files())
            logger.info("recording %s in %s", self._subject, self._folder)

    def _save_model(self, files: Mapping[str, Path | bytes]) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # requests may be private
        (self._folder / "requests").mkdir(exist_ok=True)
        for name, content in files.items():
            if not (path := self._folder / name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as file:
                    if isinstance(content, bytes):
                        file.write(content)
                    else:
                        with content.open("rb") as original:
                            shutil.copyfileobj(original, file)

    def copy_of(self, inputs: Sequence[TensorInfo], feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """A request's feeds as arrays for `save`. It is empty if no more are wanted, or if no file can hold these."""
        if not self.is_recording:
            return {}
        try:
            values = dict(zip([x.name for x in inputs], ordered_arrays(inputs, feeds, lambda _: None), strict=True))
            values = {name: np.empty(0) if isinstance(x, list | dict) and not x else x for name, x in values.items()}
            return {name: portable(x).copy() for name, x in flattened(values).items()}
        except (InputError, MemoryError) as error:  # such as an overridden initializer, or an array on a GPU
            logger.info("a request to %s is not recorded: %s", self._subject, error)
            return {}

    def save(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Save a request in the first file that is free."""
        if arrays:
            with self._lock, self._warning_of_failure():
                self._save_request(arrays)
                self.is_recording = bool(self._free_files())

    def _save_request(self, arrays: Mapping[str, np.ndarray]) -> None:
        unfinished = self._folder / "requests" / f".{uuid.uuid4().hex}.partial"
        try:
            with unfinished.open("xb") as file:
                write_npz(file, arrays)
            for path in self._free_files():
                try:
                    path.touch(exist_ok=False)  # claims the name, against other processes
                except FileExistsError:
                    continue
                unfinished.replace(path)
                return
        finally:
            unfinished.unlink(missing_ok=True)

    def _free_files(self) -> list[Path]:
        paths = (self._folder / "requests" / f"{number}.npz" for number in range(REQUESTS))
        return [path for path in paths if not path.exists()]

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError, TileworkError) as error:
            self.is_recording = False
            logger.warning("TILEWORK_RECORD is set, but %s cannot be recorded: %s", self._subject, error)


def recorder_from_environment(source: ModelSource) -> Recorder | None:
    """Start to record a model, if TILEWORK_RECORD names a folder."""
    folder = os.environ.get("TILEWORK_RECORD")
    return Recorder(Path(os.path.expanduser(folder)), source) if folder else None
