"""The limits that decide whether the server takes on a request. They know no transport."""

import contextlib
from collections.abc import Callable, Iterator

from callmodule._server.refusals import Refusal

BODY_SECONDS = 60
_ALWAYS_FITS = 1 << 20
_BODIES = 16


def check_body(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(413, f"the body is larger than the limit of {limit} bytes")


def too_slow() -> Refusal:
    return Refusal(408, f"the body did not arrive within {BODY_SECONDS} s")


class Queue:
    """Counts one model's requests, from their last byte to their answer."""

    def __init__(self) -> None:
        self.in_flight = 0

    @contextlib.contextmanager
    def place(self, limit: int) -> Iterator[None]:
        if self.in_flight >= limit:
            raise Refusal(503, f"the queue is full: the limit is {limit} requests")
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1


class Memory:
    """Counts the bytes that all requests hold, as bodies and then as tensors. A small request always fits."""

    def __init__(self) -> None:
        self._held = 0

    @contextlib.contextmanager
    def share(self, max_body: int) -> Iterator[Callable[[int], None]]:
        """A function that says how much one request holds now."""
        own, limit = 0, _BODIES * max_body

        def hold(size: int) -> None:
            nonlocal own
            self._held, own = self._held - own + size, size
            if size > _ALWAYS_FITS and self._held > limit:
                raise Refusal(503, f"the requests in flight hold more than the limit of {limit} bytes")

        try:
            yield hold
        finally:
            self._held -= own
