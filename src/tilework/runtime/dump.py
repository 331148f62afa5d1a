"""Writes the text of each stage of a compile into the folder that TILEWORK_DUMP names."""

import os
from collections.abc import Callable
from pathlib import Path

from tilework.core.errors import InputError


def folder_from_environment() -> Path | None:
    """The folder that TILEWORK_DUMP names, or None. Entry points read it, and pass it down."""
    return Path(name).absolute() if (name := os.environ.get("TILEWORK_DUMP")) else None


def write(folder: Path | None, name: str, text: Callable[[], str]) -> None:
    """Write one file. Without a folder, its text is not even made."""
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text(), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise InputError(f"cannot write to TILEWORK_DUMP ({folder}): {error.strerror}") from None
