"""The few things that every rule does to a padded value."""

from collections.abc import Iterable, Sequence

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.ops.bucket import Bucket, index
from callmodule._compiler.ops.site import Site
from callmodule._core.sizes import Size
from callmodule._ir import array_ops as ops
from callmodule._ir.sized import INDEX


def zero(like: ir.Value) -> ir.Value:
    return ir.scalar(0, ir.dtype_of(like.type))


def fit(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    """The value with so much room."""
    if value.type.shape == list(shape):
        return value
    kept = list(map(min, value.type.shape, shape))
    value = value if kept == value.type.shape else ops.strided(value, [0] * len(kept), kept)
    return ops.pad(value, 0, [(0, size - old) for size, old in zip(shape, kept, strict=True)])


def with_axis(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def positions(count: int) -> ir.Value:
    return ops.iota([count], 0, INDEX)


def is_real(bucket: Bucket, shape: Sequence[int], sizes: Iterable[tuple[int, Size]]) -> ir.Value | None:
    """Where an array of this shape is inside the true size of each given axis. None if it is so everywhere."""
    true = {axis: bucket.true(size) for axis, size in sizes if bucket.span(size).least < shape[axis]}
    return ops.is_inside(shape, true) if true else None


def masked(
    bucket: Bucket, value: ir.Value, sizes: Iterable[tuple[int, Size]], fill: ir.Value | None = None
) -> ir.Value:
    """The value with `fill`, or zero, past the true size of each given axis."""
    if (mask := is_real(bucket, value.type.shape, sizes)) is None:
        return value
    return ops.apply("select", mask, value, ops.spread(zero(value) if fill is None else fill, value))


def shifted(bucket: Bucket, value: ir.Value, axis: int, by: Size, count: int, fill: ir.Value) -> ir.Value:
    """`count` elements along the axis, of which the one at `by` is the value's first. All around it is `fill`."""
    least, most = bucket.span(by)
    before, after = max(most, 0), max(count - least - value.type.shape[axis], 0)
    edges = [(before, after) if other == axis else (0, 0) for other in range(value.type.rank)]
    value, shape = ops.pad(value, fill, edges), with_axis(value.type.shape, axis, count)
    if least == most:
        return ops.strided(value, with_axis([0] * len(shape), axis, before - most), shape)
    start = ops.apply("subtract", index(before), bucket.true(by))
    return ops.dynamic_slice(value, starts_with(start, axis, len(shape)), shape)


def starts_with(start: ir.Value, axis: int, rank: int) -> list[ir.Value]:
    return [start if other == axis else index(0) for other in range(rank)]


def with_room(bucket: Bucket, value: ir.Value, shape: Sequence[Size], part: Sequence[Size]) -> ir.Value:
    """The value with so much room that XLA does not move a padded part that lies inside its true shape."""
    needed = [bucket.span(size - own).most + bucket.room(own) for size, own in zip(shape, part, strict=True)]
    return fit(value, list(map(max, value.type.shape, needed)))


def set_operands(op: ir.Op, values: Iterable[ir.Value], first: int = 0) -> None:
    for position, value in enumerate(values, first):
        op.operands[position] = value


def set_sizes(op: ir.Op, position: int, numbers: Sequence[int]) -> None:
    """Make an operand that gives sizes a constant, for refinement to read."""
    type_ = op.operands[position].type
    op.operands[position] = ir.constant(np.array(numbers, ir.dtype_of(type_)).reshape(type_.shape))


def set_shape(value: ir.Value, shape: Sequence[int]) -> None:
    if ir.shape_of(value.type) is not None:
        value.set_type(ir.tensor_type(tuple(shape), ir.dtype_of(value.type)))


def keep(bucket: Bucket, site: Site) -> None:
    """The rule for an op that does not see the padding."""
    op = site.op
    for result, shape in zip(op.results, site.results, strict=True):
        set_shape(result, bucket.rooms(shape))
    for position, shape in zip(ir.integers(op, "indices_of_shape_operands"), site.results, strict=False):
        set_sizes(op, position, bucket.rooms(shape))


def first_everywhere(value: ir.Value, axes: Sequence[int]) -> ir.Value:
    """The first entry along these axes, repeated to the value's shape."""
    shape = value.type.shape
    first = fit(value, [1 if axis in axes else size for axis, size in enumerate(shape)])
    return ops.broadcast(first, range(len(shape)), shape)
