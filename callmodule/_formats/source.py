"""The bytes behind a model: a file, a folder, an archive, or memory."""

import io
import mmap
import os
import re
import stat
import weakref
from pathlib import Path
from typing import IO, TypeAlias

import xxhash

from callmodule._formats import layouts
from callmodule._formats.bundles.manifest import MARK
from callmodule._formats.bundles.reading import Bundle
from callmodule.errors import CallModuleError

Content: TypeAlias = bytes | mmap.mmap
SourceLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

_KEEP_IN_MEMORY = 1 << 20


def is_bundle(head: Content) -> bool:
    return head[:4] == b"PK\x03\x04" and head[30 : 30 + len(MARK)] == MARK.encode()


class _File:
    """A file's content as it was at first. A large one is held open, not in memory, and mapped when it is needed."""

    def __init__(self, file: IO[bytes] | bytes, name: str) -> None:
        self._name, self._data = name, file if isinstance(file, bytes) else None
        if not isinstance(file, bytes):
            status = os.fstat(file.fileno())
            if status.st_size <= _KEEP_IN_MEMORY or not stat.S_ISREG(status.st_mode):
                self._data = file.read()
            else:
                self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
        self.bundle: Bundle | None = None
        if is_bundle(self._map()):
            self.bundle, self._data = Bundle(self._data or self._descriptor, name), b""
        self.digest = self.bundle.file.seal if self.bundle else xxhash.xxh3_128_hexdigest(self._map())
        self.is_archive = not self.bundle and bool(
            re.match(rb"PK\x03\x04|\x1f\x8b\x08|.{257}ustar(\0|  \0)", self._map(), re.DOTALL)
        )

    def stream(self) -> IO[bytes]:
        return open(self._descriptor, "rb", closefd=False) if self._data is None else io.BytesIO(self._data)

    def _map(self) -> Content:
        if self._data is not None:
            return self._data
        empty = os.fstat(self._descriptor).st_size == 0
        return b"" if empty else mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def content(self) -> Content:
        if self.bundle is not None:
            raise CallModuleError("this is a bundle; give the model that it was compiled from")
        content = self._map()
        if self._data is None and xxhash.xxh3_128_hexdigest(content) != self.digest:
            raise CallModuleError(f"{self._name} was overwritten after it was loaded; load it again")
        return content


class Source:
    def __init__(self, origin: SourceLike) -> None:
        self.name: str | None = None
        """The path, if there is one."""
        if isinstance(origin, str | os.PathLike):
            self.name = os.fsdecode(origin)
            if "\n" in self.name:
                raise CallModuleError("a string is taken as a path; pass the text of a module as bytes: text.encode()")
        elif not isinstance(origin, bytes | bytearray | memoryview):
            raise CallModuleError(f"a model is loaded from a path or bytes, not from a {type(origin).__name__}")
        try:
            if self.name is None:
                self._files = {"": _File(bytes(origin), "the bundle")}  # type: ignore[arg-type]
            else:
                self._files = {name: _opened(path) for name, path in layouts.paths(Path(self.name)).items()}
            if "" in self._files and self._files[""].is_archive:
                self._files = _in_archive(self._files[""], self.name or "the archive")
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            raise CallModuleError(f"cannot read {getattr(error, 'filename', None) or self.name}: {why}") from None
        self.digest = xxhash.xxh3_128_hexdigest(repr([(n, file.digest) for n, file in self._files.items()]).encode())
        self.bundle = None if self.is_folder else self._files[""].bundle
        self.torch_functions = layouts.torch_functions(self._files)

    @property
    def is_folder(self) -> bool:
        return "" not in self._files

    def has(self, name: str) -> bool:
        return name in self._files

    def has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._files)

    def content(self, name: str = "") -> Content:
        """The file's bytes. In a folder, `name` is a path such as `variables/variables.index`."""
        if name not in self._files:
            raise CallModuleError(f"{name} is missing")
        return self._files[name].content()


def _opened(path: Path) -> _File:
    with path.open("rb") as file:
        return _File(file, str(path))


def _in_archive(archive: _File, name: str) -> dict[str, _File]:
    from callmodule._formats import archives

    try:
        with archive.stream() as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            members = {inner: _File(file, f"{inner} in {name}") for inner, file in archives.unpacked(stream, size)}
        return {own: members[inner] for own, inner in layouts.in_archive(members).items()}
    except CallModuleError as error:
        raise CallModuleError(f"{name}: {error}") from None
