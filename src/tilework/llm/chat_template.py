"""Renders a model's chat template. It comes with the model, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tilework.core.errors import InputError, ModelError


class ChatTemplate:
    """A Jinja template that turns messages into a prompt, with the helpers that transformers gives it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _now, "tools": None, "documents": None}
        try:
            self._template = environment.from_string(source, {**helpers, **special_tokens})
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"the model's chat template is invalid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The prompt after which the model writes the assistant's next message."""
        try:
            return self._template.render({"add_generation_prompt": True, **variables, "messages": messages})
        except SecurityError as error:
            raise ModelError(f"the model's chat template tried to leave its sandbox: {error}") from None
        except InputError:  # from `raise_exception`, and also a ValueError
            raise
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise InputError(f"the model's chat template fails on these messages: {error}") from None


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's words for training and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """JSON as models were trained on it. Jinja's own filter escapes it for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
