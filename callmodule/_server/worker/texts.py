"""Generating text in a worker. The loop turns on another thread, and the event loop sends what it has made."""

import asyncio
import collections
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from callmodule._runtime.generation.loop import Loop, Text
from callmodule._server.messages import Generate, Generated, Timing
from callmodule._server.worker.runs import Runs

_SPELL_SECONDS = 0.25
"""The loop turns for so long at a time. Changing threads for each turn would cost a fast model 2%."""


@dataclass
class _Client:
    done: "asyncio.Future[None]"
    on_piece: Callable[[str], None] | None
    first_token: float | None = None


class Texts:
    def __init__(self, loop: Loop, on_stuck: Callable[[], None]) -> None:
        self.loop, self._runs = loop, Runs(lambda: None, on_stuck)
        self.context = loop.slots.context
        self._clients: dict[Text, _Client] = {}
        self._is_turning, self._longest_spell = False, 0.0
        self._steps = collections.Counter[int]()

    async def generate(self, asked: Generate, on_piece: Callable[[str], None]) -> Generated:
        arrived = time.monotonic()
        text = await asyncio.to_thread(self.loop.prepare, asked.prompt, asked.sampling)
        client = _Client(asyncio.get_running_loop().create_future(), on_piece if asked.is_streamed else None)
        self._clients[text] = client
        try:
            self.loop.submit(text)
            self._turn()
            await client.done
        finally:
            text.is_abandoned = True
            del self._clients[text]
        if isinstance(text.outcome, Exception):
            raise text.outcome
        assert text.outcome is not None and client.first_token is not None
        timing = Timing(client.first_token - arrived, time.monotonic() - client.first_token, 1, False)
        steps, self._steps = self._steps, collections.Counter()
        return Generated(asked.id, "".join(text.pieces), text.outcome, timing, steps)

    def _turn(self) -> None:
        if self._is_turning or not self.loop.has_work:
            return
        self._is_turning, waiters = True, [client.done for client in self._clients.values()]
        spell = functools.partial(self._spell, asyncio.get_running_loop())
        self._runs.start(spell, waiters, self._longest_spell or None, lambda: None, self._after_spell)

    def _spell(self, events: asyncio.AbstractEventLoop) -> float:
        start = time.monotonic()
        while self.loop.has_work and time.monotonic() - start < _SPELL_SECONDS:
            events.call_soon_threadsafe(self._deliver, len(self.loop.turn()))
        return time.monotonic() - start

    def _after_spell(self, seconds: float) -> None:
        self._is_turning, self._longest_spell = False, max(self._longest_spell, seconds)
        self._turn()

    def _deliver(self, stepped: int) -> None:
        self._steps.update([stepped] if stepped else [])
        for text, client in self._clients.items():
            has_ended = text.outcome is not None  # Before its pieces are taken, since the loop may add a last one.
            if text.tokens and client.first_token is None:
                client.first_token = time.monotonic()
            while client.on_piece and text.pieces:
                client.on_piece(text.pieces.popleft())
            if has_ended and not client.done.done():
                client.done.set_result(None)
