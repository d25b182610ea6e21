"""When a model may compile: the limit on what its calls start, and the compiles that no call waits for."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from callmodule._core.program import Request
from callmodule._runtime import background
from callmodule._runtime.background import Background
from callmodule.errors import CallModuleError, NotCompiledError

_AT_ONCE = 2


class Limit:
    """How many compiles calls may start in any minute. A warm-up does not count."""

    def __init__(self, per_minute: float = math.inf, why: str = "warm it up for these shapes first") -> None:
        self.per_minute, self._why = per_minute, why
        self._starts: collections.deque[float] = collections.deque()
        self._lock, self._turns = threading.Lock(), threading.Semaphore(_AT_ONCE)

    def used(self) -> int:
        with self._lock:
            while self._starts and self._starts[0] < time.monotonic() - 60:
                self._starts.popleft()
            return len(self._starts)

    @contextlib.contextmanager
    def turn(self, refusal: Callable[[str], str]) -> Iterator[None]:
        if self.per_minute == math.inf:
            yield
            return
        self.used()
        with self._lock:
            if len(self._starts) >= self.per_minute:
                raise NotCompiledError(refusal(self._why))
            self._starts.append(time.monotonic())
        with self._turns:
            yield


class Later:
    """Compiles that no call waits for. They run one at a time, and a request that fails is not tried again."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._started: dict[Request, list[Background[None]]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._turn.locked()

    def start(
        self,
        request: Request,
        build: Callable[[Request], object],
        on_error: Callable[[Request, CallModuleError], None] | None = None,
    ) -> None:
        def compile_it() -> None:
            with self._turn:
                try:
                    if not background.is_exiting():
                        build(request)
                        del self._started[request]
                except CallModuleError as error:
                    if on_error and not isinstance(error, NotCompiledError):
                        on_error(request, error)

        tasks: list[Background[None]] = []
        if self._started.setdefault(request, tasks) is tasks:
            tasks.append(Background(compile_it))

    def wait(self) -> None:
        for tasks in list(self._started.values()):
            for task in tasks:
                task.wait()
