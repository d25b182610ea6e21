"""When each op really ran, and its share of the time."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from callmodule._runtime.profiling.ops import Op
from callmodule._xla.profiler import Event


@dataclass(eq=False)
class Span:
    """One run of an op. Times are in nanoseconds."""

    name: str
    start: float
    end: float
    parent: "Span | None" = None
    own: float = 0.0
    """Its share of the wall time, without that of the ops inside it."""
    inside: "dict[str, Span]" = field(default_factory=dict)
    """For a loop, the ops of its latest round."""

    def end_by(self, time: float) -> None:
        if time < self.end:
            self.end = max(self.start, time)
            for span in self.inside.values():
                span.end_by(time)


def spans_of(call: Event, events: Sequence[Event], ops: Mapping[str, Op]) -> list[Span]:
    """For one call and its events, which are in order of start.

    XLA may go on to later ops before it reports an op's end. So an op ends, at the latest, when one that uses it
    starts, or when its loop starts another round.
    """
    spans = []
    roots: dict[str, Span] = defaultdict(lambda: Span("", call.start, call.end))
    latest: dict[tuple[str, str], Span] = {}
    for event in events:
        op = ops[event.name]
        callers = [latest[event.device, name] for name in op.callers if (event.device, name) in latest]
        parent = max(callers, key=lambda caller: caller.start, default=None)
        around = parent or roots[event.device]
        if op.has_steps and next(reversed(around.inside), None) == event.name:
            around.inside[event.name].end = max(event.start, min(event.end, around.end))
            continue
        other = ops[next(iter(around.inside), event.name)]
        if parent is not None and (event.name in around.inside or other.computation != op.computation):
            for span in around.inside.values():
                span.end_by(event.start)
            around.inside.clear()
        for name in op.waits_for & around.inside.keys():
            around.inside[name].end_by(event.start)
        span = Span(event.name, event.start, max(event.start, min(event.end, around.end)), parent)
        latest[event.device, event.name] = around.inside[event.name] = span
        spans.append(span)
    _share(spans)
    return spans


def _share(spans: Sequence[Span]) -> None:
    """Each moment is split evenly among the ops that are running and have none running inside them."""
    edges = [(time, span) for span in spans if span.end > span.start for time in (span.start, span.end)]
    running: set[Span] = set()
    children: Counter[Span | None] = Counter()
    before = 0.0
    for time, changed in sorted(edges, key=lambda edge: edge[0]):
        leaves = [span for span in running if not children[span]]
        for span in leaves:
            span.own += (time - before) / len(leaves)
        running ^= {changed}
        children[changed.parent] += 1 if changed in running else -1
        before = time
