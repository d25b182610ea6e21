"""Prometheus metrics. Labels hold only names that the operator chose, never one from a request."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        common: dict[str, Any] = {"namespace": "callmodule", "registry": registry}
        by_model: dict[str, Any] = common | {"labelnames": ["model"]}
        self.requests = Counter("requests", "Inference requests, by HTTP status", ["model", "status"], **common)
        self.seconds = Histogram("request_seconds", "Time to answer an inference request", **by_model)
        self.queue_seconds = Histogram("queue_seconds", "Time that a request waited for its call", **by_model)
        self.compute_seconds = Histogram("compute_seconds", "Time that a request's call took", **by_model)
        self.waiting = Gauge("requests_in_flight", "Requests that are queued or running", **by_model)
        self.sequences = Gauge("sequences", "Sequences whose state is kept", **by_model)
        self.batch = Histogram(
            "batch_requests", "Requests merged into one call", buckets=(1, 2, 4, 8, 16, 32, 64), **by_model
        )
        self.calls = Counter("calls", "Calls that gave an answer", ["model", "device"], **common)
        self.tokens = Counter(
            "tokens", "Tokens of prompts, reused from a cache, or generated", ["model", "kind"], **common
        )
        self.compiles = Counter("compiles", "Executables that were compiled after warm-up", **by_model)
        self.cache_hits = Counter("cache_hits", "Executables that were read from disk after warm-up", **by_model)
        self.guesses = Counter("idle_compiles", "Likely shapes that were made ready while idle", **by_model)
        self.load_failures = Counter("load_failures", "Versions that could not be loaded", **by_model)
        self.restarts = Counter("worker_restarts", "Workers that died or were stopped", ["model", "cause"], **common)
        self.held = Gauge("held_bytes", "Memory that the requests in flight hold or have been promised", **common)
        self.memory = Gauge("worker_resident_bytes", "Resident memory of a model's workers", **by_model)
