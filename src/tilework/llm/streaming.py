"""Turns tokens into pieces of text as they come."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what a decoder gives for part of a character
_LONGEST_LEAD = 8  # tokens


class Detokenizer:
    """Decodes one token at a time, and holds back a character until all of its bytes have come.

    A token's text depends on what is before it: SentencePiece drops the space that begins a text. So new tokens are
    decoded after a *lead* of earlier ones, whose own text is then cut off.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        tails = (list(before[-count:]) for count in range(1, _LONGEST_LEAD + 1))
        whole = (tail for tail in tails if (text := decode(tail)) and _INCOMPLETE not in text)
        self._lead = next(whole, list(before[-_LONGEST_LEAD:]))
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token completes, which may be empty."""
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._lead, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """The text that is held back."""
        lead, text = self._decode(self._lead), self._decode(self._lead + self._pending)
        # Byte fallback replaces a whole run of bytes if any is invalid, even those that the lead has already shown.
        return text[len(lead) :] if text.startswith(lead) else self._decode(self._pending)


class StopStrings:
    """Cuts a stream of text at the first stop string, and holds back what may be the beginning of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def add(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self.held = True, ""
            return text[: min(starts)]
        may_begin = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(may_begin, len(text))
        self.held = text[cut:]
        return text[:cut]
