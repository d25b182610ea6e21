"""Ops that only move elements along an axis: slices, updates, padding, concatenation and reversal."""

from collections.abc import Sequence

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis import formulas
from callmodule._compiler.ops import padded
from callmodule._compiler.ops.batch import Batch, along_dimension, naming_axes, prefixed, shifted
from callmodule._compiler.ops.bucket import Bucket, index
from callmodule._compiler.ops.record import Op
from callmodule._compiler.ops.site import Axes, Dims, Link, Site
from callmodule._core import dtypes
from callmodule._core.sizes import ONE, ZERO, Size, constant
from callmodule._ir import array_ops as ops
from callmodule._ir.sized import INDEX
from callmodule._xla.mlir import stablehlo


def _slice_bounds(site: Site) -> tuple[Dims, Dims, Dims]:
    return site.given(1, "start_indices"), site.given(2, "limit_indices"), site.given(3, "strides")


def _slice(site: Site) -> Axes:
    axes: list[Link | Size] = []
    for axis, (size, start, limit, stride) in enumerate(zip(site.operands[0], *_slice_bounds(site), strict=True)):
        site.keep_exact("has a stride that varies", stride)
        site.findings.at_least(limit - start)
        if formulas.is_known(start):
            site.findings.at_least(start)
        site.findings.at_least(size, limit if formulas.is_known(start) else limit - start)
        is_whole = (start, limit, stride) == (ZERO, size, ONE)
        axes.append(site.link((0, axis)) if is_whole else formulas.floor_divide(limit - start + stride - ONE, stride))
    return tuple(axes)


def _mask_slice(bucket: Bucket, site: Site) -> ir.Value:
    op, (starts, limits, strides) = site.op, _slice_bounds(site)
    value, steps, shape = op.operands[0], list(map(bucket.fixed, strides)), bucket.rooms(site.results[0])
    if not all(map(formulas.is_known, starts)):
        given = [ops.item(op.operands[1], axis) for axis in range(len(starts))]
        part = [limit - start for start, limit in zip(starts, limits, strict=True)]
        value = padded.with_room(bucket, value, site.operands[0], part)
        value = ops.dynamic_slice(value, _clamped(bucket, site, given, part), bucket.rooms(part))
        starts = (ZERO,) * len(starts)
    for axis, (start, room, step) in enumerate(zip(starts, shape, steps, strict=True)):
        count = max((room - 1) * step + 1, 0)
        if start != ZERO or count != value.type.shape[axis]:
            value = padded.shifted(bucket, value, axis, -start, count, padded.zero(value))
    return ops.strided(value, [0] * len(shape), shape, steps) if set(steps) - {1} else value


def _map_slice(op: ir.Op, batch: Batch) -> list[ir.Value]:
    return batch.rebuild(op, op.operands, **prefixed(op, start_indices=0, limit_indices=batch.size, strides=1))


def _inside(site: Site, part: Dims) -> Dims:
    for size, wanted in zip(site.operands[0], part, strict=True):
        site.findings.at_least(size, wanted)
    return part


def _dynamic_slice(site: Site) -> Axes:
    return _inside(site, site.given(0, "slice_sizes"))


def _update_slice(site: Site) -> Axes:
    """Where the update is as large as the operand, it starts at 0 whatever its index is."""
    pairs = enumerate(zip(site.operands[0], _inside(site, site.operands[1]), strict=True))
    return tuple(site.link((0, axis), (1, axis)) if size == own else size for axis, (size, own) in pairs)


def _clamped(bucket: Bucket, site: Site, starts: Sequence[ir.Value], part: Sequence[Size]) -> list[ir.Value]:
    """Where a part of the first operand starts, once it is moved inside the true shape."""
    return [
        index(0)
        if bucket.equal(size, own)
        else ops.apply("clamp", index(0), ops.as_index(start), bucket.true(size - own))
        for start, size, own in zip(starts, site.operands[0], part, strict=True)
    ]


def _mask_dynamic_slice(bucket: Bucket, site: Site) -> ir.Value:
    value, *starts = site.op.operands
    return ops.dynamic_slice(value, _clamped(bucket, site, starts, site.results[0]), bucket.rooms(site.results[0]))


