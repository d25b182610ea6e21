"""Gathers and scatters. Mapped rows are a batching axis or a whole window, so no index can reach another row."""

from collections.abc import Sequence
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.ops import padded
from callmodule._compiler.ops.batch import Batch, shifted
from callmodule._compiler.ops.bucket import Bucket, index
from callmodule._compiler.ops.record import Op
from callmodule._compiler.ops.site import Axes, Dims, Link, Site, sizes_of
from callmodule._core.sizes import ONE, Size, constant
from callmodule._ir import array_ops as ops
from callmodule._ir.sized import INDEX
from callmodule._xla.mlir import stablehlo


class Lookup(NamedTuple):
    """What a gather and a scatter have in common. The window array is a gather's result, or a scatter's updates."""

    window: Dims
    """For each axis of the operand, the size of the part that one index names."""
    indexed: list[int]
    """The operand's axis for each element of an index."""
    vector_axis: int
    window_axes: dict[int, int]
    """For each axis of the operand that the window array keeps, its axis there."""
    index_axes: dict[int, int]
    """For each axis of the indices but the vector's, its axis in the window array."""
    batches: dict[int, int]
    """For each axis of the indices that is paired with one of the operand, that axis."""


def lookup(site: Site) -> Lookup:
    is_scatter = site.op.name == "stablehlo.scatter"
    numbers = ir.scatter_numbers(site.op) if is_scatter else ir.gather_numbers(site.op)
    offsets, dropped, operand_batch, index_batch, indexed, vector_axis = numbers
    count = len(site.op.results)
    operand, indices = site.operands[0], site.operands[count]
    kept = [axis for axis in range(len(operand)) if axis not in dropped + operand_batch]
    window_axes = dict(zip(kept, offsets, strict=True))
    own = [axis for axis in range(len(indices)) if axis != vector_axis]
    others = [axis for axis in range(len(own) + len(offsets)) if axis not in offsets]
    if is_scatter:
        updates = site.operands[count + 1]
        window = tuple(updates[window_axes[axis]] if axis in kept else ONE for axis in range(len(operand)))
    else:
        window = site.given(2, "slice_sizes")
    batches = dict(zip(index_batch, operand_batch, strict=True))
    return Lookup(window, indexed, vector_axis, window_axes, dict(zip(own, others, strict=True)), batches)


def _windows(site: Site, found: Lookup) -> Axes:
    """The axes of the window array."""
    count = len(site.op.results)
    for size, part in zip(site.operands[0], found.window, strict=True):
        site.findings.at_least(size, part)
    for axis, paired in found.batches.items():
        site.require(count, axis, site.operands[0][paired])
    if found.vector_axis < len(site.operands[count]):
        site.require(count, found.vector_axis, constant(len(found.indexed)))
    axes: dict[int, Link | Size] = {}
    for axis, target in found.index_axes.items():
        axes[target] = site.link((count, axis), *([(0, found.batches[axis])] if axis in found.batches else []))
    for axis, target in found.window_axes.items():
        axes[target] = site.link((0, axis)) if found.window[axis] == site.operands[0][axis] else found.window[axis]
    return tuple(axes[axis] for axis in sorted(axes))


def _gather(site: Site) -> Axes:
    found = lookup(site)
    for axis, part in enumerate(found.window):
        if axis not in found.window_axes:
            site.findings.same(part, ONE)
            site.keep_exact("drops an axis whose size varies", part)
    return _windows(site, found)


def _last_starts(bucket: Bucket, site: Site, found: Lookup, indices: ir.Value) -> ir.Value | None:
    """In the shape of the indices, the greatest that each may be. None if XLA's own bounds are the true ones."""
    shape = site.operands[0]
    if not any(bucket.varies(size) for axis in found.indexed for size in (shape[axis], found.window[axis])):
        return None
    lasts = [bucket.true(shape[axis] - found.window[axis]) for axis in found.indexed]
    return ops.per_index(lasts, indices, found.vector_axis)


def _mask_gather(bucket: Bucket, site: Site) -> None:
    op, found = site.op, lookup(site)
    if (lasts := _last_starts(bucket, site, found, op.operands[1])) is not None:
        op.operands[1] = ops.apply("minimum", ops.as_index(op.operands[1]), lasts)
    op.operands[0] = padded.with_room(bucket, op.operands[0], site.operands[0], found.window)
    if op.name == "stablehlo.dynamic_gather":
        padded.set_sizes(op, 2, bucket.rooms(found.window))
    if any(map(bucket.varies, site.operands[1])):
        ir.drop_attributes(op, *ir.INDEX_PROMISES)
    padded.keep(bucket, site)


