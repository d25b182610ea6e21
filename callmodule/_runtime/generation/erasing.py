"""Zeroing a stretch of one axis of an array, in place and on its device."""

import functools

import numpy as np

from callmodule._core.dtypes import DType, tensor_text
from callmodule._core.program import Interface, Parameter, Request
from callmodule._core.signature import ArrayType, Shape
from callmodule._runtime.arrays import DeviceArray
from callmodule._runtime.executable import Compiled, Executable
from callmodule._xla.client import Devices


class Eraser:
    def __init__(self, type_: ArrayType, axis: int, devices: Devices) -> None:
        index = ArrayType((), np.dtype(np.int32))
        self._loop = _executable(_loop(type_, axis), devices, (type_, index, index), type_)
        self._fill = _executable(_fill(type_), devices, (), type_)

    def zeros(self) -> DeviceArray:
        """An array that XLA owns, so that its first donation copies nothing."""
        array: DeviceArray = self._fill.run([], on_device=True)[0]
        return array

    def erased(self, array: DeviceArray, start: int, end: int) -> DeviceArray:
        """This uses up `array`."""
        bounds = [np.array(each, np.int32) for each in (start, end)]
        new: DeviceArray = self._loop.run([array, *bounds], on_device=True)[0]
        return new


eraser = functools.lru_cache(64)(Eraser)
"""A model's layers have the same types."""


def _executable(text: str, devices: Devices, arguments: tuple[ArrayType, ...], result: ArrayType) -> Executable:
    interface = Interface(tuple(Parameter("input", at) for at in range(len(arguments))), arguments, (result,))
    request = Request(tuple(each.shape for each in arguments), donated=(0,))
    return Executable(devices, Compiled(devices.compile(text, shardy=False), interface, 0), request=request)


def _zeros(shape: Shape, dtype: DType) -> str:
    scalar = tensor_text((), dtype)
    return f"""%none = stablehlo.constant dense<0> : tensor<i32>
      %zero = stablehlo.convert %none : (tensor<i32>) -> {scalar}
      %zeros = stablehlo.broadcast_in_dim %zero, dims = [] : ({scalar}) -> {tensor_text(shape, dtype)}"""


def _fill(type_: ArrayType) -> str:
    whole = tensor_text(*type_)
    return f"func.func @main() -> {whole} {{ {_zeros(*type_)} return %zeros : {whole} }}"


def _loop(type_: ArrayType, axis: int) -> str:
    """One place at a time, so the time goes with the stretch and not with the array."""
    shape, index = type_.shape, "tensor<i32>"
    whole, place = tensor_text(*type_), (*shape[:axis], 1, *shape[axis + 1 :])
    starts = ", ".join("%at" if each == axis else "%none" for each in range(len(shape)))
    return f"""func.func @main(%old: {whole} {{jax.buffer_donor = true}}, %start: {index}, %end: {index}) -> {whole} {{
      %done:2 = stablehlo.while(%array = %old, %at = %start) : {whole}, {index} cond {{
        %more = stablehlo.compare LT, %at, %end : ({index}, {index}) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      }} do {{
        {_zeros(place, type_.dtype)}
        %new = stablehlo.dynamic_update_slice %array, %zeros, {starts}
          : ({whole}, {tensor_text(place, type_.dtype)}, {", ".join([index] * len(shape))}) -> {whole}
        %one = stablehlo.constant dense<1> : {index}
        %next = stablehlo.add %at, %one : {index}
        stablehlo.return %new, %next : {whole}, {index}
      }}
      return %done#0 : {whole}
    }}"""
