"""The routes of OpenAI's API."""

import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from callmodule._server.admission import check_body
from callmodule._server.memory import Share
from callmodule._server.refusals import Refusal, status_of
from callmodule._server.service import Service
from callmodule._server.transports import openai_bodies as bodies
from callmodule._server.transports.connections import CONNECTION, Connection
from callmodule._server.transports.http_inference import ERROR_HEADERS, arriving, client_of, headers_of, read_body
from callmodule._server.transports.offloading import offloaded
from callmodule._server.visits import TextVisit

_MOST_BYTES = 8 << 20
"""JSON of any form can take thirty times its size once it is parsed."""


class _Exchange:
    """One request and its response."""

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._scope, self._receive, self._send = service, scope, receive, send
        self._headers = headers_of(scope)
        self._credentials = self._headers.get("authorization", ""), client_of(scope)
        self._share, self._is_streaming = Share(service.memory), False

    async def serve(self, answer: Callable[["_Exchange"], Awaitable[Any]]) -> None:
        try:
            try:
                status, body = 200, await answer(self)
            except Exception as error:
                status, body = status_of(error), bodies.error(error)
            if self._is_streaming:
                end = _events([body]) if status != 200 else b"data: [DONE]\n\n"
            else:
                end = await offloaded(self._share.size, lambda: json.dumps(body).encode())
                self._share.count(len(end))
                await self._begin(status, {"content-type": "application/json", "content-length": str(len(end))})
            await self._send({"type": "http.response.body", "body": end})
        finally:
            self._share.release()

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in (headers | ERROR_HEADERS.get(status, {})).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _visit(self, answer: Callable[[TextVisit, dict[str, Any]], Awaitable[Any]]) -> Any:
        """The model is named in the body, so its own limits apply only once that has been read."""
        with self._service.authorized(*self._credentials):
            limit = min(self._service.models.largest_body(), _MOST_BYTES)
            check_body(int(self._headers.get("content-length", 0)), limit)
            body = await read_body(arriving(self._receive), limit, self._share.hold)
            fields = await offloaded(len(body), bodies.fields_of, body)
        connection: Connection = self._scope[CONNECTION]
        with self._service.text_visit(*self._credentials, fields["model"], self._share) as visit:
            check_body(len(body), visit.settings.max_body)
            with visit.queued(), connection.unless_gone():
                return await answer(visit, fields)

    async def completion(self, is_chat: bool) -> Any:
        async def answer(visit: TextVisit, fields: dict[str, Any]) -> Any:
            asked = await offloaded(self._share.size, bodies.asked_in, fields, is_chat)
            reply = bodies.Reply(fields["model"], is_chat, asked.wants_usage)
            on_piece = (lambda text: self._stream(reply, [reply.piece(text)])) if asked.is_streamed else None
            done = await visit.generate(asked.prompt, asked.sampling, on_piece)
            if asked.is_streamed:
                return await self._stream(reply, reply.closing(done.usage))
            return reply.whole(done.text, done.usage)

        return await self._visit(answer)

    async def _stream(self, reply: bodies.Reply, events: list[dict[str, Any]]) -> None:
        """The status waits for the first text, so that a refusal still has its own."""
        if not self._is_streaming:
            self._is_streaming, events = True, [*reply.opening(), *events]
            await self._begin(200, {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"})
        await self._send({"type": "http.response.body", "body": _events(events), "more_body": True})

    async def embeddings(self) -> Any:
        async def answer(visit: TextVisit, fields: dict[str, Any]) -> Any:
            results = await visit.embed(await offloaded(self._share.size, bodies.texts_to_embed, fields))
            return await offloaded(self._share.size, bodies.embeddings, fields, results)

        return await self._visit(answer)

    async def models(self) -> Any:
        with self._service.authorized(*self._credentials):
            found = {
                name: {"id": name, "object": "model", "created": version.started, "owned_by": "callmodule"}
                | {"max_model_len": version.loaded[0].context}
                for name, served in self._service.models.served.items()
                for version in served.versions[:1]
                if version.loaded[0].context
            }
            if (wanted := self._scope["path_params"].get("name")) is None:
                return {"object": "list", "data": list(found.values())}
            if wanted not in found:
                raise Refusal(404, f"there is no model {wanted[:80]!r} that takes text")
            return found[wanted]


def _events(events: Iterable[Any]) -> bytes:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


class _Endpoint:
    def __init__(self, service: Service, answer: Callable[[_Exchange], Awaitable[Any]]) -> None:
        self._service, self._answer = service, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self._service, scope, receive, send).serve(self._answer)


def routes(service: Service) -> list[Route]:
    table: dict[str, tuple[str, Callable[[_Exchange], Awaitable[Any]]]] = {
        "/v1/completions": ("POST", lambda exchange: exchange.completion(is_chat=False)),
        "/v1/chat/completions": ("POST", lambda exchange: exchange.completion(is_chat=True)),
        "/v1/embeddings": ("POST", _Exchange.embeddings),
        "/v1/models": ("GET", _Exchange.models),
        "/v1/models/{name}": ("GET", _Exchange.models),
    }
    return [Route(path, _Endpoint(service, answer), methods=[method]) for path, (method, answer) in table.items()]
