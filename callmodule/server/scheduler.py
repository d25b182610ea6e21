"""Getting one model's requests run: compiles on the side, a queue, and merging where rows are proved independent.

All its state belongs to the event loop's thread. Only XLA's work and MLIR's go to other threads.
"""

import asyncio
import bisect
import collections
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from callmodule.buckets import Buckets, Plan
from callmodule.dtypes import Array
from callmodule.runtime.engine import Request
from callmodule.runtime.executable import Executable
from callmodule.server.metrics import Metrics
from callmodule.server.settings import Refusal, Settings

_T = TypeVar("_T")
_RUNNERS = 2
"""Calls in flight for one model. XLA spreads a large one over the cores itself; a second fills the gaps."""
_MOST_FILLER = 0.125
"""The share of a merged call's rows that may be padding."""
_WORTH_A_COMPILE = 50
"""How many calls a merged bucket could have saved before it is compiled. A compile costs about that many."""


class _Job(NamedTuple):
    plan: Plan
    arguments: Sequence[Array]
    executable: Executable
    """One that can run this job alone."""
    group: Any
    """Jobs of one group can be merged."""
    arrived: float
    done: "asyncio.Future[tuple[Array, ...]]"


class Scheduler:
    def __init__(self, name: str, buckets: Buckets, settings: Settings, metrics: Metrics) -> None:
        self._buckets, self._engine, self._settings = buckets, buckets.engine, settings
        self._batch_metric, self._compile_metric = metrics.batch.labels(name), metrics.compiles.labels(name)
        self._specs = self._engine.description.signature
        # An input without rows could differ between two requests, so every input must have them.
        proved = [name for name, verdict in buckets.verdicts.items() if not verdict.obstacle]
        everywhere = [name for name in proved if len(buckets.inputs_with(name)) == len(self._specs.inputs)]
        self.merged_along = min(
            everywhere, key=lambda name: (self._specs.inputs[0].shape or ()).index(name), default=""
        )
        self._queue: list[_Job] = []
        self._running = 0
        self._compiles: dict[Request, asyncio.Future[Executable]] = {}
        self._compile_times: collections.deque[float] = collections.deque()
        self._merged: dict[tuple[Any, int], Request | None] = {}
        self._missed: collections.Counter[Request] = collections.Counter()
        self._runners, self._compilers, self._planners = (ThreadPoolExecutor(n) for n in (_RUNNERS, 2, 1))

    async def infer(self, arguments: Sequence[Array]) -> tuple[Array, ...]:
        exact = self._engine.request(arguments)
        plan = self._buckets.known_plan(exact) or await _in(self._planners, self._buckets.plan, exact)
        size = sum(
            math.prod(shape) * spec.dtype.itemsize
            for shape, spec in zip(plan.results, self._specs.outputs, strict=True)
        )
        if size > self._settings.max_result:
            raise Refusal(413, f"the result would have {size} bytes; the limit is {self._settings.max_result}")
        if self._buckets.needs_check(plan):
            await asyncio.gather(*(asyncio.shield(self._compile(request)) for request in (plan.exact, plan.padded)))
            await _in(self._compilers, self._buckets.check, plan, arguments)
        plan = self._buckets.trusted(plan, arguments)
        executable = self._buckets.ready_for(plan)
        if executable is None:
            executable = await asyncio.shield(self._compile(plan.padded))
        elif executable.input_shapes != plan.padded.shapes:
            self._compile_if_idle(plan.padded)
        along, group = self.merged_along, None
        if along in plan.sizes:
            group = self._buckets.resized(plan.padded, {along: 1})
        job = _Job(plan, arguments, executable, group, time.monotonic(), asyncio.get_running_loop().create_future())
        self._queue.append(job)
        self._dispatch()
        return await job.done

    def _compile(self, request: Request) -> "asyncio.Future[Executable]":
        if request not in self._compiles:
            times, now = self._compile_times, time.monotonic()
            while times and times[0] < now - 60:
                times.popleft()
            if max(len(times), len(self._compiles)) >= self._settings.max_compiles:
                limit = f"the limit is {self._settings.max_compiles} compiles in a minute"
                raise Refusal(503, f"the model has not been compiled for these shapes, and {limit}")
            times.append(now)
            self._compile_metric.inc()
            self._compiles[request] = _in(self._compilers, self._engine.executable, request)
            self._compiles[request].add_done_callback(lambda done: (self._compiles.pop(request), done.exception()))
        return self._compiles[request]

    def _compile_if_idle(self, request: Request) -> bool:
        """A compile that nobody waits for must not take the turn, or the allowance, of one that somebody does."""
        is_spent = self._compile_times and len(self._compile_times) * 2 >= self._settings.max_compiles
        if not self._compiles and not (is_spent and self._compile_times[0] > time.monotonic() - 60):
            with contextlib.suppress(Refusal):
                self._compile(request)
        return request in self._compiles

    def _dispatch(self) -> None:
        while self._queue and self._running < _RUNNERS:
            jobs, executable = self._next_batch()
            self._running += 1
            self._engine.memory.touch(executable)
            self._batch_metric.observe(len(jobs))
            _in(self._runners, self._run, jobs, executable).add_done_callback(functools.partial(self._finish, jobs))

    def _next_batch(self) -> tuple[list[_Job], Executable]:
        """From the group that has waited longest in all, as many jobs as fill a bucket that is compiled.

        That favours large groups, and a lone job still gets its turn as it ages. Nothing waits for company.
        """
        groups: dict[Any, list[_Job]] = {}
        for job in self._queue:
            groups.setdefault(job.group or id(job), []).append(job)
        now = time.monotonic()
        jobs = max(groups.values(), key=lambda group: sum(now - job.arrived for job in group))
        count, executable = self._largest_ready(jobs)
        taken = set(map(id, jobs[:count]))
        self._queue = [job for job in self._queue if id(job) not in taken]
        return jobs[:count], executable

    def _largest_ready(self, jobs: list[_Job]) -> tuple[int, Executable]:
        totals = list(itertools.accumulate(job.plan.sizes.get(self.merged_along, 0) for job in jobs))
        for count in range(bisect.bisect_right(totals, self._settings.max_batch), 1, -1):
            if (request := self._merged_request(jobs[0], totals[count - 1])) is None:
                continue
            if executable := self._engine.memory.peek(request):
                return count, executable
            self._missed[request] += count - 1
            if self._missed[request] >= _WORTH_A_COMPILE and self._compile_if_idle(request):
                del self._missed[request]
        return 1, jobs[0].executable

    def _merged_request(self, job: _Job, rows: int) -> Request | None:
        """None if so many rows would be mostly padding, or would break a constraint."""
        key = job.group, rows
        if key not in self._merged:
            if len(self._merged) > 4096:
                self._merged.clear()
                self._missed.clear()
            sizes = self._buckets.sizes_of(job.plan.padded.shapes) | {self.merged_along: rows}
            sizes[self.merged_along] = bucket = self._buckets.bucket(self.merged_along, sizes)
            is_usable = self._buckets.holds(sizes) and bucket - rows <= _MOST_FILLER * bucket
            self._merged[key] = self._buckets.resized(job.plan.padded, sizes) if is_usable else None
        return self._merged[key]

    def _run(self, jobs: list[_Job], executable: Executable) -> Sequence[tuple[Array, ...] | Exception]:
        try:
            return self._buckets.run(executable, [job[:2] for job in jobs], self.merged_along if len(jobs) > 1 else "")
        except Exception as error:
            # One bad request must fail alone.
            return [error] if len(jobs) == 1 else [self._run([job], job.executable)[0] for job in jobs]

    def _finish(self, jobs: list[_Job], done: "asyncio.Future[Any]") -> None:
        self._running -= 1
        self._dispatch()
        for job, outcome in zip(jobs, done.result(), strict=True):
            if job.done.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.done.set_exception(outcome)
            else:
                job.done.set_result(outcome)


def _in(pool: ThreadPoolExecutor, function: Callable[..., _T], *arguments: Any) -> "asyncio.Future[_T]":
    return asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
