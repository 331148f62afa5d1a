"""Between text and tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from tilework.core.errors import InputError, ModelError
from tilework.llm.chat_template import ChatTemplate
from tilework.llm.files.description import TextFormat
from tilework.system.forks import cached_property


class TextCodec:
    """A model's tokenizer, chat template and stop tokens."""

    def __init__(self, text_format: TextFormat) -> None:
        try:
            self._tokenizer = Tokenizer.from_str(text_format.tokenizer)
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"the model's tokenizer is damaged, or is of an unknown kind: {error}") from None
        # A file may keep these from training.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._template_source, self._special_tokens = text_format.chat_template, text_format.special_tokens
        end = self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        self.stop_ids = frozenset([*text_format.stop_ids, *([] if end is None else [end])])

    def encode(self, text: str, *, framed: bool = True) -> list[int]:
        """A text's tokens. If `framed`, with any that the model expects around a text."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: it has a lone surrogate at {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=framed).ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens, without the special ones."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        """The tokens after which the model writes its reply. The template adds any token that begins a text."""
        return self.encode(self._template.render(messages, variables), framed=False)

    @property
    def has_chat_template(self) -> bool:
        return self._template_source is not None

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise ModelError("the model has no chat template; give `generate` a prompt for it to continue")
        return ChatTemplate(self._template_source, self._special_tokens)
