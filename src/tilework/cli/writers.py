"""Saving a model's outputs as .npz, .npy or .json."""

import json
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tilework.cli.json_tensors import to_json
from tilework.core.errors import InputError

Outputs: TypeAlias = Mapping[str, np.ndarray]


def check_destination(path: Path, protected: Iterable[Path]) -> None:
    """Refuse a destination before any time is spent on the model."""
    if path.exists() and any(source.exists() and path.samefile(source) for source in protected):
        raise InputError(f"saving to {path} would overwrite the model or an input; choose another name")
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"cannot save to {path}: the name must end in one of {', '.join(WRITERS)}")
    if not path.parent.is_dir():
        raise InputError(f"cannot save to {path}: there is no folder {path.parent}")


def check_capacity(path: Path, output_names: Sequence[str]) -> None:
    if path.suffix.lower() == ".npy" and len(output_names) != 1:
        raise InputError(f"a .npy file holds one array, but the model has {len(output_names)} outputs; use .npz")


def save_outputs(path: Path, outputs: Outputs) -> None:
    try:
        WRITERS[path.suffix.lower()](path, outputs)
    except OSError as error:
        raise InputError(f"cannot save to {path}: {error.strerror or error}") from None


def _write_npz(path: Path, outputs: Outputs) -> None:
    # numpy.savez takes names as keywords, so it would fail on an output called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write_npy(path: Path, outputs: Outputs) -> None:
    (array,) = outputs.values()
    with path.open("wb") as file:
        np.save(file, array, allow_pickle=False)


def _write_json(path: Path, outputs: Outputs) -> None:
    document = {name: to_json(array) for name, array in outputs.items()}
    path.write_text(json.dumps(document, allow_nan=False) + "\n", encoding="utf-8")


WRITERS: dict[str, Callable[[Path, Outputs], None]] = {".npz": _write_npz, ".npy": _write_npy, ".json": _write_json}
