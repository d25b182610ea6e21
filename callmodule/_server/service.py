"""The inference service without a transport: who may ask, which models there are, and what is counted."""

import contextlib
import hmac
import time
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import generate_latest

from callmodule._core.version import __version__
from callmodule._server.metrics import Metrics
from callmodule._server.repository import Served, Version
from callmodule._server.settings import Refusal, Settings, status_of


class Service:
    def __init__(self, models: Mapping[str, Served], settings: Settings, metrics: Metrics) -> None:
        self.settings = settings
        self._models, self._metrics = models, metrics

    def authorize(self, authorization: str) -> None:
        """`authorization` is what the client sent, such as `Bearer TOKEN`."""
        if self.settings.token is not None:
            scheme, _, token = authorization.partition(" ")
            is_right = hmac.compare_digest(token.encode("latin-1"), self.settings.token.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(401, "this server needs a bearer token")

    @property
    def is_ready(self) -> bool:
        return all(served.versions for served in self._models.values())

    def metadata(self) -> dict[str, Any]:
        return {"name": "callmodule", "version": __version__, "extensions": ["binary_tensor_data"]}

    def metrics(self) -> bytes:
        for served in self._models.values():
            self._metrics.waiting.labels(served.name).set(served.queue.in_flight)
        return generate_latest(self._metrics.registry)

    def model_metadata(self, name: str, number: str | None) -> dict[str, Any]:
        """This refuses a model or a version that is not ready."""
        served = self._served(name)
        numbers = [version.number for version in served.versions[::-1] if version.number]
        return {"name": name, "versions": numbers, **served.version(number).metadata}

    @contextlib.contextmanager
    def admitted(self, name: str, number: str | None) -> Iterator[Version]:
        """The version that answers a request. The block reads the request, runs it and writes the answer."""
        served, start, status = self._served(name), time.perf_counter(), 200
        try:
            with served.queue.place():
                yield served.version(number)
        except BaseException as error:
            status = status_of(error)
            raise
        finally:
            self._metrics.requests.labels(name, status).inc()
            self._metrics.seconds.labels(name).observe(time.perf_counter() - start)

    def _served(self, name: str) -> Served:
        if name not in self._models:
            raise Refusal(404, f"there is no model {name[:80]!r}")
        return self._models[name]
