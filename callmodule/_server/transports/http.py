"""The HTTP routes."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from callmodule._server import descriptions
from callmodule._server.refusals import message_of, status_of
from callmodule._server.service import Service
from callmodule._server.transports import json_numbers, openai_http
from callmodule._server.transports.http_inference import ERROR_HEADERS, Exchange, arriving, client_of, read_body


def _json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, ERROR_HEADERS.get(status), "application/json")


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
                with self._service.authorized(request.headers.get("authorization", ""), client_of(request.scope)):
                    return await answer(request)
            except Exception as error:
                return _json({"error": message_of(error)}, status_of(error))

        return route

    async def server(self, request: Request) -> Response:
        return _json(descriptions.server())

    async def metrics(self, request: Request) -> Response:
        return Response(self._service.metrics(), media_type=CONTENT_TYPE_LATEST)

    async def index(self, request: Request) -> Response:
        asked = json_numbers.loads(await read_body(arriving(request.receive), 4096, lambda _: None) or b"{}")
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


def _model_of(request: Request) -> tuple[str, str | None]:
    """The name and the version in the path."""
    return request.path_params["name"], request.path_params.get("version")


def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _json({"error": error.detail}, error.status_code)


class _Inference:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model = scope["path_params"]
        await Exchange(self._service, scope, receive).serve(model["name"], model.get("version"), send)


class _Application(Starlette):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Inference has the first two routes, and goes past the middleware."""
        for route in self.routes[:2]:
            match, found = route.matches(scope)
            if match is Match.FULL:
                return await route.handle({**scope, **found}, receive, send)
        return await super().__call__(scope, receive, send)


def create(service: Service) -> Starlette:
    routes = _Routes(service)
    reads = {"/v2": routes.server, "/v2/": routes.server, "/metrics": routes.metrics}
    table = []
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        table.append(Route(f"{model}/infer", _Inference(service), methods=["POST"]))
        reads |= {model: routes.model, f"{model}/ready": routes.model_ready}
        reads |= {f"{model}/config": routes.config, f"{model}/stats": routes.statistics}
    table += [Route("/v2/health/live", routes.live), Route("/v2/health/ready", routes.ready)]
    table += [Route(path, routes.guarded(handler)) for path, handler in reads.items()]
    table.append(Route("/v2/repository/index", routes.guarded(routes.index), methods=["POST"]))
    table += openai_http.routes(service)
    return _Application(routes=table, exception_handlers={HTTPException: _no_route})
