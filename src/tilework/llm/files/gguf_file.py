"""A model in a GGUF file, or in the several files of a split one."""

import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from tilework.core.errors import ModelError, require
from tilework.executor.model_source import file_digest
from tilework.llm.checkpoint import Config, Matrix, Weights
from tilework.llm.files import gguf_config
from tilework.llm.files.architectures import GGUF_ARCHITECTURES, Architecture, Expectations
from tilework.llm.files.description import Description, TextFormat
from tilework.llm.files.settings import Settings
from tilework.runtime import cache
from tilework.system.forks import lazy_imports


def part_names(name: str) -> list[str]:
    """The names of all the files of a model, given one such as x-00001-of-00003.gguf."""
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)) or not int(split[2]):
        return [name]
    return [f"{split[1]}-{part:05}-of-{split[2]}.gguf" for part in range(1, int(split[2]) + 1)]


class GgufFile:
    """The `ModelFiles` of a GGUF file.

    Its header takes seconds to parse, since the vocabulary is in it. So the description and the tokenizer are kept in
    the disk cache, and a warm start parses nothing.
    """

    def __init__(self, path: Path) -> None:
        self._paths = [path.with_name(name) for name in part_names(path.name)]
        self._parsed: tuple[Settings, dict[str, Matrix]] | None = None
        self.identity = self._digests()

    def describe(self) -> Description:
        key = cache.key("decoder", self.identity)
        if known := cache.load(key):
            return Description.from_bytes(known)
        (metadata, tensors), architecture = self._parse(), self._architecture()
        description = gguf_config.describe(architecture, metadata.under(f"{architecture.gguf_name}."), tensors)
        cache.store(key, [description.to_bytes()])
        # While the header is at hand. A tokenizer that cannot be built is an error only once text is needed.
        with suppress(ModelError):
            self.read_text_format()
        return description

    def read_weights(self, config: Config) -> Weights:
        with lazy_imports():
            from tilework.llm.files.tensors import assemble

        tensors = {name: each for name, each in self._parse()[1].items() if name not in gguf_config.ROPE_TENSORS}
        architecture = self._architecture()
        biased = frozenset(("query", "key", "value") if architecture.has_qkv_bias else ())
        return assemble(tensors, config, Expectations(architecture, "gguf", biased=biased), self._paths[0])

    def read_text_format(self) -> TextFormat:
        key = cache.key("tokenizer", self.identity)
        if known := cache.load(key):
            return TextFormat(**json.loads(known))
        with lazy_imports():
            from tilework.llm.files.gguf_tokenizer import text_format

        found = text_format(self._parse()[0], self._architecture())
        cache.store(key, [json.dumps(asdict(found), ensure_ascii=False).encode()])
        return found

    def release(self) -> None:
        self._parsed = None

    def _digests(self) -> str:
        return " ".join(map(file_digest, self._paths))

    def _architecture(self) -> Architecture:
        metadata = self._parse()[0]
        metadata.expect("general.type", "model")
        return GGUF_ARCHITECTURES[metadata.choice("general.architecture", GGUF_ARCHITECTURES)]

    def _parse(self) -> tuple[Settings, dict[str, Matrix]]:
        if self._parsed is not None:
            return self._parsed
        with lazy_imports():
            from tilework.llm.files.gguf_reader import read_gguf

        first = self._paths[0]
        require(self._digests() == self.identity, f"{first} has changed since it was loaded")
        values, tensors = read_gguf(first)
        metadata = Settings(values, first)
        if (parts := metadata.size("split.count", 1, least=0) or 1) != len(self._paths):
            raise ModelError(f"{first} is one of {parts} parts, so its name must end in -00001-of-{parts:05}.gguf")
        for path in self._paths[1:]:
            more = read_gguf(path)[1]
            require(tensors.keys().isdisjoint(more), f"{path} repeats a tensor of an earlier part")
            tensors |= more
        self._parsed = metadata, tensors
        return metadata, tensors
