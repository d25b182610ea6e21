"""One worker, as the server sees it."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from callmodule._core.resident import resident_bytes
from callmodule._core.sampling import Sampling
from callmodule._server import logs
from callmodule._server.inference import Inference
from callmodule._server.messages import (
    Answer,
    Built,
    Cancel,
    Channel,
    Embed,
    Failure,
    Forget,
    Generate,
    Generated,
    Guess,
    Infer,
    Large,
    Load,
    Loaded,
    Piece,
    Proceed,
    Step,
    Stuck,
)
from callmodule._server.refusals import Refusal
from callmodule.errors import CallModuleError

_T = TypeVar("_T")
OnPiece: TypeAlias = Callable[[str], Awaitable[None]]
_START = "import sys; sys.path[:] = sys.argv[2:]; from callmodule._server.worker.main import main; main()"
_SILENT_SECONDS = 30
"""A worker that has not confirmed a cancellation by then is frozen."""


class WorkerGone(Exception):
    pass


class LoadFailure(CallModuleError):
    def __init__(self, message: str, *, is_crash: bool = False, may_pass: bool = False) -> None:
        super().__init__(message)
        self.is_crash = is_crash
        self.may_pass = may_pass
        """Whether the cause lay outside the model, as when the system killed the process for memory."""


class WorkerProcess:
    def __init__(self, load: Load, on_built: Callable[[Built, bool], None]) -> None:
        """`on_built` also learns whether warm-up is over."""
        self.device = load.device
        self.is_up = False
        self.stopped_for = ""
        """Why we killed it. Empty if we have not."""
        self.may_guess = not load.is_restart
        """Whether it may know of a likely shape to compile. After a crash it does not try, as that may be the cause."""
        self._load, self._on_built = load, on_built
        self._ids = itertools.count(1)
        self._pending: dict[int, asyncio.Queue[Any]] = {}
        self._last_heard = 0.0
        self._process: asyncio.subprocess.Process | None = None

    @property
    def in_flight(self) -> int:
        return len(self._pending)

    async def start(self) -> None:
        try:
            await self._spawn()
            self._channel.send(self._load)
            self.loaded = await self._until_loaded()
        except BaseException as error:
            self.kill("it did not load")
            if isinstance(error, OSError):
                raise LoadFailure(f"its process cannot be started: {error}", may_pass=True) from None
            raise
        self.is_up = True
        self.device = self.device or self.loaded.platform
        self.ending = asyncio.create_task(self._listen())
        """It gives the words for how the process ended."""

    async def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._channel = await Channel.over(ours)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _START, self._load.name, *sys.path),
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                close_fds=False,  # A model's path may name a descriptor that the server was given.
                start_new_session=True,
                # Several workers share a GPU, so none may take most of its memory at its start.
                env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ},
            )
        self._relaying = asyncio.create_task(self._relay(self._process))

    async def _until_loaded(self) -> Loaded:
        limit = self._load.settings.load_timeout
        while True:
            try:
                message = await asyncio.wait_for(self._channel.receive(), limit)
            except TimeoutError:
                raise LoadFailure(f"its load made no progress within the limit of {limit:g} s", is_crash=True) from None
            match message:
                case Built():
                    self._on_built(message, False)
                case Loaded():
                    return message
                case Failure():
                    raise LoadFailure(message.message, is_crash=message.status == 500)
                case _:
                    status = await self._status()
                    words = f"its process {_in_words(status)} while it loaded"
                    raise LoadFailure(words, is_crash=True, may_pass=status == -signal.SIGKILL)

    async def _relay(self, process: asyncio.subprocess.Process) -> None:
        """Its warnings and whatever XLA prints become lines of our log."""
        assert process.stdout is not None
        while not process.stdout.at_eof():
            with contextlib.suppress(ValueError):  # The line is too long.
                if line := (await process.stdout.readline()).decode(errors="backslashreplace").rstrip():
                    logs.warning(f"{self._load.name}: {line}", model=self._load.name)
        await process.wait()

    async def _listen(self) -> str:
        try:
            while (message := await self._channel.receive()) is not None:
                self._last_heard = time.monotonic()
                match message:
                    case Built():
                        self._on_built(message, True)
                    case Stuck():
                        self.kill("a call went on after its clients had gone or timed out")
                    case _ if message.id in self._pending:
                        self._pending[message.id].put_nowait(message)
                message = None
        except MemoryError:
            self.kill("there was no memory for its answer")
        self.is_up = False
        for replies in self._pending.values():
            replies.put_nowait(None)
        status = await self._status()
        return f"was stopped, since {self.stopped_for}" if self.stopped_for else _in_words(status)

    async def _status(self) -> int:
        assert self._process is not None
        self._channel.close()
        return await self._process.wait()

    async def infer(self, inference: Inference, step: Step | None) -> Answer:
        with self._request() as id_:
            reply = await self._ask(Infer(id_, inference.inputs, inference.outputs, step))
            if isinstance(reply, Large):
                if inference.make_room:
                    await inference.make_room(reply.size)
                reply = await self._ask(Proceed(id_))
        return self._answer(reply, Answer)

    async def embed(self, texts: Sequence[object]) -> Answer:
        with self._request() as id_:
            reply = await self._ask(Embed(id_, texts))
        return self._answer(reply, Answer)

    async def generate(self, prompt: object, sampling: Sampling, on_piece: OnPiece | None) -> Generated:
        with self._request() as id_:
            reply = await self._ask(Generate(id_, prompt, sampling, on_piece is not None))
            while on_piece is not None and isinstance(reply, Piece):
                await on_piece(reply.text)
                reply = await self._reply(id_)
        return self._answer(reply, Generated)

    async def guess(self) -> None:
        self.may_guess = False
        with contextlib.suppress(WorkerGone), self._request() as id_:
            if (await self._ask(Guess(id_))).may_have_more:
                self.may_guess = True

    @contextlib.contextmanager
    def _request(self) -> Iterator[int]:
        """A new id, whose replies are kept while the block runs. If the block is given up, so is the request."""
        self._pending[id_ := next(self._ids)] = asyncio.Queue()
        try:
            yield id_
        except (asyncio.CancelledError, Refusal):
            self._channel.send(Cancel(id_))
            asyncio.get_running_loop().call_later(_SILENT_SECONDS, self._kill_if_silent, time.monotonic())
            raise
        except MemoryError:
            self.kill("there was no memory to send it a request")
            raise
        finally:
            del self._pending[id_]

    async def _ask(self, message: Infer | Embed | Generate | Proceed | Guess) -> Any:
        if not self.is_up:
            raise WorkerGone
        self._channel.send(message)
        return await self._reply(message.id)

    async def _reply(self, id_: int) -> Any:
        if (reply := await self._pending[id_].get()) is None:
            raise WorkerGone
        return reply

    def _answer(self, reply: object, kind: type[_T]) -> _T:
        if isinstance(reply, Failure):
            raise Refusal(reply.status, reply.message)
        assert isinstance(reply, kind)
        self.may_guess = not self._load.is_restart
        return reply

    def forget(self, sequence: int | str) -> None:
        self._channel.send(Forget(sequence))

    def _kill_if_silent(self, since: float) -> None:
        if self.is_up and self._last_heard < since:
            self.kill(f"it gave no sign of life for {_SILENT_SECONDS} s")

    def kill(self, why: str) -> None:
        self.is_up, self.stopped_for = False, self.stopped_for or why
        if self._process is not None:
            self._channel.close()
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._process.pid, signal.SIGKILL)

    def resident_bytes(self) -> int:
        assert self._process is not None
        return resident_bytes(self._process.pid)


def _in_words(status: int) -> str:
    return (
        f"exited with the status {status}" if status >= 0 else f"died of signal {-status} ({signal.strsignal(-status)})"
    )
