"""Running one model's requests: it queues them, and gets the executables that the dispatcher names.

All its state belongs to the event loop's thread. Only XLA's work and MLIR's go to other threads.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

from callmodule._core.program import Request
from callmodule._runtime.dispatch import padding
from callmodule._runtime.dispatch.guessing import Guesser
from callmodule._runtime.dispatch.merging import Group, Merger
from callmodule._runtime.dispatch.padding import Call
from callmodule._runtime.dispatch.planning import Plan
from callmodule._runtime.dispatch.stepping import Stepper
from callmodule._runtime.executable import Executable
from callmodule._runtime.runner import Runner
from callmodule._server.messages import Timing
from callmodule._server.refusals import Refusal
from callmodule._server.settings import ModelSettings
from callmodule._server.worker.holds import Holds
from callmodule._server.worker.runs import Runs
from callmodule.errors import ArgumentError, CallModuleError

Results: TypeAlias = tuple[Any, ...]
Announce: TypeAlias = Callable[[int], Awaitable[None]]
"""It returns once the server has room for results of so many bytes."""
_WORTH_ANNOUNCING = 128 << 10
_BRIEF_SECONDS = 0.001
"""A call this short runs on the event loop: two thread switches would take a good part of that."""


class _Job(NamedTuple):
    call: Call
    executable: Executable
    """One that can run this job alone."""
    group: Hashable
    """Jobs of one group can be merged. None for one that must run alone."""
    is_step: bool
    """Of a sequence. Its results stay on the device."""
    arrived: float
    done: "asyncio.Future[tuple[Results, Timing]]"


class Scheduler:
    def __init__(
        self, runner: Runner, settings: ModelSettings, state: Iterable[tuple[int, int]], on_stuck: Callable[[], None]
    ) -> None:
        self._dispatcher, self._engine, self._settings = runner.dispatcher, runner.engine, settings
        self.merger = Merger(runner.dispatcher.planner, settings.max_batch, bool(runner.mode.bound))
        self._stepper = Stepper(runner.dispatcher.planner, state, settings.max_batch, bool(runner.mode.bound))
        self._holds = Holds(self._dispatch)
        self._runs = Runs(self._dispatch, on_stuck)
        self._planners, self._builders = ThreadPoolExecutor(1), ThreadPoolExecutor(settings.max_queue)
        self._building: dict[Request, asyncio.Future[Executable]] = {}
        self._queue: list[_Job] = []
        self._guesser = Guesser(runner)
        self.guessed: set[Request] = set()
        """What was compiled while idle, and has not been run since."""

    async def infer(
        self, arguments: Sequence[Any], sent_back: Iterable[int], announce: Announce, is_step: bool = False
    ) -> tuple[Results, Timing]:
        """`sent_back` has the positions of the results that count against the limit."""
        arrived, exact = time.monotonic(), self._engine.request(arguments)
        call = Call(self._dispatcher.planner.plans.get(exact) or await self._plan(exact), arguments)
        if (size := self._result_size(call.plan, sent_back)) > (limit := self._settings.max_result):
            raise Refusal(413, f"the result would have {size} bytes; the limit is {limit}")
        if size > _WORTH_ANNOUNCING:
            await announce(size)
        self._guesser.saw(call.plan)
        merger = self._stepper if is_step else self.merger
        request, group = self._dispatcher.route(call.plan), merger.group_of(call.plan)
        try:
            executable = await self._executable(request)
        except CallModuleError as error:
            if request == exact:
                raise
            self._dispatcher.failed(request, error)
            executable, group = await self._executable(exact), None
        job = _Job(call, executable, group, is_step, arrived, asyncio.get_running_loop().create_future())
        self._queue.append(job)
        # A turn later, so that requests which came together can be merged even if their call is brief.
        asyncio.get_running_loop().call_soon(self._dispatch)
        try:
            return await job.done
        except asyncio.CancelledError:
            self._queue = [other for other in self._queue if other.done is not job.done]
            raise

    async def _plan(self, exact: Request) -> Plan:
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._planners, self._dispatcher.planner.plan, exact
            )
        except CallModuleError as error:
            raise ArgumentError(str(error)) from None

    def _result_size(self, plan: Plan, positions: Iterable[int]) -> int:
        outputs = self._engine.signature.outputs
        return sum(math.prod(plan.results[at]) * outputs[at].dtype.itemsize for at in positions)

    async def guess(self) -> bool:
        """Compile a likely bucket, within a third of the limit and without evicting another. False if there is none."""
        engine, limit = self._engine, self._engine.family.limit
        if self._building or not engine.later.is_idle or 3 * (limit.used() + 1) > limit.per_minute:
            return False
        if not all(engine.has_room_beside(executable) for _, executable in engine.memory.items()):
            return False
        plan = await asyncio.get_running_loop().run_in_executor(self._planners, self._guesser.next)
        if plan and self._result_size(plan, range(len(plan.results))) <= self._settings.max_result:
            self.guessed.add(plan.padded)
            with contextlib.suppress(CallModuleError):
                await self._executable(plan.padded)
        return plan is not None

    async def _executable(self, request: Request) -> Executable:
        if (executable := self._engine.memory.peek(request)) is not None:
            return executable
        if request not in self._building:
            self._building[request] = asyncio.get_running_loop().run_in_executor(
                self._builders, self._engine.executable, request
            )
            self._building[request].add_done_callback(lambda _: self._building.pop(request).exception())
        return await asyncio.shield(self._building[request])

    def _compile_if_idle(self, requests: Sequence[Request]) -> None:
        """Nobody waits for these. They must not delay a compile that somebody does, or use over half of the limit."""
        engine, limit = self._engine, self._engine.family.limit
        for request in requests:
            if not self._building and engine.later.is_idle and 2 * limit.used() < max(limit.per_minute, 1):
                engine.later.start(request, engine.executable, (self._stepper if request.state else self.merger).failed)

    def _dispatch(self) -> None:
        while self._runs.has_room and (groups := self._free_groups()):
            jobs, executable = self._next_batch(groups)
            self._engine.memory.touch(executable)
            finish = functools.partial(self._finish, jobs, executable, time.monotonic())
            usual = self._dispatcher.fastest.get(executable)
            if usual is not None and usual < _BRIEF_SECONDS and not self._engine.prepared.has_control_flow:
                finish(self._run(jobs, executable))
            else:
                work, waiters = functools.partial(self._run, jobs, executable), [job.done for job in jobs]
                self._runs.start(work, waiters, usual, functools.partial(self._split_up, jobs, executable), finish)
                if jobs[0].is_step and self._stepper.can_merge:
                    self._holds.call_began(jobs[0].group, usual or 0)

    def _free_groups(self) -> list[list[_Job]]:
        groups: dict[Hashable, list[_Job]] = {}
        for job in self._queue:
            groups.setdefault(job.group or id(job), []).append(job)
        return [jobs for group, jobs in groups.items() if not self._holds.is_held(group, len(jobs))]

    def _next_batch(self, groups: list[list[_Job]]) -> tuple[list[_Job], Executable]:
        """Take the group whose waiting times add up to the most, and as many of its jobs as a compiled bucket holds.

        That favours large groups, and a lone job still gets its turn as it ages.
        """
        now = time.monotonic()
        jobs = max(groups, key=lambda group: sum(now - job.arrived for job in group))
        first, plans = jobs[0], [job.call.plan for job in jobs]
        chosen, executable, wanted = [first], first.executable, list[Request]()
        if first.is_step and first.group is not None:
            indices, special, wanted = self._stepper.largest_ready(plans)
            chosen, executable = [jobs[at] for at in indices], special or executable
        elif isinstance(first.group, Group) and len(jobs) > 1:
            count, executable, wanted = self.merger.largest_ready(first.group, plans, executable)
            chosen = jobs[:count]
        self._compile_if_idle(wanted)
        taken = set(map(id, chosen))
        self._queue = [job for job in self._queue if id(job) not in taken]
        return chosen, executable

    def _split_up(self, jobs: list[_Job], executable: Executable) -> None:
        """One request's loop must not hold up those that it was merged with."""
        if len(jobs) > 1 and not executable.request.donated:
            self._queue += [job._replace(group=None) for job in jobs if not job.done.done()]

    def _run(self, jobs: list[_Job], executable: Executable) -> Sequence[Results | Exception]:
        try:
            if executable.request.state:
                return self._stepper.run(executable, [job.call for job in jobs])
            if len(jobs) == 1:
                return [padding.run(executable, jobs[0].call, jobs[0].is_step)]
            return self.merger.run(executable, [job.call for job in jobs])
        except Exception as error:
            # One bad request must fail alone.
            is_alone = len(jobs) == 1 and executable is jobs[0].executable
            return [error] if is_alone else [self._run([job], job.executable)[0] for job in jobs]

    def _finish(
        self, jobs: list[_Job], executable: Executable, start: float, outcomes: Sequence[Results | Exception]
    ) -> None:
        seconds = time.monotonic() - start
        guess = executable.request if executable.request in self.guessed else None
        self.guessed.discard(executable.request)
        for index, (job, outcome) in enumerate(zip(jobs, outcomes, strict=True)):
            if job.done.done():
                continue
            if isinstance(outcome, Exception):
                job.done.set_exception(outcome)
            else:
                job.done.set_result((outcome, Timing(start - job.arrived, seconds, len(jobs), index == 0, guess)))
        if (jobs[0].is_step and self._stepper.can_merge and seconds > _BRIEF_SECONDS) or self._holds.has(jobs[0].group):
            waiting = sum(job.group == jobs[0].group for job in self._queue)
            self._holds.call_ended(jobs[0].group, seconds, len(jobs) + waiting)
        if executable.request.state:
            self._dispatcher.timed(executable, seconds)
        else:
            self._tighten([job.call.plan for job in jobs], executable, seconds)

    def _tighten(self, plans: list[Plan], executable: Executable, seconds: float) -> None:
        rows = [self.merger.rows_of(plan) or 1 for plan in plans]
        for plan, own in zip(plans, rows, strict=True):
            wanted = self._dispatcher.ran(plan, executable, seconds, own / sum(rows))
            # While requests queue, most are merged, and an executable for one's exact shapes would lie idle.
            self._compile_if_idle([each for each in wanted if each in (plan.padded, plan.fine) or not self._queue])
