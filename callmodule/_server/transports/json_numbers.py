"""A tensor's `data` in JSON. It is read and written in pieces, which take little memory and soon give up the GIL."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from callmodule._core import dtypes
from callmodule._core.dtypes import Array
from callmodule._server.inference import Declared
from callmodule.errors import ArgumentError

_PIECE = 1 << 15
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
_MISPLACED_BRACKET = re.compile(rb"[^\[,\s]\s*\[|\]\s*[^\],\s]")
_MINUS_ZERO = re.compile(rb"-0(?![0-9.eE])(?<![eE]-0)")
"""Parsers take it for an integer, which has no sign."""
_SHORTEST, _LONGER = b"7.038531e-26", b"7.0385307e-26"
"""The one float32 whose shortest digits give its neighbour to a client that reads them as a double first."""
_SPELLED = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
"""JSON has no such numbers. NumPy converts these strings, so both Triton's and KServe's clients read them."""


def loads(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        return json.loads(text)  # Clients write NaN and Infinity, which strict JSON lacks.
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"the request is not valid JSON: {error}") from None


def read(body: bytes, start: int, end: int, tensor: Declared) -> Array:
    """The array that `body[start:end]` spells, from its first bracket to its last."""
    if tensor.elements == 0:
        if any(piece.translate(None, b"[], \t\r\n") for piece in _pieces(body, start, end, tensor)):
            raise tensor.not_filled()
        return np.empty(tensor.shape, tensor.dtype)
    is_nested = body.find(b"[", start + 1, end) >= 0
    # Counting comes first, so that a shape alone cannot make us allocate.
    if body.count(b",", start, end) != tensor.elements - 1:
        raise tensor.not_filled()
    _check_nesting(body, start, end, tensor, tensor.shape if is_nested else [tensor.elements])
    flat, filled = np.empty(tensor.elements, tensor.dtype), 0
    for piece in _pieces(body, start, end, tensor):
        if is_nested and _MISPLACED_BRACKET.search(piece):
            raise tensor.not_filled()
        values = _values(piece.translate(_BRACKETS_TO_SPACES), tensor)
        flat[filled : filled + len(values)] = values
        if np.count_nonzero(np.isinf(values)) > piece.count(b"Infinity"):
            raise tensor.holds("a number that does not fit any float")
        filled += len(values)
    if filled != tensor.elements:
        raise tensor.not_filled()
    return flat.reshape(tensor.shape)


def _values(text: bytes, tensor: Declared) -> Array:
    numbers = loads(b"[%b]" % text)
    if b'"' in text:
        numbers = [_SPELLED.get(item, item) if type(item) is str else item for item in numbers]
    values = tensor.from_numbers(numbers, lambda: text.split(b","))
    if dtypes.is_float(tensor.dtype) and not values.all() and _MINUS_ZERO.search(text):
        return _values(_MINUS_ZERO.sub(b"-0.0", text), tensor)
    return values


def _pieces(body: bytes, start: int, end: int, tensor: Declared) -> Iterator[bytes]:
    """They are split at commas."""
    while start < end:
        stop = end if end - start <= _PIECE else body.rfind(b",", start, start + _PIECE)
        if stop < 0:
            raise tensor.holds(f"an item of more than {_PIECE} bytes")
        yield body[start:stop]
        start = stop + 1


def _check_nesting(body: bytes, start: int, end: int, tensor: Declared, shape: list[int]) -> None:
    """Without its numbers, the text must be the brackets and commas of this shape."""
    expected = b""
    for size in reversed(shape):
        if (len(expected) + 1) * size > end - start:
            raise tensor.not_filled()
        expected = b"".join([b"[", (expected + b",") * (size - 1), expected, b"]"])
    matched = 0
    for at in range(start, end, _PIECE):
        structure = body[at : min(at + _PIECE, end)].translate(None, _NOT_STRUCTURE)
        if not expected.startswith(structure, matched):
            raise tensor.not_filled()
        matched += len(structure)
    if matched != len(expected):
        raise tensor.not_filled()


def written(array: Array) -> Iterator[bytes]:
    """A flat list, without its brackets."""
    flat, is_float = np.ascontiguousarray(array).reshape(-1), dtypes.is_float(array.dtype)
    for start in range(0, flat.size, _PIECE // 4):
        part = flat[start : start + _PIECE // 4]
        part = part.astype(np.float32) if is_float and part.itemsize == 2 else part
        text = orjson.dumps(part, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        if part.dtype == np.float32:
            text = text.replace(_SHORTEST, _LONGER)
        if b"null" in text:
            spelled = json.dumps(part[~np.isfinite(part)].tolist())[1:-1].encode().split(b", ")
            text = text.replace(b"null", b'"%b"') % tuple(spelled)
        yield b"," + text if start else text
