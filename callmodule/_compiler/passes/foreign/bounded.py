"""Going between a value with bounded sizes and the static array that holds it, padding included."""

from collections.abc import Sequence

from callmodule import _ir as ir
from callmodule._ir import sized
from callmodule._ir.sized import Size


def varying_axes(type_: ir.Type) -> list[int]:
    return [axis for axis, size in enumerate(type_.shape) if size < 0]


def with_padding(value: ir.Value) -> ir.Value:
    """The value at its greatest shape. What lies past its true sizes may be anything."""
    if bounds := ir.bounds_of(value.type):
        varying = varying_axes(value.type)
        for count, axis in enumerate(varying, 1):
            value = _with_size(value, axis, bounds[axis], bounds, varying[count:])
    return value


def with_sizes(value: ir.Value, sizes: dict[int, Size]) -> ir.Value:
    """A static value, cut to the true size of each given axis."""
    bounds = value.type.shape
    for count, (axis, size) in enumerate(sizes.items(), 1):
        value = _with_size(value, axis, size, bounds, list(sizes)[:count])
    return value


def _with_size(value: ir.Value, axis: int, size: Size, bounds: Sequence[int], varying: list[int]) -> ir.Value:
    """`set_dimension_size`, whose result has these `varying` axes."""
    sizes = "".join("?x" if at in varying else f"{bound}x" for at, bound in enumerate(bounds))
    limits = ", ".join(str(bound) if at in varying else "?" for at, bound in enumerate(bounds))
    encoding = f", #stablehlo.bounds<{limits}>" if varying else ""
    type_ = ir.mlir.Type.parse(f"tensor<{sizes}{value.type.element_type}{encoding}>")
    return ir.emit("set_dimension_size", [value, sized.as_scalar(size)], type_, dimension=ir.i64(axis))
