"""Prometheus metrics. Labels hold only names that the operator chose, never one from a request."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        common: dict[str, Any] = {"namespace": "callmodule", "registry": registry}
        self.requests = Counter("requests", "Inference requests, by HTTP status", ["model", "status"], **common)
        self.seconds = Histogram("request_seconds", "Time to answer an inference request", ["model"], **common)
        self.waiting = Gauge("requests_in_flight", "Requests that are queued or running", ["model"], **common)
        self.batch = Histogram(
            "batch_requests", "Requests merged into one call", ["model"], buckets=(1, 2, 4, 8, 16, 32, 64), **common
        )
        self.compiles = Counter(
            "compiles", "Executables that were compiled or read from disk after warm-up", ["model"], **common
        )
        self.load_failures = Counter("load_failures", "Versions that could not be loaded", ["model"], **common)
