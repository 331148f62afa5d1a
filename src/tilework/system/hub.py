"""Gets files from the Hugging Face hub, through that library's own cache. It needs the `hub` or `llm` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from tilework.core.errors import ModelError, TileworkError
from tilework.system.forks import lazy_imports


def cached(repository: str, file: str, revision: str | None = None) -> Path | None:
    """Look in the library's cache by its documented layout, since its own function for that imports an HTTP client.

    `revision` is a branch, a tag or a commit, and by default the main branch.
    """
    folder, commit = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}"), revision or "main"
    if (branch := folder / "refs" / commit).is_file():
        commit = branch.read_text().strip()
    path = folder / "snapshots" / commit / file
    return path if path.is_file() else None


def fetch(repository: str, file: str, revision: str | None = None) -> Path:
    """Download a file, and return its path in the folder of its commit."""
    with lazy_imports():  # the library imports its parts at first use
        download = huggingface_hub.hf_hub_download
    return Path(download(repository, file, revision=revision))


@contextmanager
def download_errors(message: str, hint: str = "") -> Iterator[None]:
    """Turn a failed download into a `ModelError` that gives the reason after `message`."""
    try:
        yield
    except (TileworkError, MemoryError):
        raise
    except Exception as error:  # the library lets through those of its HTTP client, which differs among versions
        # For a file that it could not fetch, the library raises FileNotFoundError from what went wrong.
        reason = str((isinstance(error, FileNotFoundError) and error.__cause__) or error)
        failure = ModelError(f"{message}: {reason.strip()}")
        if hint:
            failure.add_note(hint)
        raise failure from None
