"""One version of a model: a worker on each of its devices, started again whenever it ends."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from callmodule._core.program import Request
from callmodule._core.sampling import Sampling
from callmodule._server import logs
from callmodule._server.inference import Inference
from callmodule._server.messages import Answer, Built, Generated, Load, Loaded, Step
from callmodule._server.metrics import Metrics
from callmodule._server.models.files import Candidate
from callmodule._server.models.statistics import Statistics
from callmodule._server.models.worker_process import LoadFailure, OnPiece, WorkerGone, WorkerProcess
from callmodule._server.refusals import Refusal
from callmodule.errors import listed

_T = TypeVar("_T")
_MOST_IN_USE = 100
_LONGEST_PAUSE = 30
_CRASHES_IN_COMPANY = 2
"""A request that has seen this many workers die may be the cause. It gets a last try, apart from the other suspects."""


class Version:
    def __init__(self, name: str, source: Candidate, metrics: Metrics) -> None:
        self.source, self.number, self.settings = source, source.number, source.settings
        self.shown_number = source.number or "1"
        """To clients, a model that has no versions is its own first one."""
        self.title = f"{name} version {source.number}" if source.number else name
        self.statistics, self.started = Statistics(name, metrics), int(time.time())
        self.workers: list[WorkerProcess] = []
        self.in_use: dict[Request, Built] = {}
        self._guessed: dict[Request, Built] = {}
        self.is_stale = False
        """Whether a worker could not be started again because its files are no longer those that it had read."""
        self._name, self._metrics = name, metrics
        self._facts = {"model": name, "version": source.number}
        self._keepers: list[asyncio.Task[None]] = []
        self._problem = ""
        self._changed = asyncio.Event()
        self._last_try = asyncio.Lock()
        self._users = 0
        self._is_retired = False
        metrics.compiles.labels(name)
        metrics.cache_hits.labels(name)
        metrics.guesses.labels(name)

    @property
    def loaded(self) -> list[Loaded]:
        return [worker.loaded for worker in self.workers]

    @property
    def is_up(self) -> bool:
        return any(worker.is_up for worker in self.workers)

    async def start(self, in_use: Iterable[Built]) -> None:
        """One device after another, so that each finds in the cache what the ones before have made."""
        try:
            for device in self.settings.devices:
                self.workers.append(await self._started(device, list(in_use), is_restart=False))
        except BaseException:
            self.stop()
            raise
        self._keepers = [asyncio.create_task(self._keep_running(index)) for index in range(len(self.workers))]

    async def _started(self, device: str | None, in_use: Sequence[Built], is_restart: bool) -> WorkerProcess:
        worker = WorkerProcess(
            Load(self._name, self.source.path, self.settings, device, in_use, is_restart), self._built
        )
        await worker.start()
        return worker

    def _built(self, built: Built, is_warm: bool) -> None:
        if built.is_guess:
            self._guessed[built.request] = built
            self._metrics.guesses.labels(self._name).inc()
        else:
            self._use(built)
            if is_warm:
                (self._metrics.cache_hits if built.was_stored else self._metrics.compiles).labels(self._name).inc()
        kind, verb = ("cache_hit", "read an executable") if built.was_stored else ("compile", "compiled")
        stack = f", {built.request.stacked} at a time," if built.request.stacked else ""
        message = f"{self.title}: {verb} for [{listed(map(list, built.shapes), 8)}]{stack} in {built.seconds:.2f} s"
        message += ", while idle" * built.is_guess
        logs.event(kind, message, logging.INFO, shapes=built.shapes, seconds=round(built.seconds, 3), **self._facts)

    def _use(self, built: Built) -> None:
        """A worker finds out by itself what the steps of sequences need."""
        if not (built.request.state or built.request.skipped):
            self.in_use = dict([*self.in_use.items(), (built.request, built)][-_MOST_IN_USE:])

    async def _keep_running(self, index: int) -> None:
        while True:
            worker = self.workers[index]
            ending = await asyncio.shield(worker.ending)
            self._metrics.restarts.labels(self._name, "stopped" if worker.stopped_for else "died").inc()
            self._log_failure(f"its worker on {worker.device} {ending}")
            await self._restart(index)
            self._changed.set()
            if self.workers[index] is worker:
                return

    async def _restart(self, index: int) -> None:
        pause, device = 0.0, self.workers[index].device
        while self.source.is_unchanged():
            try:
                worker = await self._started(device, list(self.in_use.values()), is_restart=True)
            except LoadFailure as error:
                self._log_failure(f"its worker on {device} cannot be started again: {error}")
                # Requests wait through a first accident, and are refused after that.
                self._problem = str(error) if pause > 1 or not error.may_pass else ""
                self._changed.set()
                await asyncio.sleep(pause := min(2 * pause + 0.2, _LONGEST_PAUSE))
                continue
            if self.source.is_unchanged():
                self.workers[index], self._problem = worker, ""
                logs.event("load", f"{self.title} is ready again on {device}", logging.INFO, **self._facts)
                return
            worker.kill("its files have changed")
        self.is_stale, self._problem = True, "its files have changed, and it is being loaded anew"
        self._log_failure(self._problem)

    def _log_failure(self, message: str) -> None:
        logs.event("failure", f"{self.title}: {message}", logging.ERROR, **self._facts)

    async def free_worker(self, avoid: Sequence[WorkerProcess] = ()) -> WorkerProcess:
        """The one with the fewest requests and mentions in `avoid`. This waits for a restart."""
        while not self.is_up:
            if self._problem:
                raise Refusal(503, f"the model {self.title} is not ready: {self._problem}")
            self._changed.clear()
            await self._changed.wait()
        up = [worker for worker in self.workers if worker.is_up]
        return min(up, key=lambda worker: worker.in_flight + avoid.count(worker))

    async def infer(self, inference: Inference) -> Answer:
        return await self._retried(lambda worker: self.ask(worker, inference, None))

    async def embed(self, texts: Sequence[object]) -> Answer:
        async def ask(worker: WorkerProcess) -> Answer:
            return self._noted(await worker.embed(texts), worker)

        return await self._retried(ask)

    async def generate(self, prompt: object, sampling: Sampling, on_piece: OnPiece | None) -> Generated:
        has_begun = False

        async def relay(text: str) -> None:
            nonlocal has_begun
            assert on_piece is not None
            has_begun = True
            await on_piece(text)

        async def ask(worker: WorkerProcess) -> Generated:
            try:
                text = await worker.generate(prompt, sampling, on_piece and relay)
            except WorkerGone:
                if has_begun:
                    raise Refusal(500, "the model's process ended in the middle of this text") from None
                raise
            self.statistics.add_text(text, worker.device)
            return text

        return await self._retried(ask)

    async def _retried(self, ask: Callable[[WorkerProcess], Awaitable[_T]]) -> _T:
        """A call has no effects, so a request whose worker ends is sent again."""
        crashes = 0
        with self.counted():
            while crashes <= _CRASHES_IN_COMPANY:
                async with self._last_try if crashes == _CRASHES_IN_COMPANY else contextlib.nullcontext():
                    worker = await self.free_worker()
                    try:
                        return await ask(worker)
                    except WorkerGone:
                        crashes += not worker.stopped_for
            raise Refusal(500, f"the model's process died {crashes} times while it had this request")

    async def ask(self, worker: WorkerProcess, inference: Inference, step: Step | None) -> Answer:
        return self._noted(await worker.infer(inference, step), worker)

    def _noted(self, answer: Answer, worker: WorkerProcess) -> Answer:
        if answer.timing.guess in self._guessed:
            self._use(self._guessed.pop(answer.timing.guess))
        self.statistics.add_answer(answer.timing, worker.device)
        return answer

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        """For the time of one request."""
        start, outcome = time.perf_counter(), "fail"
        self.hold()
        try:
            yield
            outcome = "success"
        finally:
            self.statistics.add(outcome, time.perf_counter() - start)
            self.release()

    def hold(self) -> None:
        """A retired version runs on until each request and sequence that holds it has released it."""
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if self._is_retired and not self._users:
            self.stop()

    def retire(self) -> None:
        self._is_retired = True
        if not self._users:
            self.stop()

    def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        for worker in self.workers:
            worker.kill("it is no longer served")
        self._problem = "it is no longer served"
        self._changed.set()
