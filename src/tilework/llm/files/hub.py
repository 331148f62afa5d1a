"""Downloads a model from the Hugging Face hub, into that library's own cache."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from tilework.core.errors import ModelError, TileworkError
from tilework.llm.files import safetensors_folder as names
from tilework.llm.files.gguf_file import part_names
from tilework.system.forks import lazy_imports

_TEXT_FILES = names.TOKENIZER, names.TOKENIZER_CONFIG
_OPTIONAL_FILES = names.GENERATION_CONFIG, names.TEMPLATE, names.PROCESSOR_TEMPLATE, names.SPECIAL_TOKENS


def download(name: str) -> Path:
    """The folder of "owner/model", or the file of "owner/model/file.gguf". Once it is here, no network is used."""
    owner, model, *rest = name.split("/")
    repository = f"{owner}/{model}"
    try:
        if rest:
            parts = [_cached(repository, each) or _fetch(repository, each) for each in part_names("/".join(rest))]
            return parts[0]
        config = _cached(repository, names.CONFIG)
        return config.parent if config and _is_complete(config.parent) else _fetch_folder(repository)
    except (TileworkError, MemoryError):
        raise
    except Exception as error:  # the library lets through those of its HTTP client, which differs among versions
        # For a file that it could not fetch, the library raises FileNotFoundError from what went wrong.
        reason = str((isinstance(error, FileNotFoundError) and error.__cause__) or error)
        failure = ModelError(f"{name} is not a file or folder, and cannot be downloaded: {reason.strip()}")
        if not rest and "gguf" in model.lower():
            failure.add_note(f"hint: name a GGUF file in the repository, as in {name}/FILE.gguf")
        raise failure from None


def _is_complete(folder: Path) -> bool:
    index = folder / names.INDEX
    weights = names.shard_names(index) if index.is_file() else [names.WEIGHTS]
    return all((folder / each).is_file() for each in (*weights, *_TEXT_FILES))


def _fetch_folder(repository: str) -> Path:
    """Download file by file, since a repository may also hold its weights in several other formats."""
    with lazy_imports():
        from huggingface_hub import errors

    folder = _fetch(repository, names.CONFIG).parent
    names.SafetensorsFolder(folder).describe()  # an unsupported model is refused before its weights are downloaded

    def fetch_if_present(file: str) -> bool:
        try:
            _fetch(repository, file, commit=folder.name)
        except errors.EntryNotFoundError as error:
            # Without the hub's own header, as from a mirror, a 404 is reported as a failure to connect.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if isinstance(error, errors.LocalEntryNotFoundError) and status != 404:
                raise
            return False
        return True

    # The files that `_is_complete` looks for come last, so an interrupted download is taken up again.
    for file in (*_OPTIONAL_FILES, *_TEXT_FILES):
        fetch_if_present(file)
    for file in names.shard_names(folder / names.INDEX) if fetch_if_present(names.INDEX) else [names.WEIGHTS]:
        _fetch(repository, file, commit=folder.name)
    return folder


def _cached(repository: str, file: str) -> Path | None:
    """Look in the library's cache by its documented layout, since its own function for that imports an HTTP client."""
    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    if not (branch := folder / "refs" / "main").is_file():
        return None
    path = folder / "snapshots" / branch.read_text().strip() / file
    return path if path.is_file() else None


def _fetch(repository: str, file: str, commit: str | None = None) -> Path:
    with lazy_imports():  # the library imports its parts at first use
        fetch = huggingface_hub.hf_hub_download
    return Path(fetch(repository, file, revision=commit))
