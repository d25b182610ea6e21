"""Padded calls: finding an executable that covers a call, and compiling a tighter one in the background."""

import contextlib
import math
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from callmodule._core.dtypes import Array
from callmodule._core.program import Request
from callmodule._runtime import background
from callmodule._runtime.background import Background
from callmodule._runtime.batching import planning
from callmodule._runtime.batching.padding import Call, Padding
from callmodule._runtime.batching.planning import Plan, Planner
from callmodule._runtime.batching.vouching import Vouch
from callmodule._runtime.engine import Engine
from callmodule._runtime.executable import Executable
from callmodule.errors import CallModuleError

_MOST_WASTE = 256
"""A bucket more than this many times too large is slower than a compile."""


class LaterCompiles:
    """Compiles that no call waits for. They run one at a time, and a shape that fails is not tried again."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turn = threading.Lock()
        self._started: dict[Request, Background[None] | None] = {}

    def start(self, request: Request, may_compile: bool) -> None:
        def compile_it() -> None:
            with self._turn, contextlib.suppress(CallModuleError):
                if not background.is_exiting():
                    self._engine.executable(request, may_compile)
                    self._started.pop(request, None)

        if request not in self._started:
            self._started[request] = None
            task = Background(compile_it)
            if request in self._started:
                self._started[request] = task

    def wait(self) -> None:
        for task in filter(None, list(self._started.values())):
            task.wait()


class Buckets:
    def __init__(self, planner: Planner, padding: Padding, parent: "Buckets | None" = None) -> None:
        self.engine, self.planner, self.padding = planner.engine, planner, padding
        self.vouch: Vouch = Vouch(planner, padding, parent.vouch if parent else None)
        self.later: LaterCompiles = parent.later if parent else LaterCompiles(self.engine)

    @classmethod
    def from_options(cls, engine: Engine, buckets: object, padding: Mapping[Any, Any]) -> "Buckets":
        specs, verdicts = engine.signature.inputs, engine.row_verdicts()
        fill = Padding(specs, padding)
        return cls(Planner(engine, verdicts, planning.choose(buckets, specs, verdicts, fill.values)), fill)

    def around(self, bound: Collection[int]) -> "Buckets":
        """For a model with these inputs bound. Their dimensions cannot be padded."""
        specs, planner = self.engine.signature.inputs, self.planner
        free = {n: s for n, s in planner.buckets.items() if set(bound).isdisjoint(planning.inputs_with(specs, n))}
        return Buckets(Planner(self.engine, planner.verdicts, free), self.padding, self)

    def call(self, plan: Plan, arguments: Sequence[Any], may_compile: bool) -> tuple[Array, ...]:
        call = Call(plan, arguments)
        if not self.vouch.is_settled(call) and not self.vouch.passes_trials(call, may_compile):
            self.vouch.confirm(call, may_compile)
            return self.engine.executable(plan.exact, may_compile).run(call.arguments)
        executable = self.ready_for(plan)
        if executable is None or executable.request == plan.padded:
            executable = self.engine.executable(plan.padded, may_compile)
        else:
            self.engine.memory.touch(executable)
            self.later.start(plan.padded, may_compile)
        return self.padding.run(executable, call)

    def ready_for(self, plan: Plan) -> Executable | None:
        """The executable of the plan's own bucket, or else of the smallest larger one that is in memory."""
        if own := self.engine.memory.peek(plan.padded):
            return own
        names = (self.planner.buckets.keys() & plan.sizes.keys()) - self.vouch.untried
        if not names or plan.exact.size_values:
            return None
        usable = []
        for request, executable in self.engine.memory.items():
            sizes = self.planner.sizes_of(request.shapes)
            wider = self.planner.resized(plan.exact, {**plan.sizes, **{n: sizes[n] for n in names if n in sizes}})
            is_covered = wider == request and planning.covers(request.shapes, plan.exact.shapes)
            if is_covered and _elements(request) <= _MOST_WASTE * _elements(plan.padded):
                usable.append(executable)
        return min(usable, key=lambda executable: (_elements(executable.request), executable.request), default=None)

    def warm_up(self, requests: Sequence[Request], examples: Sequence[Sequence[Any]], pin: bool) -> None:
        plans = list(map(self.planner.plan, requests))
        self.engine.compile_all((plan.padded for plan in plans), pin)
        for plan, given in zip(plans, examples, strict=True):
            if not plan.exact.size_values:
                self.vouch.try_made_up(self.vouch.untried, Call(plan, given), may_compile=True)


def _elements(request: Request) -> int:
    return sum(map(math.prod, request.shapes))
