"""The loop that writes text: feed, choose a token, decode it, and see whether to stop."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Literal, TypeAlias

from tilework.core.errors import InputError
from tilework.llm.engine import Engine, Sequence
from tilework.llm.sampling import Sampler, Sampling
from tilework.llm.streaming import Detokenizer, StopStrings

if TYPE_CHECKING:
    from tilework.llm.text import TextCodec

FinishReason: TypeAlias = Literal["end", "stop", "max_tokens"]


@dataclass(frozen=True)
class Request:
    """One text to write."""

    prompt: list[int]
    continues_prompt: bool  # so that it keeps a space at its start, as a chat's reply does not
    max_tokens: int | None
    stops: tuple[str, ...]
    sampling: Sampling

    def __post_init__(self) -> None:
        if self.max_tokens is not None and not (isinstance(self.max_tokens, Integral) and self.max_tokens >= 0):
            raise InputError(f"max_tokens must be an integer of at least 0, or None, not {self.max_tokens!r}")


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    """Validate a user's `stop` argument."""
    stops = () if stop is None else tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(each, str) and each for each in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}")
    return stops


class PrefixCache:
    """Keeps the sequence of the last text, so that the next one is fed only from where the two differ."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._idle: list[tuple[Sequence, list[int]]] = []  # at most one

    @contextmanager
    def borrow(self, tokens: list[int]) -> Iterator[Sequence]:
        """Lend a sequence that holds a prefix of `tokens`, short of the last. Append to both, and to `tokens` first.

        While it is out, as for another thread's text, a borrower gets a new one.
        """
        try:
            sequence, held = self._idle.pop()
        except IndexError:
            sequence, held = self._engine.sequence(), []
        most = min(len(sequence), len(tokens) - 1)
        sequence.rewind(next((at for at in range(most) if held[at] != tokens[at]), most))
        try:
            yield sequence
        finally:
            self._idle = [(sequence, tokens)]


class Generation(Iterator[str]):
    """A text as it is written: an iterator of pieces, none of them empty, that does its work as it is read."""

    def __init__(self, request: Request, cache: PrefixCache, codec: TextCodec) -> None:
        self._tokens, self._prompt_length = list(request.prompt), len(request.prompt)
        self._finish_reason: FinishReason | None = None
        # The generator does not refer to this object, so dropping it gives the sequence back at once.
        self._pieces = _pieces(request, self._tokens, cache, codec)

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self._finish_reason = self._finish_reason or end.value
            raise StopIteration from None

    @property
    def tokens(self) -> list[int]:
        """The tokens that were chosen so far, with the one that ended the text."""
        return self._tokens[self._prompt_length :]

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the text ended: at the model's own "end", at a "stop" string, or at "max_tokens". None until it has."""
        return self._finish_reason

    def close(self) -> None:
        """Stop early, and let the next text reuse what was computed."""
        self._pieces.close()


def _pieces(
    request: Request, tokens: list[int], cache: PrefixCache, codec: TextCodec
) -> Generator[str, None, FinishReason]:
    """Append chosen tokens to `tokens`, and yield their text."""
    sampler, stops = Sampler(request.sampling, tokens), StopStrings(request.stops)
    detokenizer = Detokenizer(codec.decode, tokens if request.continues_prompt else ())
    reason: FinishReason = "max_tokens"
    with cache.borrow(tokens) as sequence:
        while len(tokens) - len(request.prompt) != request.max_tokens and not stops.found:
            try:
                logits = sequence.feed(tokens[len(sequence) :])
            except InputError:  # the context is full
                if stops.held:
                    yield stops.held
                raise
            tokens.append(sampler.choose(logits))
            if tokens[-1] in codec.stop_ids:
                reason = "end"
                break
            if piece := stops.add(detokenizer.add(tokens[-1])):
                yield piece
    if not stops.found and (piece := stops.add(detokenizer.rest()) + stops.held):
        yield piece
    return "stop" if stops.found else reason
