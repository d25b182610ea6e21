"""An inference request over HTTP. It is plain ASGI, since a framework would take longer than a small model."""

import asyncio
import contextlib
import io
import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import NamedTuple

from starlette.types import Receive, Scope, Send

from callmodule._server.admission import BODY_SECONDS, check_body, too_slow
from callmodule._server.inference import Inference
from callmodule._server.memory import Share
from callmodule._server.models.sequences import Caller
from callmodule._server.ordering import Place
from callmodule._server.refusals import CLIENT_GONE, Refusal, message_of, status_of
from callmodule._server.service import Service
from callmodule._server.transports import json_bodies
from callmodule._server.transports.connections import CONNECTION, Connection
from callmodule._server.transports.json_bodies import Parts
from callmodule._server.transports.offloading import ANY_SIZE, offloaded
from callmodule._server.transports.skimming import Skimmer
from callmodule._server.visits import Visit

ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_SKIM_SECONDS = 2
"""How long a body that is refused anyway is searched for its sequence."""
_WRITE_BYTES = 256 << 10
_HEADER_LENGTH = "inference-header-content-length"
_COPIES_AS_TEXT = 4
"""A result and its digits take about so many times its size."""


class _Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    parts: Parts


class Exchange:
    """One request and its response."""

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self._service, self._receive = service, receive
        self._connection: Connection = scope[CONNECTION]
        self._headers = headers_of(scope)
        self._encoding = self._headers.get("content-encoding", "identity").lower()
        self._place = Place(service.line, Caller(client_of(scope)), self._connection.reserved)
        self._share = Share(service.memory)

    async def serve(self, name: str, number: str | None, send: Send) -> None:
        try:
            try:
                async with self._place:
                    response = await self._visit(name, number)
            except Exception as error:
                headers = {"content-type": "application/json", **ERROR_HEADERS.get(status_of(error), {})}
                response = _Response(status_of(error), headers, [json.dumps({"error": message_of(error)}).encode()])
            self._share.count(sum(map(len, response.parts)))
            await _write(response, send)
        finally:
            self._share.release()

    async def _visit(self, name: str, number: str | None) -> _Response:
        place, chunks = self._place, None
        authorization = self._headers.get("authorization", "")
        try:
            with self._service.visit(authorization, place.caller.host, name, number, place, self._share) as visit:
                chunks = self._skimmed() if place.is_in_line else arriving(self._receive)
                check_body(int(self._headers.get("content-length", 0)), visit.settings.max_body)
                body = [await read_body(chunks, visit.settings.max_body, self._share.hold)]
                with visit.queued(), self._connection.unless_gone():
                    return await self._answer(visit, body)
        except Refusal:
            if place.is_in_line:
                await _pass_over(chunks or self._skimmed())
            raise

    async def _skimmed(self) -> AsyncIterator[bytes]:
        """The body's chunks, which also tell the place which sequence it is of."""
        is_compressed = self._encoding != "identity"
        skimmer = Skimmer(is_compressed)
        async for chunk in arriving(self._receive):
            if is_compressed and chunk:
                await asyncio.to_thread(skimmer.feed, chunk)
            else:
                skimmer.feed(chunk)
            self._place.glimpse(skimmer.step)
            yield chunk
        self._place.is_uploading, self._place.is_legible = False, skimmer.is_whole

    async def _answer(self, visit: Visit, body: list[bytes]) -> _Response:
        """The body is taken out of its list, so that it is freed once it is parsed."""
        length, is_plain = self._headers.get(_HEADER_LENGTH), self._encoding == "identity"
        only_inputs = visit.needed_inputs() if length == "0" else None

        def decode() -> tuple[int, Inference, Mapping[str | None, bool]]:
            plain = (
                body.pop() if is_plain else json_bodies.decompress(body.pop(), self._encoding, visit.settings.max_body)
            )
            if only_inputs is not None:
                return len(plain), *json_bodies.decode_raw(plain, only_inputs)
            return len(plain), *json_bodies.decode(plain, length)

        size, inference, as_binary = await offloaded(len(body[0]) if is_plain else ANY_SIZE, decode)
        self._share.hold(size)
        is_binary = all(map(as_binary.get, inference.outputs)) if inference.outputs else as_binary[None]
        head, results = await visit.infer(inference, 1 if is_binary else _COPIES_AS_TEXT)
        size = sum(array.nbytes for array in results.values())
        parts, json_length = await offloaded(size, json_bodies.encode, head, results, as_binary)
        headers = {"content-type": "application/json"}
        if json_length is not None:
            headers = {"content-type": "application/octet-stream", _HEADER_LENGTH: str(json_length)}
        # Most HTTP libraries accept several encodings by default. One alone is a client's real wish.
        if (accepted := self._headers.get("accept-encoding", "")) in ("gzip", "deflate"):
            parts = await offloaded(size, json_bodies.compress, parts, accepted)
            headers["content-encoding"] = accepted
        return _Response(200, headers, parts)


def headers_of(scope: Scope) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(scope["headers"])}


def client_of(scope: Scope) -> str:
    return str(scope["client"][0]) if scope.get("client") else ""


async def arriving(receive: Receive) -> AsyncIterator[bytes]:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Refusal(CLIENT_GONE, "the client has gone")
        yield message["body"]
        if not message["more_body"]:
            return


async def read_body(chunks: AsyncIterator[bytes], limit: int, hold: Callable[[int], None]) -> bytes:
    # Closing it frees a refused body at once, though the error still refers to this frame.
    with io.BytesIO() as body:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in chunks:
                    check_body(size := body.tell() + len(chunk), limit)
                    hold(size)
                    body.write(chunk)
        except TimeoutError:
            raise too_slow() from None
        return body.getvalue()


async def _pass_over(chunks: AsyncIterator[bytes]) -> None:
    with contextlib.suppress(TimeoutError, Refusal):
        async with asyncio.timeout(_SKIM_SECONDS):
            async for _ in chunks:
                pass


async def _write(response: _Response, send: Send) -> None:
    """A large body is never copied whole, and other connections get their turns while it is written."""
    headers = {**response.headers, "content-length": str(sum(map(len, response.parts)))}
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": response.status, "headers": encoded})
    pending = bytearray()
    for part in response.parts:
        for start in range(0, len(part), _WRITE_BYTES):
            pending += part[start : start + _WRITE_BYTES]
            if len(pending) >= _WRITE_BYTES:
                await send({"type": "http.response.body", "body": bytes(pending), "more_body": True})
                pending.clear()
                await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": bytes(pending)})
