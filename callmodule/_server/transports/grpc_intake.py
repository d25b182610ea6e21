"""Reading gRPC's messages within the limit on memory.

gRPC shows no message, nor its size, before it is whole. So reads begin a few at a time, and while some take long, the
process's own growth stands for what they hold.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from callmodule._core.resident import give_back_memory, resident_bytes
from callmodule._server.memory import Memory

_AT_ONCE = 4
_MANY = 16
"""So many messages fill the limit. After a pause, they may all arrive before the process is seen to grow."""
_PATIENT_SECONDS, _FOR_A_CALL, _FOR_A_STREAM = 0.02, 0.5, 0.1
"""How long a read keeps its turn: as a rule, and in a crowd."""
_LEAST_ALLOWANCE = 48 << 20
"""The process also grows for other reasons."""


class Intake:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # A stream may be silent for long, and must not take the turn of a call.
        self._turns = {is_stream: asyncio.Semaphore(_AT_ONCE) for is_stream in (False, True)}
        self._reads: dict[asyncio.Timeout, bool] = {}
        """Those under way, oldest first, each with whether it is a stream's."""
        self._watching: asyncio.Task[None] | None = None
        self._is_crowded = False

    @contextlib.asynccontextmanager
    async def read(self, context: Any, is_stream: bool, needs_turn: bool = True) -> AsyncIterator[Any]:
        """The next message, which the block must count. A slow client loses its turn, but its read goes on."""
        has_turn = needs_turn and await self._turns[is_stream].acquire()
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def pass_on() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                self._turns[is_stream].release()

        def on_slow() -> None:
            nonlocal timer
            is_crowded = self._is_crowded or list(self._reads.values()).count(is_stream) >= _MANY
            if is_crowded and loop.time() < began + (_FOR_A_STREAM if is_stream else _FOR_A_CALL):
                timer = loop.call_later(_PATIENT_SECONDS, on_slow)
            else:
                pass_on()
            self._watching = self._watching or asyncio.create_task(self._watch())

        began, timer = loop.time(), loop.call_later(_PATIENT_SECONDS, on_slow)
        try:
            data = await self._message(context, is_stream)
            timer.cancel()
            yield data
        finally:
            timer.cancel()
            pass_on()

    async def _message(self, context: Any, is_stream: bool) -> Any:
        try:
            async with asyncio.timeout(None) as read:
                self._reads[read] = is_stream
                return await context.read()
        except TimeoutError:
            raise self._memory.full() from None
        finally:
            self._reads.pop(read, None)

    def _uncounted(self) -> int:
        return resident_bytes() - self._memory.held

    async def _watch(self) -> None:
        """Past the limit it refuses the newer half of the calls. Streams may be silent, so they come last."""
        give_back_memory()
        at_first = resident_bytes()
        while self._reads:
            await asyncio.sleep(_PATIENT_SECONDS)
            allowed = max(self._memory.limit, _LEAST_ALLOWANCE)
            self._is_crowded = resident_bytes() - at_first > allowed / 2
            if self._uncounted() - at_first > allowed:
                give_back_memory()
                calls = [read for read, is_stream in self._reads.items() if not is_stream]
                # An answer is copied on its way, and may be larger than the limit.
                growth = self._uncounted() - self._memory.held - at_first
                suspects = calls if len(calls) > 1 else list(self._reads) if growth > 2 * allowed else []
                for read in suspects[len(suspects) // 2 :] if growth > allowed else ():
                    del self._reads[read]
                    read.reschedule(0)
        self._watching, self._is_crowded = None, False
