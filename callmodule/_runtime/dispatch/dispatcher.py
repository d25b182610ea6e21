"""For a call: which executable runs it, and which others are worth compiling. The library and the server share this.

It neither compiles nor waits. Its caller gets the executables that it names, and tells it how that went.
"""

import math
import weakref
from collections.abc import Collection, Iterable

from callmodule._core.log import log
from callmodule._core.program import Request
from callmodule._runtime.dispatch.choosing import BucketSizes
from callmodule._runtime.dispatch.planning import Plan, Planner
from callmodule._runtime.dispatch.recent import Recent
from callmodule._runtime.engine import Engine
from callmodule._runtime.executable import Executable
from callmodule.errors import CallModuleError, NotCompiledError

_LOAD_WITH_FIRST_RUN = 1.5
"""XLA sets up its kernels in an executable's first run, which takes about half as long as loading it."""


class Dispatcher:
    """Threads may lose each other's updates, which only delays a compile."""

    def __init__(self, engine: Engine, buckets: BucketSizes, bound: Collection[int]) -> None:
        self.engine, self.planner = engine, Planner(engine, buckets, bound)
        self.fastest: weakref.WeakKeyDictionary[Executable, float] = weakref.WeakKeyDictionary()
        """The seconds of each one's fastest run. That leaves out a first call's work, and a busy machine's delays."""
        self._tightest = Recent[tuple[Request, int], tuple[Request | None, Request | None]]()
        self._wasted = Recent[Request, float]()
        """For each request that is not in memory, about how much time its executable would have saved."""
        self._works = Recent[Request, int]()

    def route(self, plan: Plan) -> Request:
        """The tightest request in memory that runs the call, or a bundle's or a warm-up's if it pays to load."""
        key = plan.exact, self.engine.memory.changes
        if (found := self._tightest.get(key)) is None:
            loaded = self._tightest_of((request for request, _ in self.engine.memory.items()), plan)
            stored = [*self.engine.store.shipped, *self.engine.store.warmed]
            tighter = [each for each in stored if not loaded or _elements(each) < _elements(loaded)]
            found = self._tightest[key] = loaded, self._tightest_of(tighter, plan)
        loaded, unloaded = found
        executable = self.engine.memory.peek(loaded)
        if unloaded is not None and (executable is None or self._pays_to_load(unloaded, executable)):
            return unloaded
        return plan.padded if executable is None else executable.request

    def failed(self, request: Request, error: CallModuleError) -> None:
        """For when a bucket's executable cannot be had, as for lack of memory. The call then runs exactly."""
        if not isinstance(error, NotCompiledError):
            log.warning("calls are not padded to the shapes %s: %s", request.shapes, error)
            self.planner.give_up(request)

    def timed(self, executable: Executable, seconds: float) -> float:
        """Count a run. This gives the seconds of the executable's fastest."""
        fastest = self.fastest[executable] = min(seconds, self.fastest.get(executable, seconds))
        return fastest

    def ran(self, plan: Plan, executable: Executable, seconds: float, share: float = 1) -> list[Request]:
        """Count a call that had this share of a run. This gives the tighter requests that are now worth compiling."""
        is_new = executable not in self.fastest or plan.exact not in self._wasted
        seconds = self.timed(executable, seconds)
        wanted = [plan.padded] if share == 1 and _elements(executable.request) > _elements(plan.padded) else []
        # Shapes that never come again, as in a sweep, are no sign of what will.
        if is_new:
            self._wasted[plan.exact] = self._wasted.get(plan.exact, 0)
        elif tighter := self._paid_off(plan, executable, seconds, share):
            wanted.append(tighter)
        return list(filter(self._is_missing, wanted))

    def _is_missing(self, request: Request) -> bool:
        return request not in self.engine.store.shipped and self.engine.memory.peek(request) is None

    def _paid_off(self, plan: Plan, executable: Executable, seconds: float, share: float) -> Request | None:
        work = self._work(executable.request) * share
        # A merged call would be merged even if its shapes had an executable of their own.
        for request in filter(self._is_missing, dict.fromkeys([plan.fine, plan.exact] if share == 1 else [plan.fine])):
            saved = seconds * share * max(1 - self._work(request) / work, 0)
            self._wasted[request] = total = self._wasted.get(request, 0) + saved
            if saved and total > executable.compile_seconds and self.engine.has_room_beside(executable):
                return request
        return None

    def _tightest_of(self, requests: Iterable[Request], plan: Plan) -> Request | None:
        ordered = sorted(requests, key=lambda each: (_elements(each), each))
        return next((each for each in ordered if each == plan.padded or self.planner.can_run(each, plan)), None)

    def _pays_to_load(self, request: Request, instead: Executable) -> bool:
        """Whether the calls up to this one waste more on a looser executable than loading this one takes."""
        paces = [seconds / self._work(each.request) for each, seconds in list(self.fastest.items())]
        wasted = min(paces, default=math.inf) * (self._work(instead.request) - self._work(request))
        self._wasted[request] = total = self._wasted.get(request, 0) + wasted
        return not 0 < total < _LOAD_WITH_FIRST_RUN * instead.load_seconds

    def _work(self, request: Request) -> int:
        if (work := self._works.get(request)) is None:
            sizes = filter(None, self.planner.sizes_of(request).values())
            work = self._works[request] = math.prod(sizes) * (request.stacked or 1)
        return work


def _elements(request: Request) -> int:
    return sum(map(math.prod, request.shapes))
