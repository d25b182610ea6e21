"""The HTTP routes."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from callmodule._server import descriptions
from callmodule._server.admission import BODY_SECONDS, check_body, too_slow
from callmodule._server.inference import Inference
from callmodule._server.models.sequences import Caller
from callmodule._server.ordering import Place
from callmodule._server.refusals import CLIENT_GONE, Refusal, message_of, status_of
from callmodule._server.service import Service, Visit
from callmodule._server.transports import json_bodies, json_numbers
from callmodule._server.transports.connections import RESERVED
from callmodule._server.transports.json_bodies import Parts
from callmodule._server.transports.offloading import ANY_SIZE, offloaded
from callmodule._server.transports.skimming import Skimmer

_SKIM_SECONDS = 2
"""How long a body that is refused anyway is searched for its sequence."""
_WRITE_BYTES = 256 << 10
_HEADER_LENGTH = "Inference-Header-Content-Length"


def _json(body: Any, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


def _error(error: Exception) -> Response:
    return _json({"error": message_of(error)}, status_of(error))


class _InParts(Response):
    """A large body is never copied whole, and other connections get their turns while it is written."""

    def __init__(self, parts: Parts, headers: Mapping[str, str], media_type: str) -> None:
        size = sum(map(len, parts))
        super().__init__(None, 200, {**headers, "Content-Length": str(size)}, media_type)
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        pending = bytearray()
        for part in self._parts:
            for start in range(0, len(part), _WRITE_BYTES):
                pending += part[start : start + _WRITE_BYTES]
                if len(pending) >= _WRITE_BYTES:
                    await send({"type": "http.response.body", "body": bytes(pending), "more_body": True})
                    pending.clear()
                    await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": bytes(pending)})


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def live(self, request: Request) -> Response:
        return _json({"live": True})

    async def ready(self, request: Request) -> Response:
        if self._service.models.is_ready:
            return _json({"live": True, "ready": True})
        return _json({"live": True, "ready": False, "error": "the models are warming up"}, 503)

    def guarded(self, answer: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            try:
                with self._service.authorized(request.headers.get("authorization", ""), _client_of(request)):
                    return await answer(request)
            except Exception as error:
                return _error(error)

        return route

    async def server(self, request: Request) -> Response:
        return _json(descriptions.server())

    async def metrics(self, request: Request) -> Response:
        return Response(self._service.metrics(), media_type=CONTENT_TYPE_LATEST)

    async def index(self, request: Request) -> Response:
        asked = json_numbers.loads(await _body(request, request.stream(), 4096, lambda _: None) or b"{}")
        only_ready = isinstance(asked, dict) and asked.get("ready") is True
        return _json(descriptions.index(self._service.models, only_ready))

    async def model_ready(self, request: Request) -> Response:
        name, number = _model_of(request)
        if not self._service.models.named(name).is_ready(number):
            return _json({"name": name, "ready": False, "error": f"the model {name} is not ready"}, 503)
        return _json({"name": name, "ready": True})

    async def model(self, request: Request) -> Response:
        name, number = _model_of(request)
        # Triton's route for all the statistics has this form, and a model may have that name.
        if (name, number) == ("stats", None) and name not in self._service.models.served:
            return _json(descriptions.statistics(self._service.models, None, None))
        return _json(descriptions.metadata(self._service.models.named(name), number))

    async def config(self, request: Request) -> Response:
        name, number = _model_of(request)
        return _json(descriptions.config(self._service.models.named(name), number))

    async def statistics(self, request: Request) -> Response:
        return _json(descriptions.statistics(self._service.models, *_model_of(request)))

    async def infer(self, request: Request) -> Response:
        try:
            async with Place(self._service.line, Caller(_client_of(request)), request.scope.get(RESERVED)) as place:
                return await self._infer(request, place)
        except Exception as error:
            return _error(error)

    async def _infer(self, request: Request, place: Place) -> Response:
        authorization, chunks = request.headers.get("authorization", ""), None
        try:
            with self._service.visit(authorization, place.caller.host, *_model_of(request), place) as visit:
                chunks = _skimmed(request, place) if place.is_in_line else request.stream()
                body = [await _body(request, chunks, visit.settings.max_body, visit.hold)]
                with visit.queued():
                    return await _unless_gone(request, _answer(request, visit, body))
        except Refusal:
            if place.is_in_line:
                await _pass_over(chunks or _skimmed(request, place))
            raise


async def _skimmed(request: Request, place: Place) -> AsyncIterator[bytes]:
    """The body's chunks, which also tell the place which sequence it is of."""
    is_compressed = _encoding_of(request) != "identity"
    skimmer = Skimmer(is_compressed)
    async for chunk in request.stream():
        if is_compressed and chunk:
            await asyncio.to_thread(skimmer.feed, chunk)
        else:
            skimmer.feed(chunk)
        place.glimpse(skimmer.step)
        yield chunk
    place.is_uploading, place.is_legible = False, skimmer.is_whole


