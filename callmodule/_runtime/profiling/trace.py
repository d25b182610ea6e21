"""A profile in Chrome's trace-event format, which Perfetto opens."""

from typing import Any

from callmodule._runtime.profiling.recording import Profile


def trace_of(profile: Profile) -> dict[str, Any]:
    events = [_slice(f"call {index + 1}", call.start, call.end, 0) for index, call in enumerate(profile.calls)]
    # Slices on one track must not cross, so each op takes the first track that is free.
    ends: list[float] = []
    for span in profile.spans:
        track = next((index for index, end in enumerate(ends) if end <= span.start), len(ends))
        ends[track : track + 1] = [span.end]
        op = profile.ops[span.name]
        details = {"hlo_op": span.name, "source": op.source}
        events.append(_slice(op.label, span.start, span.end, track + 1) | {"args": details})
    names = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": track + 1, "args": {"name": name}}
        for track, name in enumerate(["calls", *["ops"] * len(ends)])
    ]
    return {"traceEvents": names + events}


def _slice(name: str, start: float, end: float, track: int) -> dict[str, Any]:
    return {"ph": "X", "name": name, "pid": 1, "tid": track + 1, "ts": start / 1e3, "dur": (end - start) / 1e3}
