"""What a caller asks of one text, and what is counted for it."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from callmodule.errors import ArgumentError

MOST_SLOTS = 64
_MOST_STOPS, _LONGEST_STOP = 64, 1024


class Sampling(NamedTuple):
    max_tokens: int | None = None
    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1
    seed: int | None = None
    stop: Any = ()
    """One string, or several."""
    stop_tokens: Any = ()

    def checked(self) -> "Sampling":
        """With plain numbers, and with tuples for the stops."""
        stop = [self.stop] if isinstance(self.stop, str) else () if self.stop is None else self.stop
        tokens = () if self.stop_tokens is None else self.stop_tokens
        rules = {
            "max_tokens": (self.max_tokens is None or is_whole(self.max_tokens, 1), "a whole number, 1 or more"),
            "temperature": (_is_real(self.temperature) and 0 <= self.temperature < 1e9, "a number, 0 or more"),
            "top_k": (self.top_k is None or is_whole(self.top_k, 0), "a whole number, 0 or more"),
            "top_p": (_is_real(self.top_p) and 0 <= self.top_p <= 1, "a number from 0 to 1"),
            "seed": (self.seed is None or is_whole(self.seed), "a whole number"),
            "stop": (
                _are_few(stop) and all(isinstance(text, str) and 0 < len(text) <= _LONGEST_STOP for text in stop),
                f"a string or a list of up to {_MOST_STOPS}, each of 1 to {_LONGEST_STOP} characters",
            ),
            "stop_tokens": (
                _are_few(tokens) and all(is_whole(token, 0) for token in tokens),
                f"a list of up to {_MOST_STOPS} token ids",
            ),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise ArgumentError(f"{name} must be {wanted}, not {getattr(self, name)!r:.80}")
        return self._replace(
            temperature=float(self.temperature), top_p=float(self.top_p), stop=tuple(stop), stop_tokens=tuple(tokens)
        )


class Usage(NamedTuple):
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that a slot held already."""
    completion_tokens: int


def is_whole(value: Any, least: float = -math.inf) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _are_few(items: object) -> bool:
    return isinstance(items, Sequence | set | frozenset) and len(items) <= _MOST_STOPS
