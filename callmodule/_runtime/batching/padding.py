"""Running calls on an executable for larger shapes: padding their arguments, and trimming their results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from callmodule._core import dtypes, signature
from callmodule._core.dtypes import Array
from callmodule._core.signature import Shape, Spec
from callmodule._runtime.arguments import conform
from callmodule._runtime.batching.planning import Plan
from callmodule._runtime.executable import Executable
from callmodule.errors import CallModuleError


class Call(NamedTuple):
    plan: Plan
    arguments: Sequence[Any]


class Stacking(NamedTuple):
    """How several calls share one run: their rows follow each other along a proved dimension."""

    dimension: str
    rows: int
    """How many the executable has."""
    output_axes: tuple[int | None, ...]


class Padding:
    def __init__(self, specs: Sequence[Spec], values: Mapping[Any, Any]) -> None:
        """`values` has the user's padding for inputs, by name or index. The others are padded with 0."""
        self._specs = specs
        self.values = {at: _value(value, specs[at]) for at, value in signature.by_position(specs, values).items()}

    def run(self, executable: Executable, call: Call) -> tuple[Array, ...]:
        if executable.request.shapes == call.plan.exact.shapes:
            return executable.run(call.arguments)
        results = executable.run(self._padded(executable.request.shapes, [call], None, [0]))
        return tuple(_trimmed(result, shape, None, 0) for result, shape in zip(results, call.plan.results, strict=True))

    def run_stacked(self, executable: Executable, calls: Sequence[Call], stacking: Stacking) -> list[tuple[Array, ...]]:
        starts = np.cumsum([0, *(call.plan.sizes[stacking.dimension] for call in calls[:-1])]).tolist()
        results = executable.run(self._padded(executable.request.shapes, calls, stacking.dimension, starts))

        def share(call: Call, start: int) -> tuple[Array, ...]:
            # A result may have several elements on its axis for each row.
            return tuple(
                _trimmed(result, shape, axis, 0 if axis is None else start * result.shape[axis] // stacking.rows)
                for result, shape, axis in zip(results, call.plan.results, stacking.output_axes, strict=True)
            )

        return list(map(share, calls, starts))

    def _padded(
        self, shapes: Sequence[Shape], calls: Sequence[Call], along: str | None, starts: Sequence[int]
    ) -> list[Any]:
        padded = list(calls[0].arguments)
        for at, spec in enumerate(self._specs):
            axis = spec.shape.index(along) if spec.shape and along in spec.shape else None
            if axis is not None or shapes[at] != padded[at].shape:
                padded[at] = np.full(shapes[at], self.values.get(at, 0), spec.dtype)
                for call, start in zip(calls, starts, strict=True):
                    padded[at][_window(call.arguments[at].shape, axis, start)] = call.arguments[at]
        return padded


def _value(value: Any, spec: Spec) -> Array:
    # 0 and 1 are the natural way to pad a mask, also a boolean one.
    if spec.dtype.kind == "b" and value in (0, 1):
        value = bool(value)
    # A huge padding, such as -1e9 for float16, stands for infinity.
    if dtypes.is_float(spec.dtype) and type(value) in (int, float):
        with np.errstate(over="ignore"):
            value = np.array(float(value)).astype(spec.dtype)
    return np.asarray(conform(value, Spec(f"the padding of {spec.name}", (), spec.dtype)))


def _window(shape: Shape, axis: int | None, start: int) -> tuple[Any, ...]:
    return (*(slice(start, start + size) if index == axis else slice(size) for index, size in enumerate(shape)), ...)


def _trimmed(result: Array, shape: Shape, axis: int | None, start: int) -> Array:
    """A copy, so that nothing of the padding or of another call can be reached through it."""
    trimmed = np.array(result[_window(shape, axis, start)], order="C")
    if trimmed.shape != shape:
        raise CallModuleError(f"padding made a result of shape {result.shape}, which cannot be trimmed to {shape}")
    return trimmed
