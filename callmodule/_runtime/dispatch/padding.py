"""Running a call on an executable for larger shapes: padding its arguments, and trimming its results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from callmodule._core.dtypes import Array
from callmodule._core.program import Request
from callmodule._core.signature import ArrayType, Shape
from callmodule._runtime.arrays import DeviceArray, shrunk
from callmodule._runtime.dispatch.planning import Plan
from callmodule._runtime.executable import Executable
from callmodule.errors import CallModuleError


class Call(NamedTuple):
    plan: Plan
    arguments: Sequence[Any]


def run(executable: Executable, call: Call, on_device: bool = False) -> tuple[Any, ...]:
    request, (plan, arguments) = executable.request, call
    if request == plan.exact:
        return executable.run(arguments, on_device)
    padded = [*arguments, true_sizes(request, plan.sizes)]
    for position, type_ in executable.inputs.items():
        # The executable makes room for a device array, on the device.
        if (argument := arguments[position]).shape != type_.shape and not isinstance(argument, DeviceArray):
            padded[position] = blank(type_)
            padded[position][window(argument.shape)] = argument
    return tuple(map(shrunk if on_device else _own, executable.run(padded, on_device), plan.results))


def blank(type_: ArrayType) -> Array:
    """An input that is all padding. No result depends on its values."""
    return np.zeros(*type_)


def true_sizes(request: Request, sizes: Mapping[str, int]) -> Array:
    """The argument that follows the inputs. An executable that masks nothing ignores it."""
    return np.array([sizes[name] for name in request.masked], np.int32)


def window(shape: Shape, axis: int | None = None, start: int = 0) -> tuple[Any, ...]:
    """The index of a part of this shape, which starts at 0 on every axis but one."""
    return (*(slice(start, start + size) if index == axis else slice(size) for index, size in enumerate(shape)), ...)


def _own(result: Array, shape: Shape) -> Array:
    return result if result.shape == shape else trimmed(result, shape)


def trimmed(result: Array, shape: Shape, axis: int | None = None, start: int = 0) -> Array:
    """A copy, so that nothing of the padding or of another call can be reached through it."""
    part = np.array(result[window(shape, axis, start)], order="C")
    if part.shape != shape:
        raise CallModuleError(f"padding made a result of shape {result.shape}, which cannot be trimmed to {shape}")
    return part
