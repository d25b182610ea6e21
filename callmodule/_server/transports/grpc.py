"""The gRPC calls."""

import asyncio
import functools
import urllib.parse
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from callmodule._formats.protos import Message
from callmodule._server import descriptions
from callmodule._server.admission import BODY_SECONDS, too_slow
from callmodule._server.models.sequences import Caller
from callmodule._server.ordering import Place
from callmodule._server.refusals import CLIENT_GONE, Refusal, message_of, status_of
from callmodule._server.service import Service
from callmodule._server.settings import Settings
from callmodule._server.transports import grpc_messages
from callmodule._server.transports.connections import IDLE_SECONDS
from callmodule._server.transports.grpc_messages import CLASSES
from callmodule._server.transports.offloading import offloaded
from callmodule.errors import CallModuleError

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_IDLE_CHANNEL_SECONDS = 300
_LONGEST_DETAILS = 2000
"""They travel in a header, and clients refuse large ones."""
_MOST_READ_AHEAD, _READ_AHEAD_BYTES = 256, 16 << 20
"""A stream's steps are read before their turn, so that one that comes by another way cannot pass them."""


@dataclass
class _Arrival:
    place: Place
    size: int = 0
    request: Message = None
    error: Exception | None = None
    """Why there is no request."""


class _Calls:
    def __init__(self, service: Service) -> None:
        self._service, self._models = service, service.models

    def handlers(self) -> dict[str, Any]:
        reads: dict[str, tuple[str, Callable[[Message], Message]]] = {
            "ServerMetadata": ("Model", lambda _: CLASSES["ServerMetadata"](**descriptions.server())),
            "ModelReady": ("Model", self._model_ready),
            "ModelMetadata": ("Model", self._metadata),
            "ModelConfig": ("Model", self._config),
            "ModelStatistics": ("Model", self._statistics),
            "RepositoryIndex": ("IndexRequest", self._index),
        }
        calls: dict[str, Any] = {name: functools.partial(self._read, *how) for name, how in reads.items()}
        calls |= {"ServerLive": self._live, "ServerReady": self._ready}
        handlers = {name: grpc.unary_unary_rpc_method_handler(_with_status(call)) for name, call in calls.items()}
        # On the wire this is a unary call. As a stream, it reaches us when it begins, and also if it is too large.
        handlers["ModelInfer"] = grpc.stream_unary_rpc_method_handler(_with_status(self._infer))
        return handlers | {"ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream)}

    async def _live(self, data: bytes, context: Any) -> Any:
        return CLASSES["Flag"](value=True).SerializeToString()

    async def _ready(self, data: bytes, context: Any) -> Any:
        return CLASSES["Flag"](value=self._models.is_ready).SerializeToString()

    async def _read(self, kind: str, answer: Callable[[Message], Message], data: bytes, context: Any) -> Any:
        with self._service.authorized(*_credentials(context)):
            return answer(grpc_messages.parsed(kind, data)).SerializeToString()

    def _model_ready(self, asked: Message) -> Message:
        served = self._models.served.get(asked.name)
        is_known = served is not None and asked.version in ("", *(version.number for version in served.versions))
        return CLASSES["Flag"](value=is_known and self._models.named(asked.name).is_ready(asked.version or None))

    def _metadata(self, asked: Message) -> Message:
        found = descriptions.metadata(self._models.named(asked.name), asked.version or None)
        properties = [{"key": key, "value": value} for key, value in found.pop("parameters").items()]
        return CLASSES["ModelMetadata"](**found, properties=properties)

    def _config(self, asked: Message) -> Message:
        found = descriptions.config(self._models.named(asked.name), asked.version or None)
        for tensor in (*found["input"], *found["output"]):
            tensor["data_type"] = grpc_messages.TYPE_NUMBERS[tensor["data_type"]]
        return CLASSES["ConfigResponse"](config=found)

    def _statistics(self, asked: Message) -> Message:
        found = descriptions.statistics(self._models, asked.name or None, asked.version or None)
        return CLASSES["StatisticsResponse"](**found)

    def _index(self, asked: Message) -> Message:
        return CLASSES["IndexResponse"](models=descriptions.index(self._models, asked.ready))

    async def _infer(self, _: object, context: Any) -> bytes:
        credentials = _credentials(context)
        async with Place(self._service.line, Caller(_host_of(credentials[1]))) as place:
            with self._service.authorized(*credentials):
                place.join()
                arrival = await self._arrived(await _only_message(context), place)
            return await self._answer(arrival, credentials)

    async def _arrived(self, data: bytes, place: Place) -> _Arrival:
        place.is_uploading = False
        request = await offloaded(len(data), grpc_messages.parsed, "Request", data)
        served = self._models.served.get(request.model_name)
        if served is not None:
            place.go_to(served)
        place.identify(grpc_messages.step_of(request) if served and served.has_state else None)
        return _Arrival(place, len(data), request)

    async def _answer(self, arrival: _Arrival, credentials: tuple[str, str]) -> bytes:
        """The request is taken out of `arrival`, so that it is freed once it is decoded."""
        if arrival.error is not None:
            raise arrival.error
        request, arrival.request = arrival.request, None
        model = (request.model_name, request.model_version or None)
        with self._service.visit(*credentials, *model, arrival.place) as visit:
            visit.hold_body(arrival.size)
            with visit.queued():
                inference = await offloaded(arrival.size, grpc_messages.decode, request)
                del request
                head, results = await visit.infer(inference)
                size = sum(array.nbytes for array in results.values())
                return await offloaded(size, grpc_messages.encode, head, results)

    async def _stream(self, _: object, context: Any) -> None:
        """Its requests are answered one at a time."""
        caller, arrivals = Caller(_host_of(context.peer()), is_stream=True), asyncio.Queue[_Arrival | None]()
        reader, is_broken = asyncio.create_task(self._read_ahead(caller, context, arrivals)), True
        try:
            while arrival := await arrivals.get():
                await context.write(await self._streamed_answer(arrival, context))
                arrivals.task_done()
            is_broken = False
        finally:
            reader.cancel()
            await self._service.line.end_stream(caller, is_broken)

    async def _read_ahead(self, caller: Caller, context: Any, arrivals: "asyncio.Queue[_Arrival | None]") -> None:
        ahead, credentials = 0, _credentials(context)
        try:
            data = await context.read()
            if data is grpc.aio.EOF and self._service.admits(credentials[0]):
                Place(self._service.line, caller).join()  # Its first message may have been too large.
            while data is not grpc.aio.EOF:
                place = Place(self._service.line, caller)
                ahead = len(data) + (ahead if arrivals.qsize() else 0)
                try:
                    with self._service.authorized(*credentials):
                        place.join()
                        arrivals.put_nowait(await self._arrived(data, place))
                except Exception as error:
                    place.lose()
                    arrivals.put_nowait(_Arrival(place, error=error))
                del data
                if place.step is None or arrivals.qsize() >= _MOST_READ_AHEAD or ahead > _READ_AHEAD_BYTES:
                    await arrivals.join()
                data = await context.read()
        finally:
            arrivals.put_nowait(None)

    async def _streamed_answer(self, arrival: _Arrival, context: Any) -> Any:
        id_ = "" if arrival.error else arrival.request.id
        try:
            async with arrival.place:
                response = await self._answer(arrival, _credentials(context))
            return CLASSES["Streamed"](response=response).SerializeToString()
        except Exception as error:
            if status_of(error) == 401:
                await _abort(context, error)
            named = grpc_messages.encode({"id": id_}, {})
            return CLASSES["Streamed"](error_message=message_of(error), response=named).SerializeToString()


async def _only_message(context: Any) -> Any:
    try:
        async with asyncio.timeout(BODY_SECONDS):
            data = await context.read()
    except TimeoutError:
        raise too_slow() from None
    if data is not grpc.aio.EOF:
        return data
    if context.time_remaining() == 0:
        raise Refusal(CLIENT_GONE, "the client has gone")
    # gRPC does not say which.
    raise Refusal(413, "the message is larger than the limit, or its client has cancelled it")


@functools.lru_cache(1024)
def _host_of(peer: str) -> str:
    """As HTTP gives it. A peer is `ipv4:HOST:PORT` or `ipv6:[HOST]:PORT`, with escapes."""
    return urllib.parse.unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def _credentials(context: Any) -> tuple[str, str]:
    """What it sent to authorize itself, and its address."""
    return dict(context.invocation_metadata() or ()).get("authorization", ""), context.peer()


async def _abort(context: Any, error: Exception) -> None:
    await context.abort(_CODES.get(status_of(error), grpc.StatusCode.INTERNAL), message_of(error)[:_LONGEST_DETAILS])


def _with_status(call: Callable[[Any, Any], Awaitable[bytes]]) -> Callable[[Any, Any], Awaitable[bytes | None]]:
    async def handler(data: Any, context: Any) -> bytes | None:
        try:
            return await call(data, context)
        except Exception as error:
            await _abort(context, error)
            return None

    return handler


def create(service: Service, settings: Settings, address: str) -> tuple[Any, int]:
    """A server that has yet to be started, and its port."""
    options = {
        "grpc.max_receive_message_length": min(settings.model.max_body, 2**31 - 1),
        "grpc.so_reuseport": 0,
        "grpc.server_handshake_timeout_ms": IDLE_SECONDS * 1000,
        "grpc.max_connection_idle_ms": _IDLE_CHANNEL_SECONDS * 1000,
    }
    handlers = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", _Calls(service).handlers())
    server = grpc.aio.server(handlers=[handlers], options=list(options.items()))
    try:
        if settings.tls_cert is None or settings.tls_key is None:
            return server, server.add_insecure_port(address)
        pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
        return server, server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise CallModuleError(f"cannot listen for gRPC on {address}") from None
