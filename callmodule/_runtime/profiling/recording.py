"""Running a model under the profiler, and adding up its time."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from callmodule._runtime.profiling.ops import Op, describe
from callmodule._runtime.profiling.timeline import Span, spans_of
from callmodule._runtime.runner import Runner
from callmodule._xla import profiler
from callmodule._xla.profiler import Event

_WARM_UP_CALLS = 2


class Row(NamedTuple):
    """The figures are means over the calls."""

    name: str
    seconds: float
    runs: float


class Profile(NamedTuple):
    calls: list[Event]
    spans: list[Span]
    ops: dict[str, Op]

    @property
    def seconds(self) -> float:
        """The mean wall time of a call."""
        return sum(call.end - call.start for call in self.calls) / len(self.calls) / 1e9

    def rows(self, key: Callable[[Op], str]) -> list[Row]:
        """The ops' time, grouped by `key`, the slowest first."""
        groups, count = defaultdict(list), len(self.calls)
        for span in self.spans:
            groups[key(self.ops[span.name])].append(span.own)
        rows = [Row(name, sum(times) / count / 1e9, len(times) / count) for name, times in groups.items()]
        return sorted(rows, key=lambda row: -row.seconds)


def record(runner: Runner, arguments: Sequence[Any], count: int) -> Profile:
    """`runner` has not been called yet. Its ops have sources only if it was tuned with `keeps_sources`."""
    for _ in range(_WARM_UP_CALLS):
        runner.run(arguments)
    calls, events = profiler.record(lambda: runner.run(arguments), count)
    ((_, executable),) = runner.engine.memory.items()
    ops = describe(profiler.compiled_text(executable.loaded), {event.name for event in events})
    starts, spans = [event.start for event in events], []
    for call in calls:
        spans += spans_of(call, events[bisect.bisect(starts, call.start) : bisect.bisect(starts, call.end)], ops)
    return Profile(calls, spans, ops)
