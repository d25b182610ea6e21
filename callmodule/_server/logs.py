"""The server's log: one line for each event, as text or JSON."""

import contextlib
import datetime
import json
import logging
import os
import queue
import threading
import traceback
from collections.abc import Iterator

from callmodule._core.escaping import printable
from callmodule._core.log import log

_MOST_WAITING = 10_000


def event(kind: str, message: str, level: int = logging.INFO, **fields: object) -> None:
    """The message is for people, and says all that the fields do."""
    log.log(level, "%s", message, extra={"fields": {"event": kind, **fields}})


def warning(message: str, **fields: object) -> None:
    event("warning", f"Warning: {message}", logging.WARNING, **fields)


class _Lines(logging.Handler):
    """A thread writes the lines, so a full pipe cannot stall the server. They are dropped if too many wait."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self.waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def emit(self, record: logging.LogRecord) -> None:
        time = datetime.datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        message = record.getMessage()
        if record.exc_info and record.exc_info[1]:
            message += "\n" + "".join(traceback.format_exception(record.exc_info[1]))
        entry = {"time": time, "level": record.levelname.lower(), "event": "other", "message": message}
        if self.waiting.qsize() < _MOST_WAITING:
            fields = getattr(record, "fields", {})
            self.waiting.put(json.dumps(entry | fields) if self._as_json else f"{time} {printable(message)}")

    def write_all(self) -> None:
        with contextlib.suppress(OSError), open(os.dup(2), "w", encoding="utf-8", buffering=1) as stream:
            for line in iter(self.waiting.get, None):
                with contextlib.suppress(OSError):  # A full disk may have room again later.
                    stream.write(f"{line}\n")


@contextlib.contextmanager
def written(as_json: bool) -> Iterator[None]:
    """To standard error, with the lines of the libraries."""
    lines = _Lines(as_json)
    logging.root.addHandler(lines)
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)
    writer = threading.Thread(target=lines.write_all, daemon=True)
    writer.start()
    try:
        yield
    finally:
        lines.waiting.put(None)
        writer.join(2)