async def _pass_over(chunks: AsyncIterator[bytes]) -> None:
    with contextlib.suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(_SKIM_SECONDS):
            async for _ in chunks:
                pass


def _encoding_of(request: Request) -> str:
    return request.headers.get("content-encoding", "identity").lower()


async def _answer(request: Request, visit: Visit, body: list[bytes]) -> Response:
    """The body is taken out of its list, so that it is freed once it is parsed."""
    encoding = _encoding_of(request)

    def decode() -> tuple[Inference, Mapping[str | None, bool]]:
        limit = visit.settings.max_body
        plain = body.pop() if encoding == "identity" else json_bodies.decompress(body.pop(), encoding, limit)
        return json_bodies.decode(plain, request.headers.get(_HEADER_LENGTH))

    inference, as_binary = await offloaded(len(body[0]) if encoding == "identity" else ANY_SIZE, decode)
    head, results = await visit.infer(inference)
    size = sum(array.nbytes for array in results.values())
    parts, length = await offloaded(size, json_bodies.encode, head, results, as_binary)
    headers = {} if length is None else {_HEADER_LENGTH: str(length)}
    # Most HTTP libraries accept several encodings by default. One alone is a client's real wish.
    if (accepted := request.headers.get("accept-encoding", "")) in ("gzip", "deflate"):
        parts = await offloaded(size, json_bodies.compress, parts, accepted)
        headers["Content-Encoding"] = accepted
    return _InParts(parts, headers, "application/json" if length is None else "application/octet-stream")


async def _body(request: Request, arriving: AsyncIterator[bytes], limit: int, hold: Callable[[int], None]) -> bytes:
    chunks, size = [], 0
    check_body(int(request.headers.get("content-length", 0)), limit)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in arriving:
                chunks.append(chunk)
                size += len(chunk)
                check_body(size, limit)
                hold(size)
    except TimeoutError:
        raise too_slow() from None
    except ClientDisconnect:
        raise Refusal(CLIENT_GONE, "the client has gone") from None
    return b"".join(chunks)


async def _unless_gone(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """After the body, the only message that can come is that the client has gone."""
    answer, gone = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise Refusal(CLIENT_GONE, "the client has gone")
        return answer.result()
    finally:
        answer.cancel()
        gone.cancel()
        del answer  # Its error refers to this frame. That cycle would keep the request's memory.


def _model_of(request: Request) -> tuple[str, str | None]:
    """The name and the version in the path."""
    return request.path_params["name"], request.path_params.get("version")


def _client_of(request: Request) -> str:
    return request.client.host if request.client else ""


def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _json({"error": error.detail}, error.status_code)


def create(service: Service) -> Starlette:
    routes = _Routes(service)
    reads = {"/v2": routes.server, "/v2/": routes.server, "/metrics": routes.metrics}
    table = []
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        table.append(Route(f"{model}/infer", routes.infer, methods=["POST"]))
        reads |= {model: routes.model, f"{model}/ready": routes.model_ready}
        reads |= {f"{model}/config": routes.config, f"{model}/stats": routes.statistics}
    table += [Route("/v2/health/live", routes.live), Route("/v2/health/ready", routes.ready)]
    table += [Route(path, routes.guarded(handler)) for path, handler in reads.items()]
    table.append(Route("/v2/repository/index", routes.guarded(routes.index), methods=["POST"]))
    return Starlette(routes=table, exception_handlers={HTTPException: _no_route})
