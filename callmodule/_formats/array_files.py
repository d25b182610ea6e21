"""Arrays in `.npy`, `.npz` and `.safetensors` files. They are recognised by content, and never unpickled."""

import contextlib
import functools
import io
import json
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import safetensors

from callmodule._core import dtypes
from callmodule._core.dtypes import Array, DType
from callmodule._core.escaping import printable
from callmodule._formats import texts
from callmodule._formats.source import is_bundle
from callmodule.errors import CallModuleError, gist

SUFFIXES = (".npy", ".npz", ".safetensors")
_SAFETENSORS = {"BOOL": "i1", "U8": "ui8", "U16": "ui16", "U32": "ui32", "U64": "ui64", "I8": "i8", "I16": "i16"}
_SAFETENSORS |= {"I32": "i32", "I64": "i64", "F16": "f16", "BF16": "bf16", "F32": "f32", "F64": "f64"}
_SAFETENSORS |= {"F8_E4M3": "f8E4M3FN", "F8_E5M2": "f8E5M2", "F8_E8M0": "f8E8M0FNU", "C64": "complex<f32>"}
_SAFETENSORS |= {"F8_E4M3FNUZ": "f8E4M3FNUZ", "F8_E5M2FNUZ": "f8E5M2FNUZ"}


def _is_array_file(head: bytes) -> bool:
    return (head.startswith((b"\x93NUMPY", b"PK")) and not is_bundle(head)) or is_safetensors(head)


def is_safetensors(head: bytes) -> bool:
    return head[5:9] == b"\0\0\0{"


def holds_arrays(path: Path) -> bool:
    """False for a pipe, which cannot be looked at without using it up."""
    if not path.is_file():
        return False
    with _opened(path) as file:
        return _is_array_file(file.read(64))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """NumPy's readers seek, so a pipe is read into memory first."""
    try:
        if str(path) == "-":
            yield io.BytesIO(sys.stdin.buffer.read())
        else:
            with path.open("rb") as file:
                yield file if file.seekable() else io.BytesIO(file.read())
    except OSError as error:
        raise CallModuleError(f"cannot read {path}: {error.strerror or error}") from None


def read(path: Path) -> Array | dict[str, Array]:
    """One array from a `.npy` file, or named ones from the others. The path `-` is standard input."""
    with _opened(path) as file:
        head = file.read(64)
        file.seek(0)
        if not _is_array_file(head):
            texts.refuse_pointer(head, str(path))
            raise CallModuleError(f"{path} is {'not a .npy, .npz or .safetensors file' if head else 'empty'}")
        with damage_reported(path):
            if is_safetensors(head):
                return {
                    name: np.frombuffer(entry["data"], safetensors_dtype(name, entry)).reshape(entry["shape"])
                    for name, entry in safetensors.deserialize(file.read())
                }
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            return {name: read_one() for name, read_one in npz_readers(loaded, path).items()}


@contextlib.contextmanager
def damage_reported(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (CallModuleError, MemoryError):
        raise
    except Exception as error:  # NumPy and zipfile raise a dozen kinds for a damaged file.
        why = f"it is truncated or damaged ({gist(error)})"
        if "Object arrays" in str(error):
            why = "it holds pickled objects, which are never opened"
        raise CallModuleError(f"cannot read {path}: {why}") from None


def npz_readers(archive: np.lib.npyio.NpzFile, path: Path) -> dict[str, Callable[[], Array]]:
    comment = archive.zip.comment if archive.zip else b""
    raw = json.loads(comment)["dtypes"] if comment.startswith(b'{"callmodule": 1,') else {}
    if archive.zip and not all(name.endswith(".npy") for name in archive.zip.namelist()):
        raise CallModuleError(
            f"{path} is a zip archive, but not of arrays; a PyTorch file must be saved as safetensors"
        )

    def read_one(name: str) -> Array:
        with damage_reported(path):
            array: Array = archive[name]
            return array.view(dtypes.from_name(raw[name]) if name in raw else array.dtype)

    return {name: functools.partial(read_one, name) for name in archive.files}


def safetensors_dtype(name: str, entry: Mapping[str, Any]) -> DType:
    if entry["dtype"] not in _SAFETENSORS:
        raise CallModuleError(f"{name} has the safetensors dtype {entry['dtype']}, which is not supported")
    return dtypes.from_mlir(_SAFETENSORS[entry["dtype"]])


def as_declared(value: Any, dtype: DType) -> Any:
    """NumPy saves bfloat16 and the like as raw bytes."""
    is_raw = isinstance(value, np.ndarray) and value.dtype == np.dtype(f"V{dtype.itemsize}")
    return value.view(dtype) if is_raw and not dtypes.is_builtin(dtype) else value


def write(file: BinaryIO, arrays: Mapping[str, Array], suffix: str) -> None:
    if suffix == ".safetensors":
        _write_safetensors(file, arrays)
    elif suffix == ".npz":
        _write_npz(file, arrays)
    elif len(arrays) == 1:
        # NumPy writes to a real file through C's stdio, and does not notice if the last bytes fail.
        np.lib.format.write_array(SimpleNamespace(write=file.write), _storable(*arrays.values()), allow_pickle=False)
    else:
        raise CallModuleError(f"a .npy file holds one array, and there are {len(arrays)}; write a .npz file")


def _storable(array: Array) -> Array:
    """NumPy's formats can hold the types that it lacks only as raw bytes."""
    return array if dtypes.is_builtin(array.dtype) else array.view(f"V{array.itemsize}")


def _write_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    # A name from a model must not become a path for whoever unpacks the archive.
    names = [printable(name).replace("\\", "%5C").replace("/", "%2F") for name in arrays]
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in zip(names, arrays.values(), strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _storable(array), allow_pickle=False)
        raw = {n: a.dtype.name for n, a in zip(names, arrays.values(), strict=True) if not dtypes.is_builtin(a.dtype)}
        comment = json.dumps({"callmodule": 1, "dtypes": raw}).encode()
        archive.comment = comment if raw and len(comment) < 2**16 else b""


def _write_safetensors(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    import safetensors.numpy

    for name, array in arrays.items():
        if dtypes.to_mlir(array.dtype) not in _SAFETENSORS.values():
            raise CallModuleError(f"safetensors has no dtype for {name}, which is {array.dtype}; write a .npz file")
    try:
        file.write(safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()}))
    except safetensors.SafetensorError as error:
        raise CallModuleError(f"cannot write safetensors: {gist(error)}; write a .npz file") from None
