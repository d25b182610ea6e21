"""The limits that decide whether a model takes on a request or a compile. They know no transport."""

import collections
import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from callmodule._core.signature import Shape, Spec
from callmodule._server.settings import Refusal, Settings


class Queue:
    """Counts one model's requests, from their first byte to their answer."""

    def __init__(self, settings: Settings) -> None:
        self.in_flight = 0
        self._limit = settings.max_queue

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        if self.in_flight >= self._limit:
            raise Refusal(503, f"the queue is full: the limit is {self._limit} requests")
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1


class CompileAllowance:
    """How many compiles one model may start in any minute."""

    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_compiles
        self._starts: collections.deque[float] = collections.deque()

    def _recent(self) -> int:
        while self._starts and self._starts[0] < time.monotonic() - 60:
            self._starts.popleft()
        return len(self._starts)

    @property
    def has_spare(self) -> bool:
        """Compiles that nobody waits for may use only the first half."""
        return self._recent() * 2 < self._limit

    def spend(self, running: int) -> None:
        if max(self._recent(), running) >= self._limit:
            limit = f"the limit is {self._limit} compiles in a minute"
            raise Refusal(503, f"the model has not been compiled for these shapes, and {limit}")
        self._starts.append(time.monotonic())


def check_result_size(shapes: Sequence[Shape], outputs: Sequence[Spec], settings: Settings) -> None:
    size = sum(math.prod(shape) * spec.dtype.itemsize for shape, spec in zip(shapes, outputs, strict=True))
    if size > settings.max_result:
        raise Refusal(413, f"the result would have {size} bytes; the limit is {settings.max_result}")
