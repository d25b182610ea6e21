"""Arrays on a device: results that stay there, and arguments."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from callmodule._core import dlpack, dtypes
from callmodule._core.dtypes import Array, DType
from callmodule._core.signature import Shape, describe
from callmodule._runtime.refitting import refitted
from callmodule._runtime.residents import Resident
from callmodule._xla.client import Aval, Buffer, Devices, Placement, aligned_copies, refuse_after_fork
from callmodule.errors import ArgumentError


class DeviceArray:
    """An array that stays on a device. Pass it to the next call, or read it with `numpy.asarray` or DLPack."""

    __slots__ = ("_buffer", "_devices", "_lock", "_memory", "_room", "dtype", "shape")

    def __init__(
        self, buffer: Buffer, shape: Shape, dtype: DType, devices: Devices, memory: Array | None = None
    ) -> None:
        self._buffer = buffer
        self._memory = memory
        self._devices = devices
        self._lock = threading.RLock()
        """Held while the memory is read, since a donation would free it."""
        self._room = shape
        """The buffer's own shape. It is larger if the array is the result of a padded call."""
        self.shape = shape
        self.dtype = dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("reading an array from its device makes a copy")
        refuse_after_fork()
        with self._lock:
            buffer, aval = self._live_buffer(), Aval(self._room, self.dtype)
            whole = self._devices.fetch(buffer, aval) if self._memory is None else self._memory
            return np.array(whole[tuple(map(slice, self.shape))], dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """A copy on the host. A consumer may write to what it gets, and a donation would free the original."""
        if copy is False:
            raise BufferError("reading an array from its device makes a copy")
        return dlpack.export(np.asarray(self), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST

    def __repr__(self) -> str:
        state = "donated" if self._buffer is None else f"on {self._devices.platform}"
        return f"DeviceArray({describe(self.shape, self.dtype)}, {state})"

    def _live_buffer(self) -> Buffer:
        buffer = self._buffer
        if buffer is None or buffer.is_deleted():
            raise ArgumentError(f"this {describe(self.shape, self.dtype)} array was donated to an earlier call")
        return buffer


def devices_of(array: DeviceArray) -> Devices:
    return array._devices


def shrunk(result: DeviceArray, shape: Shape) -> DeviceArray:
    """A padded call's new result, with its true shape."""
    result.shape = shape
    return result


def buffer_for(argument: "Argument", devices: Devices, placement: Placement, room: Shape, *, copy: bool) -> Buffer:
    """The argument as an executable takes it. With `copy`, the buffer is not a NumPy array's own memory.

    A device array is given the shape `room`, and any other argument must have it.
    """
    if isinstance(argument, np.ndarray):
        return devices.put(np.asarray(argument, order="C"), placement, copy=copy)
    if isinstance(argument, Resident):
        return argument.placed(placement)
    if devices is not argument._devices or placement.tiles is not None:
        array = np.asarray(argument)
        edges = [(0, size - own) for size, own in zip(room, array.shape, strict=True)]
        return devices.put(array if array.shape == room else np.pad(array, edges), placement)
    if argument._room == room:
        return argument._live_buffer()
    with argument._lock:
        return refitted(argument._live_buffer(), Aval(argument._room, argument.dtype), room, devices)


@contextlib.contextmanager
def donating(arguments: Iterable[object]) -> Iterator[None]:
    """No other thread reads the device arrays among `arguments` in the block. If it succeeds, they are used up."""
    # Every thread takes the locks in the same order, so two donations cannot wait for each other.
    donated = sorted((argument for argument in arguments if isinstance(argument, DeviceArray)), key=id)
    held = []
    try:  # An ExitStack takes five times as long, and a step of eight sequences may have 500 arrays.
        for array in donated:
            array._lock.acquire()
            held.append(array._lock)
        yield
        for array in donated:
            array._buffer = None
    finally:
        for lock in held:
            lock.release()


def upload(array: Array, devices: Devices) -> DeviceArray:
    dtypes.to_mlir(array.dtype)
    (copy,) = aligned_copies([array])
    buffer = devices.put(copy, devices.whole)
    buffer.block_until_ready()
    return DeviceArray(buffer, array.shape, array.dtype, devices, copy if devices.host_memory else None)


Argument: TypeAlias = Array | DeviceArray | Resident
