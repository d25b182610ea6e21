"""What one version has answered, for Triton's statistics and for the metrics."""

import collections
import time

from callmodule._server.messages import Generated, Timing
from callmodule._server.metrics import Metrics


class Statistics:
    def __init__(self, name: str, metrics: Metrics) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.nanoseconds: collections.Counter[str] = collections.Counter()
        self.calls = 0
        self.last_answer = 0.0
        self._name, self._calls = name, metrics.calls
        self._queued, self._computing = metrics.queue_seconds.labels(name), metrics.compute_seconds.labels(name)
        self._merged, self._tokens = metrics.batch.labels(name), metrics.tokens

    def add(self, kind: str, seconds: float) -> None:
        self.counts[kind] += 1
        self.nanoseconds[kind] += int(seconds * 1e9)

    def add_answer(self, timing: Timing, device: str | None) -> None:
        self.last_answer = time.time()
        self.add("queue", timing.queued)
        self.add("compute_infer", timing.computing)
        # Padding and transfers are part of the call, but Triton's tools divide by these counts.
        self.counts.update(("compute_input", "compute_output"))
        self._queued.observe(timing.queued)
        self._computing.observe(timing.computing)
        if timing.is_first:
            self._add_call(timing.merged, device)

    def _add_call(self, merged: int, device: str | None) -> None:
        self.calls += 1
        self._calls.labels(self._name, device).inc()
        self._merged.observe(merged)

    def add_text(self, text: Generated, device: str | None) -> None:
        self.add_answer(text.timing, device)
        steps = list(collections.Counter(text.steps).elements())
        for merged in steps:
            self._add_call(merged, device)
        counts = {"prompt": text.usage.prompt_tokens, "cached": text.usage.cached_tokens, "generated": sum(steps)}
        for kind, count in counts.items():
            self._tokens.labels(self._name, kind).inc(count)
