"""Models in a .zip, a .tar or a .gz, as model hubs ship them. A member's name is never used as a path."""

import contextlib
import errno
import gzip
import io
import posixpath
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from callmodule._core import limits
from callmodule.errors import CallModuleError, gist

_PIECE = 1 << 20
_CLUTTER = re.compile(r"(^|/)(__MACOSX/|\.git/|\.[^/]*$)")


def unpacked(file: IO[bytes], size: int) -> Iterator[tuple[str, IO[bytes]]]:
    """Each regular member of the archive in a temporary file, which lasts until the next one. A .gz has one."""
    left = limit = min(limits.UNPACKED_BYTES, limits.UNPACKED_FREELY + limits.UNPACKED_RATIO * size)
    try:
        for count, (name, stated, member) in enumerate(_members(file), 1):
            if count > limits.ARCHIVE_MEMBERS:
                raise CallModuleError(f"the archive has more files than the limit of {limits.ARCHIVE_MEMBERS:,}")
            with tempfile.TemporaryFile() as copy:
                while stated <= left >= 0 and (piece := member.read(_PIECE)):
                    left, stated = left - copy.write(piece), stated - len(piece)
                if stated > left or left < 0:
                    raise CallModuleError(
                        f"the archive unpacks to more than the limit of {limit:,} bytes; unpack it yourself"
                    )
                if not _CLUTTER.search(name := posixpath.normpath(name.replace("\\", "/"))):
                    copy.flush()
                    copy.seek(0)
                    yield name, copy
    except (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise CallModuleError(f"the archive is truncated or damaged ({gist(error)}); download it again") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise CallModuleError(
            f"cannot unpack the archive in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to another folder"
        ) from None
    except RuntimeError as error:
        raise CallModuleError(f"the archive cannot be unpacked here ({gist(error)}); unpack it yourself") from None


def _members(file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes] | io.BufferedIOBase]]:
    """Each one's name, the size that it claims to have, and its content."""
    magic = file.read(2)
    file.seek(0)
    if magic == b"PK":
        with zipfile.ZipFile(file) as archive:
            yield from (
                (each.filename, each.file_size, archive.open(each)) for each in archive.infolist() if not each.is_dir()
            )
        return
    stream = gzip.GzipFile(fileobj=file) if magic == b"\x1f\x8b" else file
    is_tar = stream.read(262)[257:] == b"ustar"
    stream.seek(0)
    if not is_tar:
        yield "model", 0, stream
        return
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for entry in tar:
            # A link is followed only to another member.
            with contextlib.suppress(KeyError):
                if content := tar.extractfile(entry):
                    yield entry.name, entry.size, content
    stream.read(_PIECE)  # gzip's checksum comes after the last member.
