"""Measuring how deeply a module nests before it is parsed. MLIR and XLA recurse, and crash or crawl on a deep one."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from callmodule._core import limits
from callmodule.errors import CallModuleError

_STRINGS_AND_COMMENTS = re.compile(rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//[^\n]*|->|=>|[<>]=')
_IR_SECTION = 4
_HARMLESS_BYTES = 32 << 10
"""So few bytes of ops cannot nest deeply enough to do harm before `validate` refuses them."""
_ATTRIBUTES, _RESULTS, _OPERANDS, _SUCCESSORS, _REGIONS, _USE_ORDERS, _PROPERTIES = (1 << bit for bit in range(7))


def check_text(text: bytes) -> None:
    code = _STRINGS_AND_COMMENTS.sub(b"", text)
    brackets = np.frombuffer(code.translate(None, bytes(set(range(256)) - set(b"([{<>}])"))), np.uint8)
    depth = np.cumsum(np.where(np.isin(brackets, list(b"([{<")), 1, -1))
    # Measured from the lowest point so far, since stray closing brackets must not hide later nesting.
    if depth.size and (deepest := (depth - np.minimum.accumulate(depth)).max()) > limits.BRACKET_DEPTH:
        raise CallModuleError(f"brackets are nested {deepest} deep; the limit is {limits.BRACKET_DEPTH}")


def check_bytecode(data: bytes) -> None:
    """Bytecode that cannot be followed is left for MLIR to report."""
    with contextlib.suppress(IndexError, ValueError):
        reader = _Bytecode(data)
        if reader.find_ops() <= _HARMLESS_BYTES:
            return
        open_ops = [reader.block()]
        while open_ops:
            if (inner := next(open_ops[-1], None)) is None:
                open_ops.pop()
            else:
                open_ops.append(inner)
            # The module and the function are two more levels.
            if len(open_ops) > limits.REGION_DEPTH + 3:
                raise CallModuleError(f"regions are nested deeper than the limit of {limits.REGION_DEPTH}")


class _Bytecode:
    """Steps over MLIR's bytecode, of versions 0 to 6."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 4
        self._version = self._number()
        self._at = data.index(0, self._at) + 1

    def _byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]

    def _number(self) -> int:
        """The trailing zeros of its first byte count the bytes that follow."""
        first = self._byte()
        if first & 1:
            return first >> 1
        size = (first & -first).bit_length() or 9
        self._at += size - 1
        return int.from_bytes(self._data[self._at - size : self._at], "little") >> min(size, 8)

    def _skip(self, count: int) -> int:
        for _ in range(count):
            self._number()
        return count

    def _section(self) -> tuple[int, int]:
        kind, size = self._byte(), self._number()
        if kind & 0x80:
            alignment = self._number() or 1
            self._at += -self._at % alignment
        return kind & 0x7F, size

    def find_ops(self) -> int:
        """Go to the section of ops, and give its size."""
        while (section := self._section())[0] != _IR_SECTION:
            self._at += section[1]
        return section[1] if self._version <= 6 else 0

    def _use_orders(self, values: int) -> None:
        for _ in range(self._number() if values > 1 else 1):
            self._skip(values > 1)
            self._skip(self._number() >> 1)

    def block(self) -> Iterator[Any]:
        """Yields a walk over the regions of each op that has any. The caller must finish it before going on."""
        count, has_arguments = divmod(self._number(), 2)
        if has_arguments:
            arguments = self._number()
            for _ in range(arguments):
                self._skip(self._number() & 1 or self._version < 4)
            if self._version >= 3 and self._byte():
                self._use_orders(arguments)
        for _ in range(count):
            self._number()
            mask = self._byte()
            self._skip(1 + bool(mask & _ATTRIBUTES) + bool(mask & _PROPERTIES))
            results, _, _ = [
                self._skip(self._number()) if mask & bit else 0 for bit in (_RESULTS, _OPERANDS, _SUCCESSORS)
            ]
            if mask & _USE_ORDERS:
                self._use_orders(results)
            if mask & _REGIONS:
                yield self._regions()

    def _regions(self) -> Iterator[Any]:
        count, is_isolated = divmod(self._number(), 2)
        if is_isolated and self._version >= 2:
            self._section()
        for _ in range(count):
            blocks = self._number()
            self._skip(blocks > 0)
            for _ in range(blocks):
                yield from self.block()
