"""Downloads a model from the Hugging Face hub, into that library's own cache."""

from pathlib import Path

from tilework.llm.files import safetensors_folder as names
from tilework.llm.files.gguf_file import part_names
from tilework.system.forks import lazy_imports
from tilework.system.hub import cached, download_errors, fetch

_TEXT_FILES = names.TOKENIZER, names.TOKENIZER_CONFIG
_OPTIONAL_FILES = names.GENERATION_CONFIG, names.TEMPLATE, names.PROCESSOR_TEMPLATE, names.SPECIAL_TOKENS


def download(name: str) -> Path:
    """The folder of "owner/model", or the file of "owner/model/file.gguf". Once it is here, no network is used."""
    owner, model, *rest = name.split("/")
    repository = f"{owner}/{model}"
    is_gguf_repository = not rest and "gguf" in model.lower()
    hint = f"hint: name a GGUF file in the repository, as in {name}/FILE.gguf" if is_gguf_repository else ""
    with download_errors(f"{name} is not a file or folder, and cannot be downloaded", hint):
        if rest:
            parts = [cached(repository, each) or fetch(repository, each) for each in part_names("/".join(rest))]
            return parts[0]
        config = cached(repository, names.CONFIG)
        return config.parent if config and _is_complete(config.parent) else _fetch_folder(repository)


def _is_complete(folder: Path) -> bool:
    index = folder / names.INDEX
    weights = names.shard_names(index) if index.is_file() else [names.WEIGHTS]
    return all((folder / each).is_file() for each in (*weights, *_TEXT_FILES))


def _fetch_folder(repository: str) -> Path:
    """Download file by file, since a repository may also hold its weights in several other formats."""
    with lazy_imports():
        from huggingface_hub import errors

    folder = fetch(repository, names.CONFIG).parent
    names.SafetensorsFolder(folder).describe()  # an unsupported model is refused before its weights are downloaded

    def fetch_if_present(file: str) -> bool:
        try:
            fetch(repository, file, folder.name)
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
        fetch(repository, file, folder.name)
    return folder
