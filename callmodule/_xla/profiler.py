"""XLA's profiler, and the text of what XLA compiled."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxlib import _hlo, _profile_data, _profiler

from callmodule.errors import CallModuleError, gist

_CALL = "callmodule call"


class Event(NamedTuple):
    """Times are in nanoseconds."""

    start: float
    end: float
    name: str
    device: str = ""


def compiled_text(loaded: Any) -> str:
    """An executable's optimized HLO."""
    options = _hlo.HloPrintOptions()
    options.print_large_constants = options.print_backend_config = False
    return str(loaded.hlo_modules()[0].to_string(options))


def record(call: Callable[[], object], count: int) -> tuple[list[Event], list[Event]]:
    """Makes `count` calls. It gives an event for each of them, and one for each run of an op, in order of start."""
    options = _profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    try:
        session = _profiler.ProfilerSession(options)
        try:
            for _ in range(count):
                with _profiler.TraceMe(_CALL):
                    call()
        finally:
            space = session.stop()
    except RuntimeError as error:
        raise CallModuleError(f"XLA's profiler failed: {gist(error)}") from None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The bindings' iterator types have no module.
        return _events(_profile_data.ProfileData.from_serialized_xspace(space))


def _events(data: Any) -> tuple[list[Event], list[Event]]:
    calls, started, ends = [], [], {}
    for plane in data.planes:
        for event in (event for line in plane.lines for event in line.events):
            stats, end = dict(event.stats), event.start_ns + event.duration_ns
            if event.name == _CALL:
                calls.append(Event(event.start_ns, end, event.name))
            elif "hlo_op" in stats:
                device = f"{plane.name} {stats.get('device_ordinal', 0)}"
                started.append((Event(event.start_ns, end, stats["hlo_op"], device), stats.get("_p")))
            elif event.name.startswith("end: ") and "_c" in stats:
                ends[stats["_c"]] = event.start_ns
    # On the CPU an op's own event covers only its launch. Another, which has the same id, marks its end.
    return sorted(calls), sorted(event._replace(end=ends.get(key, event.end)) for event, key in started)
