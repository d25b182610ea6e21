"""The worker's process. Its standard input is a socket to the server, and it ends when that closes."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import socket
import sys
import traceback
import warnings
from pathlib import Path

import uvloop

from callmodule._server.messages import (
    Answer,
    Cancel,
    Channel,
    Embed,
    Failure,
    Forget,
    Generate,
    Guess,
    Guessed,
    Infer,
    Large,
    Load,
    Piece,
    Proceed,
    Stuck,
)
from callmodule._server.refusals import CLIENT_GONE, message_of, status_of
from callmodule._server.worker.model import ServedModel
from callmodule.errors import CallModuleError


class _Worker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._permits: dict[int, asyncio.Event] = {}

    async def listen(self) -> None:
        while (message := await self._channel.receive()) is not None:
            match message:
                case Load():
                    self._loading = asyncio.create_task(self._load(message))
                case Infer() | Embed() | Generate():
                    self._tasks[message.id] = asyncio.create_task(self._answer(message))
                case Proceed():
                    self._permits[message.id].set()
                case Guess():
                    self._guessing = asyncio.create_task(self._guess(message))
                case Forget():
                    self._model.states.forget(message.sequence)
                case Cancel():
                    if task := self._tasks.pop(message.id, None):
                        task.cancel()
                    self._channel.send(Failure(message.id, CLIENT_GONE, "the client has gone"))
            del message

    async def _load(self, load: Load) -> None:
        loop = asyncio.get_running_loop()

        def tell(message: object) -> None:
            loop.call_soon_threadsafe(self._channel.send, message)

        try:
            self._model = await asyncio.to_thread(ServedModel, load, tell, lambda: self._channel.send(Stuck()))
            # A worker that takes another's place answers at once, unless it may run only what is warmed up.
            if is_early := load.is_restart and load.settings.max_compiles > 0:
                tell(self._model.description())
            await asyncio.to_thread(self._model.warm_up)
            if not is_early:
                tell(self._model.description())
        except Exception as error:
            is_refusal = isinstance(error, CallModuleError)
            tell(Failure(0, 400 if is_refusal else 500, str(error) if is_refusal else repr(error)))

    async def _answer(self, request: Infer | Embed | Generate) -> None:
        try:
            self._channel.send(await self._reply_to(request))
        except Exception as error:
            if not isinstance(error, CallModuleError):
                traceback.print_exception(error)
            self._channel.send(Failure(request.id, status_of(error), message_of(error)))
        finally:
            self._tasks.pop(request.id, None)
            self._permits.pop(request.id, None)

    async def _reply_to(self, request: Infer | Embed | Generate) -> object:
        if isinstance(request, Generate):
            return await self._model.generate(request, lambda text: self._channel.send(Piece(request.id, text)))
        if isinstance(request, Embed):
            return Answer(request.id, *await self._model.embed(request.texts))
        return Answer(request.id, *await self._model.infer(request, functools.partial(self._announce, request.id)))

    async def _announce(self, id_: int, size: int) -> None:
        self._permits[id_] = asyncio.Event()
        self._channel.send(Large(id_, size))
        await self._permits[id_].wait()

    async def _guess(self, asked: Guess) -> None:
        may_have_more = False
        try:
            may_have_more = await self._model.guess()
        finally:
            self._channel.send(Guessed(asked.id, may_have_more))


async def _run() -> None:
    try:
        await _Worker(await Channel.over(socket.socket(fileno=0))).listen()
    except Exception:
        traceback.print_exc()
    # A compile or an endless call in another thread would keep the interpreter from ending.
    os._exit(1)


def main() -> None:
    # A service manager signals every process, and the server needs us to finish its requests.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    # If memory runs out, Linux should kill a worker and not the server.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    logging.basicConfig(format="%(message)s")
    warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
    uvloop.run(_run())
