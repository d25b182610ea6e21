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
    if executable.request == call.plan.exact:
        return executable.run(call.arguments, on_device)
    results = executable.run(arguments_for(executable, call), on_device)
    return tuple(map(shrunk if on_device else _own, results, call.plan.results))


def arguments_for(executable: Executable, call: Call) -> list[Any]:
    """Padded, and with the true sizes. For a stack, they are this call's row."""
    request, (plan, arguments) = executable.request, call
    padded = [*arguments, true_sizes(request, plan.sizes)]
    for position, type_ in executable.inputs.items():
        is_stacked = bool(request.stacked) and not executable.is_apart(position)
        argument, room = arguments[position], type_.shape[is_stacked:]
        # The executable makes room for a device array, on the device.
        if argument.shape != room and not isinstance(argument, DeviceArray):
            padded[position] = blank(ArrayType(room, type_.dtype))
            padded[position][window(argument.shape)] = argument
    return padded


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
