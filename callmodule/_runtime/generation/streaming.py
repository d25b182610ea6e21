"""Turning a sequence's tokens into pieces of text, as soon as no later token can change them."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MOST_CONTEXT = 16


class TextStream:
    """It holds back half a character, and anything that may be the start of a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int], stops: Sequence[str]) -> None:
        """A token's text may depend on those `before` it, as when a tokenizer drops the first space."""
        self._decode, self._stops = decode, stops
        tails = (list(before[-count:]) for count in range(1, min(len(before), _MOST_CONTEXT) + 1))
        self._tokens = next((tail for tail in tails if decode(tail)[:1] not in ("", _INCOMPLETE)), list(before))
        self._known = len(self._tokens)
        """The text of so many of `_tokens` has been taken."""
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        self._tokens += tokens
        new = self._decode(self._tokens)[len(self._decode(self._tokens[: self._known])) :]
        if new and (is_last or not new.endswith(_INCOMPLETE)):
            self._held, self._tokens = self._held + new, self._tokens[self._known :]
            self._known, new = len(self._tokens), ""
        text = self._held + new.rstrip(_INCOMPLETE)
        if places := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(places)]
        free = len(self._held) if is_last else self._start_of_a_stop()
        text, self._held = self._held[:free], self._held[free:]
        return text

    def _start_of_a_stop(self) -> int:
        held = self._held
        return next((at for at in range(len(held)) if any(s.startswith(held[at:]) for s in self._stops)), len(held))
