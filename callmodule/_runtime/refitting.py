"""Giving an array on a device more or less room. Its first elements along each axis stay."""

import functools
from typing import Any

import numpy as np

from callmodule._core import dtypes
from callmodule._core.signature import Shape
from callmodule._xla.client import Aval, Buffer, Devices


def refitted(buffer: Buffer, aval: Aval, room: Shape, devices: Devices) -> Buffer:
    return (_with_numpy if devices.host_memory else with_xla)(buffer, aval, room, devices)


def _with_numpy(buffer: Buffer, aval: Aval, room: Shape, devices: Devices) -> Buffer:
    kept, array = tuple(map(slice, map(min, aval.shape, room))), np.zeros(room, aval.dtype)
    array[kept] = devices.fetch(buffer, aval)[kept]
    return devices.put(array, devices.whole)


def with_xla(buffer: Buffer, aval: Aval, room: Shape, devices: Devices) -> Buffer:
    zero = devices.put(np.zeros((), aval.dtype), devices.whole)
    handler = devices.result_handler(Aval(room, aval.dtype), devices.whole)
    return _padding(aval, room, devices).execute_sharded([buffer, zero]).consume_with_handlers([handler])[0]


@functools.lru_cache(maxsize=256)
def _padding(aval: Aval, room: Shape, devices: Devices) -> Any:
    """An executable of one `pad`, whose negative amounts cut."""
    old, new, scalar = (dtypes.tensor_text(shape, aval.dtype) for shape in (aval.shape, room, ()))
    none, more = [0] * len(room), [size - own for size, own in zip(room, aval.shape, strict=True)]
    text = f"""func.func @main(%x: {old}, %zero: {scalar}) -> {new} {{
      %0 = stablehlo.pad %x, %zero, low = {none}, high = {more}, interior = {none} : ({old}, {scalar}) -> {new}
      return %0 : {new}
    }}"""
    return devices.compile(text, shardy=False)