def _mask_update_slice(bucket: Bucket, site: Site) -> ir.Value:
    (value, update, *given), (shape, part, *_) = site.op.operands, site.operands
    value, starts = padded.with_room(bucket, value, shape, part), _clamped(bucket, site, given, part)
    partial = [(axis, own) for axis, own in enumerate(part) if not bucket.equal(own, shape[axis])]
    if (mask := padded.is_real(bucket, update.type.shape, partial)) is not None:
        update = ops.apply("select", mask, update, ops.dynamic_slice(value, starts, update.type.shape))
    return ops.update_slice(value, update, starts)


def _from_first_row(starts: Sequence[ir.Value]) -> list[ir.Value]:
    return [ir.scalar(0, ir.dtype_of(starts[0].type) if starts else INDEX), *starts]


def _starts_of_rows(starts: Sequence[ir.Value], shape: Sequence[int], window: Sequence[int], batch: Batch) -> ir.Value:
    """A matrix with each row's starts, moved so that the window fits. A scatter would drop one that does not."""
    dtype, columns = ir.dtype_of(starts[0].type), []
    for start, size, taken in zip(starts, shape, window, strict=True):
        last = min(size - taken, dtypes.integer_range(dtype)[1])
        column = batch.rows(start, [1])
        columns.append(ir.emit("clamp", [ir.scalar(0, dtype), column, ir.scalar(last, dtype)], column.type))
    return ops.convert(ops.concatenate(columns, 1), INDEX)


def _map_dynamic_slice(op: ir.Op, batch: Batch) -> list[ir.Value]:
    (source, *starts), sizes = op.operands, op.result.type.shape
    if not batch.has(*starts):
        return batch.rebuild(op, [source, *_from_first_row(starts)], slice_sizes=ir.axes([batch.size, *sizes]))
    indices, window = _starts_of_rows(starts, batch.row_shape(source), sizes, batch), shifted(range(len(sizes)))
    if batch.has(source):
        numbers, sizes = stablehlo.GatherDimensionNumbers.get(window, [], [0], [0], window, 1), [1, *sizes]
    else:
        numbers = stablehlo.GatherDimensionNumbers.get(window, [], [], [], list(range(len(sizes))), 1)
    type_ = batch.type_for(op.result.type)
    return [ir.emit("gather", [source, indices], type_, dimension_numbers=numbers, slice_sizes=ir.axes(sizes))]


def _map_update_slice(op: ir.Op, batch: Batch) -> list[ir.Value]:
    target, update, *starts = op.operands
    if not batch.has(*starts):
        return batch.rebuild(op, [batch.rows(target), batch.rows(update), *_from_first_row(starts)])
    indices = _starts_of_rows(starts, op.result.type.shape, batch.row_shape(update), batch)
    window = shifted(range(len(starts)))
    attributes = {
        "scatter_dimension_numbers": stablehlo.ScatterDimensionNumbers.get(window, [], [0], [0], window, 1),
        "unique_indices": ir.mlir.BoolAttr.get(True),
    }
    operands = [batch.rows(target), indices, batch.rows(update)]
    scatter = ir.create("stablehlo.scatter", operands, [operands[0].type], attributes, regions=1)
    with ir.region(scatter, [ir.tensor_type((), ir.dtype_of(target.type))] * 2) as (_, new):
        ir.give(new)
    return [scatter.result]


def _pad_amounts(site: Site) -> tuple[Dims, Dims, Dims]:
    return site.given(2, "edge_padding_low"), site.given(3, "edge_padding_high"), site.given(4, "interior_padding")


def _pad(site: Site) -> Axes:
    axes: list[Link | Size] = []
    for axis, (size, low, high, interior) in enumerate(zip(site.operands[0], *_pad_amounts(site), strict=True)):
        site.keep_exact("puts a varying number of elements between the others", interior)
        site.findings.at_least(interior)
        site.findings.at_least((size - ONE) * interior)
        is_kept = low == high == interior == ZERO
        axes.append(site.link((0, axis)) if is_kept else low + size + (size - ONE) * interior + high)
    return tuple(axes)


