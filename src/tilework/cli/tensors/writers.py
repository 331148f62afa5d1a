"""Saving a model's outputs as .npz, .npy or .json."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from tilework.cli.tensors.json_tensors import to_json
from tilework.core.errors import InputError
from tilework.system.array_files import write_npz
from tilework.system.files import replacing

Outputs: TypeAlias = Mapping[str, np.ndarray]


def check_format(path: Path) -> None:
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"cannot save to {path}: the name must end in one of {', '.join(WRITERS)}")


def check_capacity(path: Path, output_names: Sequence[str]) -> None:
    """Raise `InputError` if the file's format cannot hold this many outputs."""
    if path.suffix.lower() == ".npy" and len(output_names) != 1:
        raise InputError(f"a .npy file holds one array, but the model has {len(output_names)} outputs; use .npz")


def save_outputs(path: Path, outputs: Outputs) -> None:
    with replacing(path) as file:
        WRITERS[path.suffix.lower()](file, outputs)


def _write_npy(file: BinaryIO, outputs: Outputs) -> None:
    (array,) = outputs.values()
    np.save(file, array, allow_pickle=False)


def _write_json(file: BinaryIO, outputs: Outputs) -> None:
    document = {name: to_json(array) for name, array in outputs.items()}
    file.write(json.dumps(document, allow_nan=False).encode() + b"\n")


WRITERS: dict[str, Callable[[BinaryIO, Outputs], None]] = {".npz": write_npz, ".npy": _write_npy, ".json": _write_json}
