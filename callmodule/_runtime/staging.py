"""Buffers that small calls reuse, since making a buffer costs more than copying a small array into one."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from callmodule._core import dtypes
from callmodule._core.dtypes import Array
from callmodule._core.signature import ArrayType
from callmodule._xla.client import Aval, Buffer, Devices, aligned_copies

_SMALL = 32 << 10


class Frame(NamedTuple):
    """The arguments of one call."""

    memories: list[Array]
    buffers: list[Buffer]
    is_in_place: bool
    """Whether the buffers use the memories, so that writing to those changes them."""


class Staging:
    """The frames of one executable: one for each call in flight."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._idle: list[Frame] = []  # list.pop and list.append need no lock.

    def fill(self, arrays: Sequence[Array]) -> Frame:
        try:
            frame = self._idle.pop()
        except IndexError:
            return self._new_frame(arrays)
        for memory, array in zip(frame.memories, arrays, strict=True):
            memory[...] = array
        return frame

    def release(self, frame: Frame) -> None:
        """Once the call has finished."""
        if frame.is_in_place:
            self._idle.append(frame)

    def _new_frame(self, arrays: Sequence[Array]) -> Frame:
        memories = aligned_copies(arrays)
        buffers = [self._devices.put(memory, self._devices.whole) for memory in memories]
        self._devices.wait(buffers)
        # Asking these buffers for their pointers would make jaxlib import jax.
        is_in_place = all(np.asarray(b).ctypes.data == m.ctypes.data for b, m in zip(buffers, memories, strict=True))
        return Frame(memories, buffers, is_in_place)


def are_small(types: Iterable[ArrayType]) -> bool:
    """Whether arrays of these types are worth staging, and can be read through the buffer protocol."""
    return all(dtypes.is_builtin(t.dtype) and 0 < math.prod(t.shape) * t.dtype.itemsize <= _SMALL for t in types)


def read(buffer: Buffer, aval: Aval) -> Array:
    """A copy of a small result. This waits for it, and raises if the call failed."""
    return np.ndarray(aval.shape, aval.dtype, bytearray(memoryview(buffer)))