def _mask_pad(bucket: Bucket, site: Site) -> ir.Value:
    (value, fill, *_), (lows, highs, interiors) = site.op.operands, _pad_amounts(site)
    seen = [(axis, size) for axis, size in enumerate(site.operands[0]) if bucket.span(highs[axis]).most > 0]
    value = ops.dilate(padded.masked(bucket, value, seen, fill), fill, list(map(bucket.fixed, interiors)))
    edges = []
    for axis, (low, room) in enumerate(zip(lows, bucket.rooms(site.results[0]), strict=True)):
        if bucket.varies(low) or bucket.fixed(low) < 0 or bucket.fixed(low) + value.type.shape[axis] > room:
            value, low = padded.shifted(bucket, value, axis, low, room, fill), ZERO
        edges.append((bucket.fixed(low), room - bucket.fixed(low) - value.type.shape[axis]))
    return ops.pad(value, fill, edges)


def _map_pad(op: ir.Op, batch: Batch) -> list[ir.Value]:
    value, filler = op.operands
    amounts = prefixed(op, edge_padding_low=0, edge_padding_high=0, interior_padding=0)
    if not batch.has(filler):
        return batch.rebuild(op, op.operands, **amounts)
    # A pad takes one scalar, so each row's own is selected afterwards.
    shape, boolean = op.result.type.shape, np.dtype(bool)
    (padded,) = batch.rebuild(op, [batch.rows(value), ir.scalar(0, ir.dtype_of(value.type))], **amounts)
    trues = ops.full([batch.size, *batch.row_shape(value)], True, boolean)
    is_data = ir.emit(
        "pad", [trues, ir.scalar(False, boolean)], ir.tensor_type((batch.size, *shape), boolean), **amounts
    )
    return [ops.apply("select", is_data, padded, batch.rows(filler, shape))]


def _concatenate(site: Site) -> Axes:
    along, positions = ir.integer(site.op, "dimension"), range(len(site.operands))
    total = sum((shape[along] for shape in site.operands), ZERO)
    axes = range(len(site.operands[0]))
    return tuple(total if axis == along else site.link(*((at, axis) for at in positions)) for axis in axes)


def _mask_concatenate(bucket: Bucket, site: Site) -> ir.Value:
    axis, parts = ir.integer(site.op, "dimension"), list(site.op.operands)
    sizes = [shape[axis] for shape in site.operands]
    if not any(map(bucket.varies, sizes[:-1])):
        return ops.concatenate(parts, axis)
    starts = [sum(sizes[:count], ZERO) for count in range(1, len(parts))]
    room = max(bucket.span(start).most + bucket.room(size) for start, size in zip([ZERO, *starts], sizes, strict=True))
    value = padded.fit(parts[0], padded.with_axis(parts[0].type.shape, axis, room))
    # Each part overwrites the padding of the one before it.
    for start, part in zip(starts, parts[1:], strict=True):
        value = ops.update_slice(value, part, padded.starts_with(bucket.true(start), axis, value.type.rank))
    return value


def _reverse(site: Site) -> Axes:
    return site.links([0], but=ir.integers(site.op, "dimensions"))


def _mask_reverse(bucket: Bucket, site: Site) -> ir.Value:
    axes, value = ir.integers(site.op, "dimensions"), site.op.operands[0]
    value = ops.reverse(value, axes)
    for axis in axes:
        size, room = site.operands[0][axis], value.type.shape[axis]
        if bucket.varies(size):
            value = padded.shifted(bucket, value, axis, size - constant(room), room, padded.zero(value))
    return value


OPS = (
    Op(["slice", "real_dynamic_slice"], _slice, _mask_slice, _map_slice),
    Op(["dynamic_slice"], _dynamic_slice, _mask_dynamic_slice, _map_dynamic_slice),
    Op(["dynamic_update_slice"], _update_slice, _mask_update_slice, _map_update_slice),
    Op(["pad", "dynamic_pad"], _pad, _mask_pad, _map_pad),
    Op(["concatenate"], _concatenate, _mask_concatenate, along_dimension),
    Op(["reverse"], _reverse, _mask_reverse, naming_axes("dimensions")),
)
