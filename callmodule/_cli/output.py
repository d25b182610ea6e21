"""What commands print and write."""

import contextlib
import io
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from callmodule._core import files
from callmodule._core.escaping import printable


class _StandardOutput(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:  # click ends quietly on this.
            raise
        except OSError as error:
            _send_nowhere(self.fileno())  # Python would try the rest again as it exits.
            raise click.ClickException(f"cannot write to standard output: {error.strerror}") from None


def check_standard_output() -> None:
    """From now on, a write that fails ends the command. Unbuffered, Python's own stream would ignore a short one."""
    stream = io.BufferedWriter(_StandardOutput(sys.stdout.fileno(), "w", closefd=False))
    sys.stdout = io.TextIOWrapper(stream, sys.stdout.encoding, "backslashreplace", line_buffering=True)


def say(text: str) -> None:
    """Print one line that may hold names from a model."""
    click.echo(printable(text))


def say_json(report: Any) -> None:
    click.echo(json.dumps(_strict(report), indent=2))


def _strict(value: Any) -> Any:
    """JSON has no NaN, infinity or complex numbers, so those become strings."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    value = value.item() if hasattr(value, "item") else value
    return (
        str(value) if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)) else value
    )


def size_text(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} bytes"


@contextlib.contextmanager
def writing(path: Path | None) -> Iterator[BinaryIO]:
    """A file that appears only if the block succeeds, or standard output."""
    if path is None or str(path) == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    with unwinding(), files.writing(path) as file:
        yield file


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """In the block, Ctrl-C raises, so that a partial file is removed."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def write_module(path: Path | None, data: bytes, is_text: bool) -> None:
    if path is None and not is_text and sys.stdout.isatty():
        raise click.UsageError("the output is binary; name a file with -o")
    if path is None and is_text and sys.stdout.isatty():
        data = printable(data.decode(errors="backslashreplace"), keep="\n\t").encode()
    with writing(path) as file:
        file.write(data)


@contextlib.contextmanager
def progress(label: str) -> Iterator[None]:
    """On a terminal, show how long the block has been running, unless it ends at once."""
    done = threading.Event()

    def show() -> None:
        start, has_shown = time.monotonic(), False
        while not done.wait(0.1 if has_shown else 0.3):
            click.echo(f"\r{label}... {time.monotonic() - start:.1f} s", nl=False, err=True)
            has_shown = True
        click.echo("\r\x1b[K" * has_shown, nl=False, err=True)

    with contextlib.ExitStack() as stack:
        if sys.stderr.isatty():
            thread = threading.Thread(target=show, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)
        yield


@contextlib.contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Ends the process if the block takes longer, since nothing can interrupt XLA."""

    def expire() -> None:
        click.echo(f"Error: timed out after {seconds:g} s (--timeout)", err=True)
        os._exit(1)

    timer = threading.Timer(seconds or 0, expire)
    if seconds:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def native_output_hidden() -> Iterator[None]:
    """Gloo announces each connection on standard output."""
    saved = os.dup(1)
    _send_nowhere(1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _send_nowhere(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