def _map_gather(op: ir.Op, batch: Batch) -> list[ir.Value]:
    (source, indices), sizes = op.operands, ir.integers(op, "slice_sizes")
    window, collapsed, paired, index_paired, indexed, vector_axis = ir.gather_numbers(op)
    window, attributes = shifted(window), {}
    if batch.has(source):
        collapsed, paired, indexed = map(shifted, (collapsed, paired, indexed))
    if batch.has(indices):
        index_paired, vector_axis = shifted(index_paired), vector_axis + 1
        attributes["indices_are_sorted"] = ir.mlir.BoolAttr.get(False)
    if not batch.has(indices):
        window, sizes = [0, *window], [batch.size, *sizes]
    elif batch.has(source):
        paired, index_paired, sizes = [0, *paired], [0, *index_paired], [1, *sizes]
    numbers = stablehlo.GatherDimensionNumbers.get(window, collapsed, paired, index_paired, indexed, vector_axis)
    return batch.rebuild(op, op.operands, dimension_numbers=numbers, slice_sizes=ir.axes(sizes), **attributes)


def _scatter(site: Site) -> Axes:
    count = len(site.op.results)
    shape = sizes_of(site.links(range(count)))
    updates = sizes_of(_windows(site, lookup(site)))
    for position in range(count + 1, 2 * count + 1):
        site.require_shape(position, updates)
    found, indices = lookup(site), site.operands[count]
    if not found.indexed:
        loose = [indices[axis] for axis in found.index_axes if axis not in found.batches]
        site.keep_exact("has no index with which to drop the padding", *loose)
    if any(indices[axis] != ONE for axis in found.index_axes):
        partial = [found.window[axis] for axis in found.indexed if found.window[axis] != shape[axis]]
        site.keep_exact("writes several windows whose size varies", *partial)
    axes: list[Link | Size] = list(shape)
    whole = {
        axis: at
        for axis, at in found.window_axes.items()
        if found.window[axis] == shape[axis] and axis not in found.indexed
    }
    paired = {axis: own for own, axis in found.batches.items()}
    for axis, at in (whole | {axis: found.index_axes[own] for axis, own in paired.items()}).items():
        places = [place for each in range(count) for place in ((each, axis), (count + 1 + each, at))]
        axes[axis] = site.link(*places, *([(count, paired[axis])] if axis in paired else []))
    return tuple(axes)


def _mask_scatter(bucket: Bucket, site: Site) -> Sequence[ir.Value] | None:
    op, found, count, shape = site.op, lookup(site), len(site.results), site.operands[0]
    indices = op.operands[count]
    masks = [padded.is_real(bucket, indices.type.shape, enumerate(site.operands[count]))]
    if (lasts := _last_starts(bucket, site, found, indices)) is not None:
        masks.append(ir.compare("LE", ops.as_index(indices), lasts))
    for mask in (mask for mask in masks if mask is not None and found.indexed):
        # XLA drops an update whose index is out of bounds.
        indices = ops.apply("select", mask, ops.as_index(indices), -1)
        ir.drop_attributes(op, *ir.INDEX_PROMISES)
    olds = [padded.with_room(bucket, value, shape, found.window) for value in list(op.operands)[:count]]
    padded.set_operands(op, [*olds, indices])
    for result in op.results:
        padded.set_shape(result, olds[0].type.shape)
    partial = [
        axis for axis, own in enumerate(found.window) if bucket.varies(own) and not bucket.equal(own, shape[axis])
    ]
    if not partial:
        return None
    # The padding of such a window lands on real elements, which get their old values back.
    news = list(ir.rebuild(op, list(op.operands), op.results.types).results)
    for axis in partial:
        end = ops.apply("add", _start(found, indices, axis), bucket.true(found.window[axis]))
        is_before = ops.is_inside(olds[0].type.shape, {axis: end})
        news = [ops.apply("select", is_before, new, old) for new, old in zip(news, olds, strict=True)]
    return news


def _start(found: Lookup, indices: ir.Value, axis: int) -> ir.Value:
    """Where the windows start along an axis. If it is indexed, there is only one window."""
    if axis not in found.indexed:
        return index(0)
    vector = ops.reshape(ops.convert(indices, INDEX), [len(found.indexed)])
    return ops.item(vector, found.indexed.index(axis))


def _map_scatter(op: ir.Op, batch: Batch) -> list[ir.Value]:
    operands, count = list(op.operands), len(op.results)
    targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    window, inserted, paired, index_paired, indexed, vector_axis = ir.scatter_numbers(op)
    window, inserted, paired, indexed = map(shifted, (window, inserted, paired, indexed))
    attributes = {}
    if batch.has(indices):
        paired, index_paired, vector_axis = [0, *paired], [0, *shifted(index_paired)], vector_axis + 1
        attributes["indices_are_sorted"] = ir.mlir.BoolAttr.get(False)
    else:
        window = [0, *window]
    numbers = stablehlo.ScatterDimensionNumbers.get(window, inserted, paired, index_paired, indexed, vector_axis)
    operands = [*map(batch.rows, targets), indices, *map(batch.rows, updates)]
    return batch.rebuild(op, operands, scatter_dimension_numbers=numbers, **attributes)


OPS = (
    Op(["gather", "dynamic_gather"], _gather, _mask_gather, _map_gather),
    Op(["scatter"], _scatter, _mask_scatter, _map_scatter),
)
