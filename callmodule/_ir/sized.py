"""Emitting array ops on shapes that are partly known. Refinement can fold every size that these compute."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from callmodule._core.dtypes import DType
from callmodule._ir import array_ops, building
from callmodule._ir.attributes import integer, integers
from callmodule._ir.building import axes, emit
from callmodule._ir.constants import constant, scalar
from callmodule._ir.handles import Type, Value
from callmodule._ir.known import SHORT, can_fold, known
from callmodule._ir.operations import defining, producer, producer_named
from callmodule._ir.types import dtype_of, element_count, tensor_type
from callmodule._xla.mlir import ir as mlir

Size: TypeAlias = int | Value
"""A number, or a scalar of the type INDEX."""
INDEX = np.dtype(np.int32)
_DEEPEST = 40
_ON_SIZES: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "divide": lambda left, right: abs(left) // abs(right) * (-1 if left * right < 0 else 1),
    "maximum": max,
    "minimum": min,
    "multiply": operator.mul,
    "subtract": operator.sub,
}


def i64(number: int) -> Any:
    return mlir.IntegerAttr.get(mlir.IntegerType.get_signless(64), number)


def type_of(sizes: Sequence[Size], dtype: DType) -> Type:
    return tensor_type(tuple(size if isinstance(size, int) else "?" for size in sizes), dtype)


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def size_of(value: Value, axis: int) -> Size:
    size: int = value.type.shape[axis]
    return size if size >= 0 else building.dimension_size(value, axis % value.type.rank)


def sizes_of(value: Value) -> list[Size]:
    return [size_of(value, axis) for axis in range(value.type.rank)]


def are_same(left: Size, right: Size) -> bool:
    """Whether that is plain to see."""
    if isinstance(left, int) or isinstance(right, int):
        return is_static(left, right) and left == right
    first, second = (producer_named(size, "get_dimension_size") for size in (left, right))
    if first is None or second is None:
        return left == right
    return first.operands[0] == second.operands[0] and integer(first, "dimension") == integer(second, "dimension")


def as_scalar(size: Size) -> Value:
    return scalar(np.clip(size, -(2**31), 2**31 - 1), INDEX) if isinstance(size, int) else size


def combine(name: str, left: Size, right: Size) -> Size:
    """By one of StableHLO's ops, whose `divide` rounds towards zero."""
    if isinstance(left, int) and isinstance(right, int):
        return _ON_SIZES[name](left, right)
    if are_same(right, 0 if name in ("add", "subtract") else 1) and name not in ("maximum", "minimum"):
        return left
    if are_same(left, 0 if name == "add" else 1) and name in ("add", "multiply"):
        return right
    return array_ops.apply(name, as_scalar(left), as_scalar(right))


def fold(name: str, sizes: Sequence[Size], start: int) -> Size:
    first: Size = start
    return functools.reduce(lambda left, right: combine(name, left, right), sizes, first)


def if_negative(size: Size, then: Size, otherwise: Size) -> Size:
    if isinstance(size, int):
        return then if size < 0 else otherwise
    return array_ops.apply("select", building.compare("LT", size, as_scalar(0)), as_scalar(then), as_scalar(otherwise))


def vector(sizes: Sequence[Size]) -> Value:
    if is_static(*sizes):
        return constant(np.array(sizes, INDEX))
    parts = [vector([size]) if isinstance(size, int) else array_ops.reshape(size, [1]) for size in sizes]
    return parts[0] if len(parts) == 1 else array_ops.concatenate(parts, 0)


def elements(value: Value, depth: int = 0) -> list[Size]:
    """Of a short array of integers, flat."""
    if (array := known(value)) is not None:
        return [int(number) for number in array.ravel()]
    if (count := element_count(value.type)) is None or count > SHORT:
        raise ValueError(f"a {value.type} cannot give sizes")
    op = producer_named(value, "concatenate", "convert", "reshape", "slice") if depth < _DEEPEST else None
    if op is not None and all(holds_sizes(each) for each in (value, *op.operands)):
        inner = [size for operand in op.operands for size in elements(operand, depth + 1)]
        if op.name == "stablehlo.slice":
            return inner[slice(*(integers(op, name)[0] for name in ("start_indices", "limit_indices", "strides")))]
        is_narrow = dtype_of(value.type) == INDEX
        return [(size + 2**31) % 2**32 - 2**31 if is_narrow and isinstance(size, int) else size for size in inner]
    flat = array_ops.convert(value, INDEX)
    if not value.type.rank:
        return [flat]
    flat = array_ops.reshape(flat, [count])
    return [array_ops.reshape(array_ops.strided(flat, [at], [1]), []) for at in range(count)]


def holds_sizes(value: Value) -> bool:
    is_short = (element_count(value.type) or SHORT + 1) <= SHORT
    return is_short and value.type.rank <= 1 and str(value.type.element_type) in ("i32", "i64")


def reshape(value: Value, sizes: Sequence[Size]) -> Value:
    type_ = type_of(sizes, dtype_of(value.type))
    if is_static(*sizes):
        return value if value.type == type_ else emit("reshape", [value], type_)
    return emit("dynamic_reshape", [value, vector(sizes)], type_)


def broadcast(value: Value, sizes: Sequence[Size], along: Sequence[int] | None = None) -> Value:
    """By default, as NumPy does."""
    along = range(len(sizes) - value.type.rank, len(sizes)) if along is None else along
    if list(along) == list(range(len(sizes))) and all(map(are_same, sizes_of(value), sizes)):
        return value
    type_ = type_of(sizes, dtype_of(value.type))
    if is_static(*sizes) and value.type.has_static_shape:
        return emit("broadcast_in_dim", [value], type_, broadcast_dimensions=axes(along))
    return emit("dynamic_broadcast_in_dim", [value, vector(sizes)], type_, broadcast_dimensions=axes(along))


