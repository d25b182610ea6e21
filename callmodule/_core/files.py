"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from callmodule.errors import CallModuleError

PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name[:80]}.{os.urandom(6).hex()}{PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """`replacing`, for a file that a user names. It follows a link, keeps the mode, and writes into a device."""
    try:
        is_special = path.exists() and not path.is_file()
        mode = path.stat().st_mode & 0o777 if path.is_file() else 0o666
        with path.open("wb") if is_special else replacing(path.resolve(), mode) as file:
            yield file
            store(file)
    except OSError as error:
        raise CallModuleError(f"cannot write {path}: {error.strerror or error}") from None


def store(file: BinaryIO) -> None:
    """Some file systems report a full disk only when they are made to store what was written."""
    file.flush()
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        os.fsync(file.fileno())
