"""A model as transformers saves it: a folder with config.json, safetensors files and a tokenizer."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from tilework.core.errors import ModelError, require
from tilework.executor.model_source import file_digest
from tilework.llm.checkpoint import Config, Matrix, Weights
from tilework.llm.files import transformers_config
from tilework.llm.files.description import Description, TextFormat
from tilework.llm.files.settings import Settings
from tilework.system.forks import cached_property, lazy_imports
from tilework.system.stored_types import dtype_named

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
GENERATION_CONFIG, TEMPLATE, PROCESSOR_TEMPLATE = "generation_config.json", "chat_template.jinja", "chat_template.json"
SPECIAL_TOKENS = "special_tokens_map.json"

_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The text model's result depends on none of these. Old files keep the rotary frequencies, which the settings give too.
_IGNORED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")


def shard_names(index: Path) -> list[str]:
    """The files that a model.safetensors.index.json names."""
    files = Settings.of_json(index).section("weight_map")
    names = sorted({files.text(tensor) for tensor in files.values})
    for name in names:
        require(Path(name).name == name and "\0" not in name, f"{index} names {name!r}, which is not in its folder")
    return names


class SafetensorsFolder:
    """The `ModelFiles` of a folder."""

    def __init__(self, folder: Path) -> None:
        require((folder / CONFIG).is_file(), f"{folder} has no {CONFIG}; to load a GGUF file, name the file itself")
        self._folder, self._settings = folder, Settings.of_json(folder / CONFIG)
        self._first_tokenizer = self._tokenizer_digest()  # it is read later, when the folder may hold another model

    @cached_property
    def identity(self) -> str:
        return " ".join(map(file_digest, [self._folder / CONFIG, *self._shards()]))

    def describe(self) -> Description:
        return transformers_config.describe(*transformers_config.text_model(self._settings))

    def read_weights(self, config: Config) -> Weights:
        with lazy_imports():
            from tilework.llm.files.tensors import assemble

        tensors: dict[str, Matrix] = {}
        for path in self._shards():
            for name, tensor in _mapped(path).items():
                # A model that also sees pictures nests its text model, in one of two ways.
                plain = re.sub(r"^model\.language_model\.", "model.", name).removeprefix("language_model.")
                require(plain not in tensors, f"{self._folder}: the tensor {name} is stored twice")
                tensors[plain] = tensor
        expected = transformers_config.expectations(*transformers_config.text_model(self._settings))
        return assemble(tensors, config, expected, self._folder)

    def read_text_format(self) -> TextFormat:
        require((self._folder / TOKENIZER).is_file(), f"{self._folder} has no {TOKENIZER}, so it takes only token ids")
        is_same = self._tokenizer_digest() == self._first_tokenizer
        require(is_same, f"{self._folder / TOKENIZER} has changed since the model was loaded")
        settings = self._optional(TOKENIZER_CONFIG)
        # As in transformers, a tokenizer that was saved before `added_tokens_decoder` has these in a file of their own.
        older = {} if "added_tokens_decoder" in settings else self._optional(SPECIAL_TOKENS).values
        values = {**settings.values, **older}
        special = {name: _content(value) for name, value in values.items() if name.endswith("_token")}
        stop_ids = [*_stop_ids(self._optional(GENERATION_CONFIG)), *_stop_ids(self._settings)]
        named = {name: text for name, text in special.items() if isinstance(text, str)}
        return TextFormat(_text_of(self._folder / TOKENIZER), self._template(settings), named, stop_ids)

    def release(self) -> None:
        pass  # only the arrays that `read_weights` gave keep a file mapped

    def _shards(self) -> list[Path]:
        is_one_file = (self._folder / WEIGHTS).is_file()
        self._settings.expect("transformers_weights", WEIGHTS if is_one_file else INDEX)  # it may name other weights
        if is_one_file:
            return [self._folder / WEIGHTS]
        require((self._folder / INDEX).is_file(), f"{self._folder} has neither {WEIGHTS} nor {INDEX}")
        return [self._folder / name for name in shard_names(self._folder / INDEX)]

    def _tokenizer_digest(self) -> str | None:
        path = self._folder / TOKENIZER
        return file_digest(path) if path.is_file() else None

    def _optional(self, name: str) -> Settings:
        path = self._folder / name
        return Settings.of_json(path) if path.is_file() else Settings({}, path)

    def _template(self, settings: Settings) -> str | None:
        if (self._folder / TEMPLATE).is_file():
            return _text_of(self._folder / TEMPLATE)
        if "chat_template" not in settings:
            settings = self._optional(PROCESSOR_TEMPLATE)
        if isinstance(settings.values.get("chat_template"), list):
            named = [each for each in settings.list_of(dict, "chat_template") if each.get("name") == "default"]
            return str(named[0].get("template")) if named else None
        return settings.text("chat_template", "") or None


def _mapped(path: Path) -> dict[str, Matrix]:
    """A safetensors file's tensors, as views of it. The library checks the file, but would copy each tensor."""
    with lazy_imports():
        import ml_dtypes  # noqa: F401  (it gives NumPy bfloat16)
        import safetensors

        try:
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ModelError(f"{path} is cut short, or has a tensor outside it, or is damaged: {error}") from None
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int(data[:8].view("<u8")[0])
    tensors: dict[str, Matrix] = {}
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__" and not _IGNORED.fullmatch(name):
            kind, (first, end) = entry["dtype"], entry["data_offsets"]
            require(kind in _TYPES, f"{path}: the tensor {name} is of type {kind}; supported are {', '.join(_TYPES)}")
            tensors[name] = data[start + first : start + end].view(dtype_named(_TYPES[kind])).reshape(entry["shape"])
    return tensors


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not text in UTF-8") from None


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _stop_ids(settings: Settings) -> list[int]:
    if isinstance(settings.values.get("eos_token_id"), list):
        return settings.list_of(int, "eos_token_id")
    return [settings.size("eos_token_id", least=-1)] if "eos_token_id" in settings else []
