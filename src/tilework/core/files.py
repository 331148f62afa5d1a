"""Writing the files that a user asks for: checked before the work, and then whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tilework.core.errors import InputError


def check_destination(path: Path, sources: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of `sources` under any name."""
    target = Path(os.path.realpath(path))
    if target.exists() and any(each.exists() and target.samefile(each) for each in sources):
        raise InputError(f"saving to {path} would overwrite the model or an input; choose another name")
    if not path.parent.is_dir():
        raise InputError(f"cannot save to {path}: there is no folder {path.parent}")
    if target.exists() and not target.is_file():
        raise InputError(f"cannot save to {path}: it is not a file")
    if not os.access(target.parent, os.W_OK | os.X_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise InputError(f"cannot save to {path}: it or its folder is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete. A link to it, and its permissions, stay."""
    target = Path(os.path.realpath(path))
    unfinished = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with unfinished.open("xb") as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            yield file
        unfinished.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        unfinished.unlink(missing_ok=True)


def save_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
