"""Emitting array ops whose result types follow from their operands. Shapes are static unless a function says not."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from callmodule._core import dtypes
from callmodule._core.dtypes import DType
from callmodule._ir import building
from callmodule._ir.attributes import DotNumbers, dot_attribute
from callmodule._ir.building import axes, emit
from callmodule._ir.constants import constant, scalar
from callmodule._ir.handles import Op, Value
from callmodule._ir.types import dtype_of, shape_of, tensor_type
from callmodule._xla.mlir import ir as mlir
from callmodule._xla.mlir import stablehlo

_I32 = np.dtype(np.int32)


def _shaped(name: str, operands: Sequence[Value], shape: Sequence[Any], **attributes: Any) -> Value:
    return emit(name, operands, tensor_type(tuple(shape), dtype_of(operands[0].type)), **attributes)


def _i64(number: int) -> Any:
    return mlir.IntegerAttr.get(mlir.IntegerType.get_signless(64), number)


def apply(name: str, *operands: Value) -> Value:
    """An elementwise op, of any shape."""
    return emit(name, operands, operands[-1].type)


def convert(value: Value, dtype: DType) -> Value:
    return building.cast(value, tensor_type(shape_of(value.type), dtype))


def reshape(value: Value, shape: Sequence[int]) -> Value:
    return value if list(shape) == value.type.shape else _shaped("reshape", [value], shape)


def transpose(value: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return value
    return _shaped("transpose", [value], [value.type.shape[axis] for axis in order], permutation=axes(order))


def move_axis(value: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(value.type.rank) if axis != source]
    order.insert(destination, source)
    return transpose(value, order)


def broadcast(value: Value, along: Sequence[int], shape: Sequence[int]) -> Value:
    """`along` gives the result's axis for each of the value's."""
    return _shaped("broadcast_in_dim", [value], shape, broadcast_dimensions=axes(along))


def _sizes(value: Value, shape: Sequence[int]) -> Value:
    """`shape` as a vector. Where it is dynamic, it has the size of `value`."""
    parts = [
        constant(np.array([size], _I32)) if size >= 0 else reshape(building.dimension_size(value, axis), [1])
        for axis, size in enumerate(shape)
    ]
    return concatenate(parts, 0)


def concatenate(values: Sequence[Value], axis: int) -> Value:
    shape = values[0].type.shape
    shape[axis] = sum(value.type.shape[axis] for value in values)
    return _shaped("concatenate", values, shape, dimension=_i64(axis))


def strided(value: Value, starts: Sequence[int], shape: Sequence[int], strides: Sequence[int] | None = None) -> Value:
    """The slice of this shape."""
    strides = strides or [1] * len(shape)
    limits = [
        start + max((size - 1) * stride + 1, 0) for start, size, stride in zip(starts, shape, strides, strict=True)
    ]
    return _shaped(
        "slice", [value], shape, start_indices=axes(starts), limit_indices=axes(limits), strides=axes(strides)
    )


def columns(value: Value, start: int, count: int) -> Value:
    """A slice of the last axis. The other axes may be dynamic."""
    *rows, _ = value.type.shape
    starts = [0] * len(rows) + [start]
    if value.type.has_static_shape:
        return strided(value, starts, [*rows, count])
    bounds = (
        constant(np.array(starts, _I32)),
        _sizes(value, [*rows, start + count]),
        constant(np.ones(len(starts), _I32)),
    )
    return _shaped("real_dynamic_slice", [value, *bounds], [*(shape_of(value.type) or ())[:-1], count])


def pad(value: Value, fill: float | Value, edges: Sequence[Sequence[int]]) -> Value:
    """`edges` has how much goes before and after each axis."""
    return _pad(value, fill, edges, [0] * len(edges))


def dilate(value: Value, fill: float | Value, gaps: Sequence[int]) -> Value:
    """`gaps` has how much goes between the elements of each axis."""
    return _pad(value, fill, [(0, 0)] * len(gaps), gaps)


def _pad(value: Value, fill: float | Value, edges: Sequence[Sequence[int]], gaps: Sequence[int]) -> Value:
    if not any(map(any, edges)) and not any(gaps):
        return value
    low, high = zip(*edges, strict=True)
    sizes = zip(value.type.shape, edges, gaps, strict=True)
    shape = [size + sum(edge) + max(size - 1, 0) * gap for size, edge, gap in sizes]
    amounts = {"edge_padding_low": axes(low), "edge_padding_high": axes(high), "interior_padding": axes(gaps)}
    filler = scalar(fill, dtype_of(value.type)) if isinstance(fill, int | float) else fill
    return _shaped("pad", [value, filler], shape, **amounts)


def dynamic_slice(value: Value, starts: Sequence[Value], shape: Sequence[int]) -> Value:
    return _shaped("dynamic_slice", [value, *starts], shape, slice_sizes=axes(shape))


def update_slice(value: Value, update: Value, starts: Sequence[Value]) -> Value:
    return emit("dynamic_update_slice", [value, update, *starts], value.type)


def iota(shape: Sequence[int], axis: int, dtype: DType) -> Value:
    return emit("iota", [], tensor_type(tuple(shape), dtype), iota_dimension=_i64(axis))


def sort_descending(keys: Value, values: Value) -> Op:
    """A stable sort along the last axis, in the order of `top_k`."""
    attributes = {"dimension": _i64(keys.type.rank - 1), "is_stable": mlir.BoolAttr.get(True)}
    op = building.create("stablehlo.sort", [keys, values], [keys.type, values.type], attributes, regions=1)
    block = op.regions[0].blocks.append(*(tensor_type((), dtype_of(v.type)) for v in (keys, keys, values, values)))
    with mlir.InsertionPoint(block):
        is_before = building.compare("GT", block.arguments[0], block.arguments[1])
        if dtypes.is_float(dtype_of(keys.type)):
            is_before.owner.attributes["compare_type"] = stablehlo.ComparisonTypeAttr.get("TOTALORDER")
        building.create("stablehlo.return", [is_before], [])
    return op


def take(value: Value, indices: Value, axis: int = 0) -> Value:
    """The entries along an axis that a vector of indices names."""
    before, after = value.type.shape[:axis], value.type.shape[axis + 1 :]
    others = [other for other in range(value.type.rank) if other != axis]
    numbers = stablehlo.GatherDimensionNumbers.get(others, [axis], [], [], [axis], 1)
    shape, sizes = [*before, *indices.type.shape, *after], axes([*before, 1, *after])
    return _shaped("gather", [value, indices], shape, dimension_numbers=numbers, slice_sizes=sizes)


def matmul(left: Value, right: Value, dtype: DType | None = None) -> Value:
    """Of two matrices, or of two stacks of them. The result has the operands' dtype unless one is given."""
    batch = list(range(left.type.rank - 2))
    numbers = dot_attribute(DotNumbers(batch, batch, [len(batch) + 1], [len(batch)]))
    result = tensor_type((*left.type.shape[:-1], right.type.shape[-1]), dtype or dtype_of(left.type))
    return emit("dot_general", [left, right], result, dot_dimension_numbers=numbers)


def barrier(value: Value) -> Value:
    """It keeps XLA's simplifier from merging the ops on its two sides."""
    return apply("optimization_barrier", value)
