"""The disk cache: one checksummed file for each entry, renamed into place. Any fault is a miss.

An entry is a checksum of its key and all that follows, the length of a JSON header, the header, and then blobs,
each starting at a multiple of 64 bytes so that the CPU client can use it where it was read.
"""

import contextlib
import json
import os
import re
import struct
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import xxhash

from callmodule._core import files
from callmodule._core.dtypes import Array
from callmodule._core.log import log
from callmodule._core.version import __version__
from callmodule._xla import JAXLIB_VERSION
from callmodule._xla.client import ALIGNMENT, aligned_empty
from callmodule.errors import CallModuleError

CacheDir: TypeAlias = str | os.PathLike[str] | Literal[False] | None
DEFAULT_SIZE = 8 << 30
_PREFIX = struct.Struct("<16sQ")
_ENTRY = re.compile(r"([a-z]+)-[0-9a-f]{32}\.entry")
_ABANDONED_AFTER = 3600


def _digest_of_code() -> str | None:
    """It names the package's code, so that no entry outlives a fix. None where the files cannot be read."""
    root, state = str(Path(__file__).parents[2]), xxhash.xxh3_128()
    paths = []
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        paths += [os.path.join(folder, name) for name in names if name.endswith((".py", ".pyc"))]
    try:
        for path in sorted(paths):
            with open(path, "rb", buffering=0) as file:
                state.update(path[len(root) :].encode() + xxhash.xxh3_128_digest(file.read()))
    except OSError:
        return None
    return state.hexdigest() if paths else None


_CODE = _digest_of_code()


class Entry(NamedTuple):
    header: Any
    blobs: list[Array]


class Stored(NamedTuple):
    """A file of the cache."""

    last_used: float
    size: int
    kind: str
    path: str


class _Miss(Exception):
    """Its message is the reason."""


class DiskCache:
    def __init__(self, folder: CacheDir = None, max_bytes: int | None = None) -> None:
        self.folder = _choose_folder(folder) if _CODE else None
        self.max_bytes = _choose_size(max_bytes)
        self._room = 0
        """How much may be written before the folder is measured again."""

    def get(self, kind: str, key: Any) -> Entry | None:
        try:
            if self.folder is None:
                raise _Miss("the cache is off")
            entry = _read_entry(path := self.folder / _name(kind, key))
        except _Miss as miss:
            log.debug("disk cache miss for the %s entry: %s", kind, miss)
            return None
        log.debug("disk cache hit for the %s entry: %s", kind, path)
        with contextlib.suppress(OSError):
            os.utime(path)
        return entry

    def put(self, kind: str, key: Any, header: Any, blobs: Sequence[bytes | Array] = ()) -> None:
        if self.folder is None:
            return
        name, views = _name(kind, key), [raw_bytes(blob) for blob in blobs]
        text = json.dumps(
            {"header": header, "blob_sizes": [len(view) for view in views]}, separators=(",", ":")
        ).encode()
        pieces: list[bytes | memoryview] = [struct.pack("<Q", len(text)), text]
        size = _PREFIX.size + len(text)
        for view in views:
            pieces += [bytes(-size % ALIGNMENT), view]
            size += -size % ALIGNMENT + len(view)
        if size > self.max_bytes:
            log.debug("the %s entry is not saved: its %d bytes are more than the cache may hold", kind, size)
            return
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._make_room(size)
            with files.replacing(self.folder / name, 0o600) as file:
                file.writelines([_checksum(name, pieces), *pieces])
        except OSError as error:
            log.debug("the %s entry is not saved: %s", kind, error)

    def stored(self) -> list[Stored]:
        """The cache's own files, least recently used first. Other files in the folder are never touched."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder or "") as listing:
            for file in listing:
                name = _ENTRY.match(file.name.removeprefix("."))
                is_partial = file.name.endswith(files.PARTIAL)
                if name and (is_partial or name[0] == file.name):
                    with contextlib.suppress(OSError):
                        status = file.stat()
                        found.append(
                            Stored(status.st_mtime, status.st_size, "partial" if is_partial else name[1], file.path)
                        )
        return sorted(found)

    def _make_room(self, size: int) -> None:
        self._room -= size
        if self._room >= 0:
            return
        stored = self.stored()
        total, slack = size + sum(file.size for file in stored), self.max_bytes // 16
        goal = self.max_bytes - slack if total > self.max_bytes else total
        for file in stored:
            if total > goal or (file.kind == "partial" and time.time() - file.last_used > _ABANDONED_AFTER):
                Path(file.path).unlink(missing_ok=True)
                total -= file.size
        self._room = min(slack, self.max_bytes - total)


def raw_bytes(blob: bytes | Array) -> memoryview:
    return memoryview(blob) if isinstance(blob, bytes) else np.ascontiguousarray(blob).reshape(-1).view(np.uint8).data


def _read_entry(path: Path) -> Entry:
    try:
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if not _is_trusted(status):
                raise _Miss(f"another user could have written {path}")
            data = _read(file, status.st_size)
    except FileNotFoundError:
        raise _Miss("there is no entry for this model, these options, this code and this device") from None
    except (OSError, MemoryError) as error:
        raise _Miss(f"cannot read {path}: {error!r}") from None
    try:
        checksum, length = _PREFIX.unpack_from(data.data)
        if checksum != _checksum(path.name, [data[len(checksum) :].data]):
            raise ValueError("its checksum does not match")
        end, blobs = _PREFIX.size + length, []
        content = json.loads(data[_PREFIX.size : end].tobytes())
        for size in content["blob_sizes"]:
            end += -end % ALIGNMENT + size
            blobs.append(data[end - size : end])
        return Entry(content["header"], blobs)
    except (struct.error, ValueError, TypeError, KeyError, RecursionError) as error:
        raise _Miss(f"{path} is damaged: {error}") from None


def _read(file: Any, size: int) -> Array:
    data, filled = aligned_empty(size), 0
    while filled < size and (count := file.readinto(data[filled:])):
        filled += count
    return data


def _name(kind: str, key: Any) -> str:
    return f"{kind}-{xxhash.xxh3_128_hexdigest(json.dumps([_CODE, __version__, JAXLIB_VERSION, key]).encode())}.entry"


def _checksum(name: str, pieces: Sequence[bytes | memoryview]) -> bytes:
    state = xxhash.xxh3_128(name.encode())
    for piece in pieces:
        state.update(piece)
    return state.digest()


def _is_trusted(status: os.stat_result) -> bool:
    """An entry holds machine code, so nobody but this user and root may have been able to write it."""
    return not hasattr(os, "geteuid") or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


def _choose_folder(folder: CacheDir) -> Path | None:
    if folder is None:
        folder = os.environ.get("CALLMODULE_CACHE_DIR")
    if folder is None:
        import platformdirs

        return platformdirs.user_cache_path("callmodule", appauthor=False)
    return None if folder is False or folder in ("", "off") else Path(os.path.abspath(os.path.expanduser(folder)))


def _choose_size(max_bytes: int | None) -> int:
    size = os.environ.get("CALLMODULE_CACHE_SIZE") or DEFAULT_SIZE if max_bytes is None else max_bytes
    if not str(size).isdecimal():
        raise CallModuleError(f"the cache's size (CALLMODULE_CACHE_SIZE) must be a number of bytes, not {size!r}")
    return int(size)
