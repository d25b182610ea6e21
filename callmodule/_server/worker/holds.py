"""Letting the steps of sequences wait for each other.

A client sends its next step just after its answer. Without a wait, sequences would stay in groups that take turns.
"""

import asyncio
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

_FOR_A_CALL, _FOR_CLIENTS = 1.5, 0.5
"""The longest waits, as multiples of a call's time."""


class _Hold(NamedTuple):
    expected: float
    """It ends early once so many steps wait."""
    timer: asyncio.TimerHandle


class Holds:
    def __init__(self, on_release: Callable[[], None]) -> None:
        self._on_release = on_release
        self._held: dict[Hashable, _Hold] = {}

    def has(self, group: Hashable) -> bool:
        return group in self._held

    def is_held(self, group: Hashable, waiting: int) -> bool:
        return group in self._held and waiting < self._held[group].expected

    def call_began(self, group: Hashable, usual: float) -> None:
        self._hold(group, _FOR_A_CALL * usual, math.inf)

    def call_ended(self, group: Hashable, seconds: float, expected: int) -> None:
        self._hold(group, _FOR_CLIENTS * seconds, expected)

    def _hold(self, group: Hashable, seconds: float, expected: float) -> None:
        if group in self._held:
            self._held[group].timer.cancel()
        self._held[group] = _Hold(expected, asyncio.get_running_loop().call_later(seconds, self._release, group))

    def _release(self, group: Hashable) -> None:
        del self._held[group]
        self._on_release()
