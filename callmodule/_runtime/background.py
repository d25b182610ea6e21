"""Work that runs beside XLA's compiler, which leaves the GIL and part of the cores free."""

import atexit
import collections
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_running: "set[Background[Any]]" = set()


class Background(Generic[_T]):
    """A future with a thread of its own. `concurrent.futures` takes longer to import than this saves."""

    def __init__(self, work: Callable[[], _T], *, now: bool = False) -> None:
        """With `now`, the work is too small for a thread and is done at once."""
        self._work: list[Callable[[], _T]] = [work]
        self._error: BaseException | None = None
        # Not `Thread.join`: once Ctrl-C has interrupted that, Python takes the thread for finished.
        self._done = threading.Event()
        if now or is_exiting() or not self._start():
            self._value = self._work.pop()()
            self._done.set()

    def _start(self) -> bool:
        thread = threading.Thread(target=self._run, name="callmodule", daemon=True)
        _running.add(self)
        try:
            thread.start()
        except RuntimeError:
            _running.discard(self)
            return False
        return True

    def _run(self) -> None:
        try:
            self._value = self._work.pop()()
        except BaseException as error:
            self._error = error
        finally:
            _running.discard(self)
            self._done.set()

    def wait(self) -> None:
        # In steps, since a Ctrl-C that arrives just as a wait begins does not end it.
        while not self._done.wait(0.02):
            pass

    def result(self) -> _T:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value


def is_exiting() -> bool:
    """Other threads may still make calls then, but no new thread can be relied on."""
    return not threading.main_thread().is_alive()


def for_each(work: Callable[[_T], object], items: Sequence[_T]) -> None:
    """Do the work on all the cores. After Ctrl-C, no further item is started."""
    pending = collections.deque(items)

    def take_turns() -> None:
        while True:
            try:
                item = pending.popleft()
            except IndexError:
                return
            work(item)

    try:
        workers = [Background(take_turns) for _ in range(min(len(items), os.cpu_count() or 1))]
        for worker in workers:
            worker.wait()
    finally:
        pending.clear()
    for worker in workers:
        worker.result()


@atexit.register
def _finish() -> None:
    """Tearing the interpreter down under a running compile crashes it. So wait, or on Ctrl-C end the process."""
    try:
        while running := list(_running):
            running[0].wait()
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        signal.raise_signal(signal.SIGINT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
