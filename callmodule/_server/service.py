"""The inference service without a transport: who may ask, how long a request may take, and what is counted."""

import asyncio
import contextlib
import hmac
import logging
import time
import traceback
from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest

from callmodule._server import logs
from callmodule._server.memory import Memory, Share
from callmodule._server.metrics import Metrics
from callmodule._server.models.repository import Repository
from callmodule._server.models.served import Served
from callmodule._server.ordering import Line, Place
from callmodule._server.refusals import Refusal, message_of, status_of
from callmodule._server.settings import Settings
from callmodule._server.visits import TextVisit, Visit
from callmodule.errors import CallModuleError


class Service:
    def __init__(self, models: Repository, settings: Settings, metrics: Metrics) -> None:
        self.models, self.line = models, Line(models)
        self.memory = Memory(models.largest_body)
        self._settings, self._metrics = settings, metrics

    def admits(self, authorization: str) -> bool:
        if self._settings.token is None:
            return True
        scheme, _, token = authorization.partition(" ")
        is_right = hmac.compare_digest(token.encode("latin-1", "replace"), self._settings.token.encode())
        return scheme.lower() == "bearer" and is_right

    @contextlib.contextmanager
    def authorized(self, authorization: str, client: str) -> Iterator[dict[str, object]]:
        """`authorization` is what the client sent. An error in the block is logged, with the facts that this gives."""
        facts: dict[str, object] = {"client": client}
        try:
            if not self.admits(authorization):
                raise Refusal(401, "this server needs a bearer token")
            yield facts
        except (Exception, asyncio.CancelledError) as error:
            _log_error(error, facts)
            raise

    @contextlib.contextmanager
    def visit(
        self, authorization: str, client: str, name: str, number: str | None, place: Place, share: Share
    ) -> Iterator[Visit]:
        """The block reads the request, runs it and makes the answer."""
        with self._counted(authorization, client, name) as (served, facts):
            place.go_to(served)
            yield Visit(served, number, share, facts, place)

    @contextlib.contextmanager
    def text_visit(self, authorization: str, client: str, name: str, share: Share) -> Iterator[TextVisit]:
        with self._counted(authorization, client, name) as (served, facts):
            yield TextVisit(served, None, share, facts)

    @contextlib.contextmanager
    def _counted(self, authorization: str, client: str, name: str) -> Iterator[tuple[Served, dict[str, object]]]:
        with self.authorized(authorization, client) as facts:
            served, start, status = self.models.named(name), time.perf_counter(), 200
            facts["model"] = name
            try:
                yield served, facts
            except BaseException as error:
                status = status_of(error)
                raise
            finally:
                seconds = time.perf_counter() - start
                self._metrics.requests.labels(name, status).inc()
                self._metrics.seconds.labels(name).observe(seconds)
            if self._settings.log_requests:
                facts["seconds"] = round(seconds, 6)
                logs.event("request", f"answered {_in_words(facts)}", logging.INFO, status=200, **facts)

    def metrics(self) -> bytes:
        gauges = (self._metrics.waiting, self._metrics.sequences, self._metrics.memory)
        for gauge in gauges:
            gauge.clear()
        for name, served in self.models.served.items():
            values = (served.queue.in_flight, len(served.sequences) + served.texts, served.resident_bytes())
            for gauge, value in zip(gauges, values, strict=True):
                gauge.labels(name).set(value)
        self._metrics.held.set(self.memory.held)
        return generate_latest(self._metrics.registry)


def _log_error(error: BaseException, facts: Mapping[str, object]) -> None:
    status = status_of(error)
    is_ours = status in (500, 504)
    is_unexpected = status == 500 and not isinstance(error, CallModuleError)
    cause = "".join(traceback.format_exception(error)) if is_unexpected else message_of(error)
    message = f"{'failed' if is_ours else 'refused'} with {status} {_in_words(facts)}: {cause}"
    kind, level = ("failure", logging.ERROR) if is_ours else ("refusal", logging.WARNING)
    logs.event(kind, message, level, status=status, **facts)


def _in_words(facts: Mapping[str, object]) -> str:
    return f"({', '.join(f'{name} {value!r}' for name, value in facts.items())})"
