"""What the server and a worker say to each other, and the socket that carries it."""

import asyncio
import pickle
import socket
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from callmodule._core.dtypes import Array
from callmodule._core.program import Request
from callmodule._core.sampling import Sampling, Usage
from callmodule._core.signature import Shape, Spec
from callmodule._server.settings import ModelSettings


class Built(NamedTuple):
    """From the worker, for each executable that it compiles or reads from a store."""

    request: Request
    shapes: tuple[Shape, ...]
    """Of the inputs that clients send."""
    seconds: float
    was_stored: bool
    is_guess: bool
    """Whether no request has needed it yet."""


class Load(NamedTuple):
    """The first message to a worker. It answers with `Loaded` or a `Failure`."""

    name: str
    path: Path
    settings: ModelSettings
    device: str | None
    in_use: Sequence[Built]
    """What the traffic has needed so far."""
    is_restart: bool


class Loaded(NamedTuple):
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    platform: str
    device_kind: str
    merged_along: str
    optional: frozenset[str]
    """The inputs that a request may leave out."""
    unknown: frozenset[tuple[str, str]]
    """The names that this model does not have, each with the setting that holds it."""
    context: int
    """How many tokens a text may have. 0 if the model takes no text."""


class Step(NamedTuple):
    """A request's place in a sequence."""

    sequence: int | str
    is_start: bool
    is_end: bool


class Infer(NamedTuple):
    """The worker answers with `Answer` or `Failure`."""

    id: int
    inputs: Mapping[str, Array]
    outputs: Sequence[str]
    """Empty for all of them."""
    step: Step | None


class Generate(NamedTuple):
    """The worker answers with each `Piece` if it `is_streamed`, and then with `Generated` or `Failure`."""

    id: int
    prompt: object
    sampling: Sampling
    is_streamed: bool


class Embed(NamedTuple):
    """The worker answers with a `Failure`, or an `Answer` that has the `vectors` and the count of `tokens`."""

    id: int
    texts: Sequence[object]


class Large(NamedTuple):
    """From the worker: a request's results will take so many bytes. It waits for `Proceed` or `Cancel`."""

    id: int
    size: int


class Proceed(NamedTuple):
    id: int


class Guess(NamedTuple):
    """The server is idle, so the worker may compile one likely shape. It answers with `Guessed`."""

    id: int


class Guessed(NamedTuple):
    id: int
    may_have_more: bool


class Cancel(NamedTuple):
    id: int


class Forget(NamedTuple):
    sequence: int | str


class Timing(NamedTuple):
    queued: float
    """Seconds until the call began, with any compile."""
    computing: float
    merged: int
    """How many requests shared the call."""
    is_first: bool
    """True for one request of each call."""
    guess: Request | None = None
    """That of the executable, if it was compiled while idle and this is its first call."""


class Answer(NamedTuple):
    id: int
    results: Mapping[str, Array]
    timing: Timing


class Piece(NamedTuple):
    id: int
    text: str


class Generated(NamedTuple):
    id: int
    text: str
    """What no `Piece` has carried."""
    usage: Usage
    timing: Timing
    steps: Mapping[int, int]
    """Of all the worker's texts since its last such message: how many steps there were, by their count of texts."""


class Failure(NamedTuple):
    id: int
    status: int
    message: str


class Stuck(NamedTuple):
    """From the worker: a call goes on that nobody waits for. Only killing the process stops it."""


class Channel:
    """Arrays go beside the pickle, so they are copied only into the socket and out of it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, connection: socket.socket) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=1 << 20))

    def send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < 1 << 16:
                return True
            buffers.append(buffer)
            return False

        head = pickle.dumps(message, 5, buffer_callback=is_inline)
        sizes = [len(head), *(buffer.raw().nbytes for buffer in buffers)]
        parts: list[bytes | memoryview] = [struct.pack(f"<{len(sizes) + 1}Q", len(sizes), *sizes) + head]
        for part in parts + [buffer.raw() for buffer in buffers]:
            if not self._writer.is_closing():
                self._writer.write(part)

    async def receive(self) -> Any:
        """None once the other side has gone."""
        try:
            (count,) = struct.unpack("<Q", await self._reader.readexactly(8))
            sizes = struct.unpack(f"<{count}Q", await self._reader.readexactly(8 * count))
            head, *buffers = [await self._reader.readexactly(size) for size in sizes]
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return pickle.loads(head, buffers=buffers)

    def close(self) -> None:
        self._writer.transport.abort()
