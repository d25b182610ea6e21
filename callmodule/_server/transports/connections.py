"""HTTP connections: a new one's place in the line, and closing those that hold a socket and do nothing."""

import asyncio
import select
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from callmodule._server.models.sequences import Caller
from callmodule._server.ordering import Line, Place

RESERVED = "callmodule.reserved"
"""The key in a request's scope for the place that its connection has kept for it."""
IDLE_SECONDS = 10
_UNREAD_SECONDS = 60


class Connection(H11Protocol):
    """uvicorn waits forever for a request's headers, and for a client to read. Its h11 parser bounds their size."""

    def __init__(self, line: Line, **arguments: Any) -> None:
        super().__init__(**arguments)
        # Setting up takes a few turns of the event loop, in which a later request on an old connection would get ahead.
        # With TLS a client sends no request before that is over.
        self._reserved = Place(line, Caller(""))
        if not self.config.is_ssl:
            self._reserved.join()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unread: asyncio.TimerHandle | None = None
        self._idle = self.loop.call_later(IDLE_SECONDS, self._close_if_idle, None)
        if self._reserved.is_in_line and not _has_data(transport):
            self._reserved.leave()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._reserved.is_in_line:
            if self.cycle is not None:
                self.cycle.scope[RESERVED] = self._reserved  # type: ignore[literal-required]
            self.loop.call_soon(self._reserved.leave)  # The request's task begins just before that.

    def connection_lost(self, exc: Exception | None) -> None:
        self._reserved.leave()
        for timer in filter(None, (self._idle, self._unread)):
            timer.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        self._unread = self.loop.call_later(_UNREAD_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._unread is not None:
            self._unread.cancel()
        self._unread = None
        super().resume_writing()

    def _close_if_idle(self, answered: object) -> None:
        """`answered` is the request that was the last one at the look before, if it was finished by then."""
        is_busy = self._unread is not None or (self.cycle is not None and not self.cycle.response_complete)
        if self.cycle is answered and not is_busy:
            self.transport.abort()
        else:
            self._idle = self.loop.call_later(IDLE_SECONDS, self._close_if_idle, None if is_busy else self.cycle)


def _has_data(transport: asyncio.Transport) -> bool:
    poll = select.poll()
    poll.register(transport.get_extra_info("socket"), select.POLLIN)
    return bool(poll.poll(0))
