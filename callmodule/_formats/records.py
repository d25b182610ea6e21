"""Our records as JSON with named fields. Bytes and arrays go beside the JSON, as blobs."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from callmodule._core import dtypes, program
from callmodule._core.convention import Convention
from callmodule._core.dtypes import Array
from callmodule._core.signature import ArrayType, Signature, Spec
from callmodule._core.sizes import Constraint, Factor, Size
from callmodule._core.tree import Tree
from callmodule._formats.bundles import manifest


class StoredProgram(NamedTuple):
    prepared: program.Prepared
    weights: tuple[str, ...]
    """The name of each lifted weight."""


class StoredExecutable(NamedTuple):
    code: bytes
    interface: program.Interface
    memory_needed: int
    seconds: float


_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        ArrayType,
        Constraint,
        Convention,
        Factor,
        Signature,
        Spec,
        StoredExecutable,
        StoredProgram,
        Tree,
        manifest.Code,
        manifest.Function,
        manifest.InPanels,
        manifest.Manifest,
        manifest.Target,
        program.Description,
        program.Interface,
        program.Masking,
        program.Origin,
        program.Parameter,
        program.Prepared,
        program.Request,
        program.SizeValue,
        program.Tuning,
    )
}


def encode(value: Any, blobs: list[bytes | Array]) -> Any:
    """This appends to `blobs`. A field that has its default is left out."""
    if isinstance(value, tuple | list):
        if (record := _RECORDS.get(type(value).__name__)) is None:
            return [encode(item, blobs) for item in value]
        fields = zip(record._fields, value, strict=True)
        given = {name: item for name, item in fields if (name, item) not in record._field_defaults.items()}
        return {"is": record.__name__, **{name: encode(item, blobs) for name, item in given.items()}}
    if isinstance(value, dict):
        return {"is": "dict", "items": encode(list(value.items()), blobs)}
    if isinstance(value, Size):
        return {"is": "size", "terms": encode(value.terms, blobs)}
    if isinstance(value, np.dtype):
        return {"is": "dtype", "name": value.name}
    if isinstance(value, program.Format):
        return {"is": "format", "name": value.name}
    if isinstance(value, bytes):
        blobs.append(value)
        return {"is": "bytes", "blob": len(blobs) - 1}
    if isinstance(value, np.ndarray):
        blobs.append(value)
        return {"is": "array", "blob": len(blobs) - 1, "shape": value.shape, "dtype": value.dtype.name}
    return value


def decode(data: Any, blobs: Sequence[Array]) -> Any:
    """Lists come back as tuples, and arrays as views of their blobs."""
    if isinstance(data, list):
        return tuple([decode(item, blobs) for item in data])
    if not isinstance(data, dict):
        return data
    match data["is"]:
        case "dict":
            return dict(decode(data["items"], blobs))
        case "size":
            return Size(decode(data["terms"], blobs))
        case "dtype":
            return dtypes.from_name(data["name"])
        case "format":
            return program.Format[data["name"]]
        case "bytes":
            return blobs[data["blob"]].tobytes()
        case "array":
            return blobs[data["blob"]].view(dtypes.from_name(data["dtype"])).reshape(data["shape"])
    return _RECORDS[data["is"]](**{name: decode(item, blobs) for name, item in data.items() if name != "is"})


def dumps(value: Any) -> Array:
    """A record that holds no array, as bytes."""
    blobs: list[Any] = []
    text = json.dumps([encode(value, blobs), list(map(len, blobs))], separators=(",", ":"))
    return np.frombuffer(b"".join([text.encode(), b"\n", *blobs]), np.uint8)


def loads(data: bytes) -> Any:
    text, _, rest = data.partition(b"\n")
    value, sizes = json.loads(text)
    return decode(value, np.split(np.frombuffer(rest, np.uint8), np.cumsum(sizes, dtype=int)))