def common_shape(*shapes: Sequence[Size]) -> list[Size]:
    """What the shapes broadcast to. If they do not, the broadcast itself fails."""
    result: list[Size] = []
    for axis in range(-max(map(len, shapes)), 0):
        first, *others = [shape[axis] for shape in shapes if -axis <= len(shape) and not are_same(shape[axis], 1)] or [
            1
        ]
        for other in others:
            if not are_same(first, other) and not is_static(first):
                first = other if is_static(other) else _broadcast_size(first, other)
        result.append(first)
    return result


def _broadcast_size(first: Size, second: Size) -> Size:
    """The greater, unless one is 0."""
    is_filled = combine("minimum", combine("minimum", first, 1), combine("minimum", second, 1))
    return combine("multiply", combine("maximum", first, second), is_filled)


def broadcast_all(*values: Value) -> list[Value]:
    sizes = common_shape(*map(sizes_of, values))
    return [broadcast(value, sizes) for value in values]


def full_like(like: Value, number: float) -> Value:
    return broadcast(scalar(number, dtype_of(like.type)), sizes_of(like))


def iota(sizes: Sequence[Size], axis: int, dtype: DType) -> Value:
    name, operands = ("iota", []) if is_static(*sizes) else ("dynamic_iota", [vector(sizes)])
    return emit(name, operands, type_of(sizes, dtype), iota_dimension=i64(axis))


def transpose(value: Value, order: Sequence[int]) -> Value:
    type_ = mlir.RankedTensorType.get([value.type.shape[axis] for axis in order], value.type.element_type)
    return emit("transpose", [value], type_, permutation=axes(order))


def concatenate(values: Sequence[Value], axis: int) -> Value:
    columns = list(zip(*(value.type.shape for value in values), strict=True))
    shape = list(map(max, columns))
    shape[axis] = min(columns[axis]) if min(columns[axis]) < 0 else sum(columns[axis])
    return emit(
        "concatenate", values, mlir.RankedTensorType.get(shape, values[0].type.element_type), dimension=i64(axis)
    )


def part(value: Value, starts: Sequence[Size], counts: Sequence[Size], strides: Sequence[int] | None = None) -> Value:
    """`counts` elements along each axis. A start may depend on data."""
    strides = strides or [1] * len(starts)
    extents = [
        count
        if stride == 1
        else combine("maximum", combine("subtract", combine("multiply", count, stride), stride - 1), 0)
        for count, stride in zip(counts, strides, strict=True)
    ]
    type_ = type_of(counts, dtype_of(value.type))
    if is_static(*starts, *counts) and value.type.has_static_shape:
        limits = axes(start + extent for start, extent in zip(starts, extents, strict=True))  # type: ignore[operator]
        return emit("slice", [value], type_, start_indices=axes(starts), limit_indices=limits, strides=axes(strides))  # type: ignore[arg-type]
    first = vector(starts)
    return emit(
        "real_dynamic_slice", [value, first, array_ops.apply("add", first, vector(extents)), vector(strides)], type_
    )


def along(value: Value, axis: int, start: Size, count: Size) -> Value:
    """A part of one axis."""
    starts, counts = list[Size]([0] * value.type.rank), sizes_of(value)
    starts[axis], counts[axis] = start, count
    return part(value, starts, counts)


def require(truth: Value, message: str) -> None:
    """Refuse the shapes for which this scalar is false."""
    attributes = {
        "call_target_name": mlir.StringAttr.get("shape_assertion"),
        "has_side_effect": mlir.BoolAttr.get(True),
        "error_message": mlir.StringAttr.get(message.replace("{", "(").replace("}", ")")),
    }
    building.create("stablehlo.custom_call", [truth], [], attributes)


def require_equal(size: Size, wanted: Size, message: str) -> None:
    if not are_same(size, wanted):
        require(building.compare("EQ", as_scalar(size), as_scalar(wanted)), message)


def require_at_least(size: Size, least: Size, message: str) -> None:
    if not (isinstance(size, int) and isinstance(least, int) and size >= least):
        require_of_sizes(building.compare("GE", as_scalar(size), as_scalar(least)), message)


def require_of_sizes(truth: Value, message: str) -> None:
    """What refinement cannot make a constant, such as data, is not checked."""
    if not known(truth) and _follows_from_sizes(truth, can_fold):
        require(truth, message)


def is_of_sizes(value: Value) -> bool:
    """Whether it depends on no array's data."""
    return _follows_from_sizes(value, lambda each: (op := producer(each)) is not None and op.name != "func.call")


def _follows_from_sizes(value: Value, is_followed: Callable[[Value], bool]) -> bool:
    seen, pending = set(), [value]
    while pending:
        if (top := pending.pop()) not in seen and not producer_named(top, "get_dimension_size"):
            if not is_followed(top):
                return False
            pending += defining(top).operands
        seen.add(top)
    return True


def is_plain_size(value: Value, depth: int = 8) -> bool:
    """Whether it is plain to see that these integers are not negative, unless they overflow."""
    if (array := known(value)) is not None:
        return bool((array >= 0).all())
    op = (
        producer_named(value, "add", "convert", "divide", "get_dimension_size", "multiply", "reshape")
        if depth
        else None
    )
    if op is None or not holds_sizes(value):
        return False
    return op.name == "stablehlo.get_dimension_size" or all(is_plain_size(each, depth - 1) for each in op.operands)
