"""Generating text in a worker. Each turn of the loop runs on another thread, and its text is sent between turns."""

import asyncio
import collections
import time
from collections.abc import Callable
from dataclasses import dataclass

from callmodule._runtime.generation.loop import Loop, Text
from callmodule._server.messages import Generate, Generated, Timing
from callmodule._server.worker.runs import Runs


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
        self._is_turning, self._longest_turn = False, 0.0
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
        self._is_turning, start = True, time.monotonic()
        waiters, usual = [client.done for client in self._clients.values()], self._longest_turn or None
        self._runs.start(self.loop.turn, waiters, usual, lambda: None, lambda texts: self._turned(texts, start))

    def _turned(self, stepped: list[Text], start: float) -> None:
        now = time.monotonic()
        self._is_turning, self._longest_turn = False, max(self._longest_turn, now - start)
        self._steps.update([len(stepped)] if stepped else [])
        for text, client in self._clients.items():
            if text.tokens and client.first_token is None:
                client.first_token = now
            while client.on_piece and text.pieces:
                client.on_piece(text.pieces.popleft())
            if text.outcome is not None and not client.done.done():
                client.done.set_result(None)
        self._turn()
