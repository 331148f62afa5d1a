"""TILEWORK_DUMP: a folder that receives the text of every stage."""

import os
from collections.abc import Callable
from pathlib import Path

from tilework.core.errors import InputError


def enabled() -> bool:
    return bool(os.environ.get("TILEWORK_DUMP"))


def write(name: str, text: Callable[[], str]) -> None:
    if enabled():
        folder = Path(os.environ["TILEWORK_DUMP"])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text(), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write to TILEWORK_DUMP ({folder}): {error.strerror}") from None
