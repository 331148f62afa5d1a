"""Finds the files of the model that a user names."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from tilework.api.hub_paths import is_hub_path, without_prefix
from tilework.core.errors import InputError, ModelError, TileworkError
from tilework.llm.files.description import ModelFiles
from tilework.llm.files.gguf_file import GgufFile
from tilework.llm.files.safetensors_folder import SafetensorsFolder
from tilework.system.forks import lazy_imports

Source = str | os.PathLike[str]

_PACKAGES = ("gguf", "huggingface_hub", "jinja2", "safetensors", "tokenizers")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?P<file>(/\w[\w.+-]*)+\.gguf)?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".onnx", ".safetensors", ".json", ".py")


def is_language_model(source: Source) -> bool:
    """Whether a source is a GGUF file, a folder with a config.json or a name on the hub."""
    if is_hub_path(source):
        return bool(_hub_name(source))
    path = Path(source)
    if path.is_file() and path.suffix not in _FILE_SUFFIXES:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return path.suffix == ".gguf" or (path / "config.json").is_file() or bool(_hub_name(os.fspath(source)))


def locate(source: Source) -> Path:
    """The GGUF file or the folder that a source names. A model on the hub is downloaded first."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a language model is a path or a name on the Hugging Face hub, not {type(source).__name__}")
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise TileworkError(f"language models need {', '.join(missing)}\nhint: pip install 'tilework[llm]'")
    if name := _hub_name(source):
        with lazy_imports():
            from tilework.llm.files.hub import download

        return download(name)
    if not os.path.exists(source):
        raise ModelError(f"there is no file or folder {os.fspath(source)!r}")
    return Path(source).absolute()


def open_files(path: Path) -> ModelFiles:
    return SafetensorsFolder(path) if path.is_dir() else GgufFile(path)


def _hub_name(source: Source) -> str | None:
    """The owner/model or owner/model/file.gguf that a source names, with or without hf:// before it.

    Without it, a name that begins with a folder here is a mistyped path instead.
    """
    name = without_prefix(source)
    is_path = not is_hub_path(source) and (not isinstance(source, str) or os.path.exists(name.partition("/")[0]))
    found = None if is_path else _HUB_NAME.fullmatch(name)
    return name if found and (found["file"] or not name.endswith(_FILE_SUFFIXES)) else None
