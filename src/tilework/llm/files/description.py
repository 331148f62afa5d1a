"""What a model's files say besides its weights and vocabulary. It is small, so a warm start reads it from the cache."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from typing import Protocol

from tilework.core.errors import require
from tilework.llm.checkpoint import Config, Weights

DEFAULT_CONTEXT = 4096
# Sizes are checked against tensors only later, and until then a damaged one must not use up the memory.
MAX_LAYERS = MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Description:
    """A decoder's settings, before the size of its context is chosen."""

    config: Config
    trained_context: int  # with LongRoPE, the original one
    # LongRoPE has other frequencies for a longer context. Keys are cached already rotated, so one table must serve all
    # positions, and the size of the context chooses it.
    long_config: Config | None = None

    def __post_init__(self) -> None:
        heads, kv_heads, head_size = self.config.heads, self.config.kv_heads, self.config.head_size
        require(heads % kv_heads == 0, f"{heads} query heads cannot share {kv_heads} key heads equally")
        for rotary in self.config.rotaries:
            require(rotary.dimensions <= head_size, f"cannot rotate {rotary.dimensions} of {head_size} in a head")

    @property
    def default_context(self) -> int:
        return min(self.trained_context, DEFAULT_CONTEXT)

    def config_for(self, context: int) -> Config:
        return self.long_config if self.long_config and context > self.trained_context else self.config

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Description:
        fields = json.loads(data)
        found = cls(Config.from_json(fields["config"]), fields["trained_context"])
        return replace(found, long_config=fields["long_config"] and Config.from_json(fields["long_config"]))


def check_sizes(layers: int, head_size: int) -> None:
    require(layers <= MAX_LAYERS, f"the model has {layers} layers, and the limit is {MAX_LAYERS}")
    require(0 < head_size <= MAX_HEAD_SIZE, f"a head has {head_size} elements, and may have 1 to {MAX_HEAD_SIZE}")


@dataclass(frozen=True)
class TextFormat:
    """How a model reads and writes text."""

    tokenizer: str  # as in a tokenizer.json
    chat_template: str | None
    special_tokens: dict[str, str]  # such as `bos_token`, by the names that a template uses
    stop_ids: list[int]


class ModelFiles(Protocol):
    """A model in one of the file formats. Nothing is parsed until a method needs it."""

    @property
    def identity(self) -> str:
        """A digest of the settings and the weights."""

    def describe(self) -> Description: ...

    def read_weights(self, config: Config) -> Weights: ...

    def read_text_format(self) -> TextFormat: ...

    def release(self) -> None:
        """Drop what was parsed or mapped."""
