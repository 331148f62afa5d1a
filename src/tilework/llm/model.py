"""A loaded language model, as its user sees it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tilework.core.errors import InputError, ModelError
from tilework.llm.engine import Engine, Sequence, checked_tokens
from tilework.llm.files.description import ModelFiles
from tilework.llm.generation import Generation, PrefixCache, Request, stop_strings
from tilework.llm.sampling import Sampling
from tilework.system.forks import cached_property, lazy_imports

if TYPE_CHECKING:
    from tilework.llm.text import TextCodec

Message = Mapping[str, Any]


class Model:
    """A language model that `load` has compiled. Threads may share it."""

    def __init__(self, engine: Engine, files: ModelFiles) -> None:
        self._engine, self._files, self._prefixes = engine, files, PrefixCache(engine)

    def __repr__(self) -> str:
        return f"<tilework.llm.Model of {len(self._engine.config.layers)} layers, with a context of {self.context}>"

    @property
    def context(self) -> int:
        """The most tokens that one sequence holds."""
        return self._engine.context

    @property
    def vocabulary_size(self) -> int:
        return self._engine.config.vocabulary_size

    @property
    def has_chat_template(self) -> bool:
        """Whether `chat` works. A model that was not trained to chat often has none."""
        return self._codec.has_chat_template

    def encode(self, text: str) -> list[int]:
        """The tokens of a text, after the one that begins every text if the model has one."""
        return self._codec.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some tokens. Special ones, such as the end of a turn, are left out."""
        return self._codec.decode(checked_tokens(ids, self.vocabulary_size))

    def generate(
        self,
        prompt: str | Iterable[int],
        max_tokens: int | None = 64,
        temperature: float = 0,
        *,
        top_k: int | None = None,
        top_p: float = 1,
        min_p: float = 0,
        repetition_penalty: float = 1,
        stop: str | Iterable[str] | None = None,
        seed: int | None = None,
    ) -> Generation:
        """Continue a prompt, given as text or as tokens. Returns an iterator of pieces of text.

        It ends where the model does, before a `stop` string, or after `max_tokens`. A `temperature` of 0 always takes
        the likeliest token. Above 0, tokens are drawn from the `top_k` likeliest, then from the fewest of those that
        make up `top_p`, and never with under `min_p` of the highest probability. A `repetition_penalty` above 1
        weighs against tokens that have occurred.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
        tokens = self.encode(prompt) if isinstance(prompt, str) else prompt
        return self._start(Request(self._checked_prompt(tokens), True, max_tokens, stop_strings(stop), sampling))

    def chat(
        self,
        messages: str | Iterable[Message],
        max_tokens: int | None = None,
        temperature: float = 0,
        *,
        top_k: int | None = None,
        top_p: float = 1,
        min_p: float = 0,
        repetition_penalty: float = 1,
        stop: str | Iterable[str] | None = None,
        seed: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Generation:
        """Write the assistant's reply, as `generate` writes text. Only what differs from the last text is computed.

        Each message is a dict with a "role" and a "content", and a string is one message from the user. `variables`
        go to the model's chat template, such as Qwen3's `enable_thinking`.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
        if not isinstance(variables, Mapping | None):
            raise InputError(f"variables must be a dict, not {type(variables).__name__}")
        tokens = self._codec.encode_chat(_checked_messages(messages), variables or {})
        return self._start(Request(self._checked_prompt(tokens), False, max_tokens, stop_strings(stop), sampling))

    def sequence(self) -> Sequence:
        """Start an empty sequence of tokens, with a key-value cache of its own."""
        return self._engine.sequence()

    def feed(self, sequences: Iterable[Sequence], ids: Iterable[int]) -> NDArray[np.float32]:
        """Append one token to each of several sequences, as one batch. Returns the logits, with a row for each."""
        return self._engine.feed(sequences, ids)

    @cached_property
    def _codec(self) -> TextCodec:
        """Built at first use, since a large vocabulary takes longer than the rest of a warm start."""
        with lazy_imports():
            from tilework.llm.text import TextCodec

        try:
            return TextCodec(self._files.read_text_format())
        except OSError as error:
            raise ModelError(f"cannot read the model's tokenizer: {error}") from None
        finally:
            self._files.release()

    def _checked_prompt(self, ids: Iterable[int]) -> list[int]:
        tokens = checked_tokens(ids, self.vocabulary_size)
        if not tokens:
            raise InputError("the prompt is empty, and the model needs a token to go on from")
        if len(tokens) > self.context:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, but the context holds {self.context}\n"
                "hint: shorten it, or load the model with a larger context"
            )
        return tokens

    def _start(self, request: Request) -> Generation:
        return Generation(request, self._prefixes, self._codec)


def _checked_messages(messages: str | Iterable[Message]) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    found = list(messages) if isinstance(messages, Iterable) else []
    if not found or not all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in found):
        raise InputError('messages must be a string, or a list of dicts such as {"role": "user", "content": "Hello"}')
    for each in found:
        if "content" not in each and "tool_calls" not in each:
            raise InputError(f'a message from the role {each["role"]!r} has no "content"')
    return found
