"""Convolutions and pooling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis import formulas
from callmodule._compiler.ops import padded, reducing
from callmodule._compiler.ops.batch import Batch, row_by_row
from callmodule._compiler.ops.bucket import Bucket
from callmodule._compiler.ops.record import Op
from callmodule._compiler.ops.site import Axes, Link, Site
from callmodule._compiler.passes.layouts import stored
from callmodule._core.sizes import ONE, ZERO, Size, constant
from callmodule._ir import array_ops as ops


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    window: Size
    stride: Size
    input_dilation: Size
    window_dilation: Size
    low: Size
    high: Size

    @property
    def reach(self) -> Size:
        return (self.window - ONE) * self.window_dilation + ONE

    def steps(self, size: Size) -> Size:
        padded = self.low + (size - ONE) * self.input_dilation + ONE + self.high
        return formulas.floor_divide(padded - self.reach, self.stride) + ONE

    def is_cumulative(self, size: Size) -> bool:
        """Whether the window has the size of the axis, and takes all before each element, all after it, or just all."""
        edges = ((size - ONE, ZERO), (ZERO, size - ONE), (ZERO, ZERO))
        return self[:4] == (size, ONE, ONE, ONE) and (self.low, self.high) in edges

    def sees_padding(self, size: Size) -> bool:
        """Whether the window of a real result can hold what pads a bucket."""
        if self.high != ZERO:
            return True
        return self.low == ZERO if self.is_cumulative(size) and self.window.variables else bool(self.low.variables)


_STILL = Sweep(ONE, ONE, ONE, ONE, ZERO, ZERO)
"""It takes one element at a time."""


def sweeps(site: Site) -> list[Sweep]:
    """For each spatial axis of a convolution, or for each axis of a pooling."""
    op = site.op
    if op.name == ir.CUSTOM_CALL:
        *columns, padding = (site.sizes(len(op.operands) - back) for back in (5, 4, 3, 2, 1))
        return list(map(Sweep, *columns, padding[::2], padding[1::2]))
    if "window_dimensions" in op.attributes:
        windows = tuple(map(constant, ir.integers(op, "window_dimensions")))
    else:
        windows = tuple(site.operands[1][axis] for axis in ir.convolution_numbers(op).kernel_spatial_dimensions)
    fixed = ir.window(op)
    columns = [
        tuple(map(constant, column)) for column in (fixed.strides, fixed.input_dilations, fixed.window_dilations)
    ]
    is_dynamic = op.name == "stablehlo.dynamic_conv"
    padding = site.sizes(2) if is_dynamic else tuple(constant(amount) for edge in fixed.padding for amount in edge)
    return list(map(Sweep, windows, *columns, padding[::2], padding[1::2]))


def _steps(site: Site, sweep: Sweep, size: Size) -> Size:
    # The formula for the steps does not hold for an empty input or window.
    site.findings.at_least(size, ONE)
    site.findings.at_least(sweep.window, ONE)
    if not (ir.operation_name(site.op).endswith("reduce_window") and sweep.is_cumulative(size)):
        site.keep_exact("has a window whose size or step varies", *sweep[:4])
    return sweep.steps(size)


def _settled(bucket: Bucket, sweep: Sweep, size: Size, steps: Size) -> Sweep:
    """The sweep over the padded axis. Nothing in it varies, and it takes at least the steps that there is room for."""
    room = constant(bucket.room(size))
    if bucket.varies(sweep.window):
        # A cumulative window grows with the axis.
        low, high = (ZERO if edge == ZERO else room - ONE for edge in (sweep.low, sweep.high))
        return sweep._replace(window=room, low=low, high=high)
    fixed = Sweep._make([*(constant(bucket.fixed(part)) for part in sweep[:4]), ZERO, ZERO])
    if bucket.varies(sweep.low):
        return fixed._replace(input_dilation=ONE)
    fixed = fixed._replace(low=constant(bucket.fixed(sweep.low)))
    if not bucket.varies(sweep.high):
        whole = fixed._replace(high=constant(bucket.fixed(sweep.high)))
        if bucket.fixed(whole.steps(room)) >= bucket.room(steps):
            return whole
    missing = _needed(bucket, fixed, steps) - bucket.fixed(fixed.low + (room - ONE) * fixed.input_dilation + ONE)
    return fixed._replace(high=constant(max(missing, 0)))


def _needed(bucket: Bucket, sweep: Sweep, steps: Size) -> int:
    """How many elements the windows of a padded result reach over."""
    return (bucket.room(steps) - 1) * bucket.fixed(sweep.stride) + bucket.fixed(sweep.reach)


def _lay_out(
    bucket: Bucket, site: Site, fills: Sequence[ir.Value], sources: Sequence[int], targets: Sequence[int]
) -> list[Sweep]:
    """Make the padding of the first operands what a window finds outside its input, and give the op's new sweeps.

    The windows move along the axes `sources` of the operands, which are the axes `targets` of the results.
    """
    op, shape, found = site.op, site.operands[0], sweeps(site)
    steps, rooms = [site.results[0][axis] for axis in targets], bucket.rooms(site.results[0])
    settled = [_settled(bucket, *each) for each in zip(found, (shape[axis] for axis in sources), steps, strict=True)]
    is_seen = [sweep[:1] + sweep[4:] != (ONE, ZERO, ZERO) for sweep in found]
    for position, fill in enumerate(fills):
        seen = [(axis, shape[axis]) for axis, sees in zip(sources, is_seen, strict=True) if sees]
        value = padded.masked(bucket, op.operands[position], seen, fill)
        for axis, sweep, count in zip(sources, found, steps, strict=True):
            if bucket.varies(sweep.low) and not bucket.varies(sweep.window):
                gaps = padded.with_axis([0] * len(shape), axis, bucket.fixed(sweep.input_dilation) - 1)
                value = ops.dilate(value, fill, gaps)
                value = padded.shifted(bucket, value, axis, sweep.low, _needed(bucket, sweep, count), fill)
        op.operands[position] = value
    for sweep, source, target in zip(settled, sources, targets, strict=True):
        rooms[target] = max(bucket.fixed(sweep.steps(constant(op.operands[0].type.shape[source]))), 0)
    for result in op.results:
        padded.set_shape(result, rooms)
    return settled


def _columns(bucket: Bucket, settled: Sequence[Sweep]) -> tuple[list[list[int]], np.ndarray]:
    """The first four fields of the sweeps, and their padding."""
    table = np.array([list(map(bucket.fixed, sweep)) for sweep in settled], np.int64).reshape(-1, len(Sweep._fields))
    return table[:, :4].T.tolist(), table[:, 4:]


def _convolution(site: Site) -> Axes:
    numbers, (image, kernel, *_) = ir.convolution_numbers(site.op), site.operands
    groups, batch_groups = (constant(ir.integer(site.op, f"{kind}_group_count")) for kind in ("feature", "batch"))
    batch, features = image[numbers.input_batch_dimension], kernel[numbers.kernel_output_feature_dimension]
    summed = kernel[numbers.kernel_input_feature_dimension] * groups
    site.require(0, numbers.input_feature_dimension, summed)
    if groups != ONE or batch_groups != ONE:
        site.keep_exact("splits the axis into groups", summed, features, batch if batch_groups != ONE else ONE)
    if stored.is_marked(site.op.operands[1], "not-finite"):
        spatial = (image[axis] for axis in numbers.input_spatial_dimensions)
        site.keep_exact("has a weight that is not finite, which zeros would make NaN", *spatial)
    result: dict[int, Link | Size] = {
        numbers.output_batch_dimension: site.link((0, numbers.input_batch_dimension))
        if batch_groups == ONE
        else formulas.floor_divide(batch, batch_groups),
        numbers.output_feature_dimension: features,
    }
    axes = zip(sweeps(site), numbers.input_spatial_dimensions, numbers.output_spatial_dimensions, strict=True)
    result |= {target: _steps(site, sweep, image[source]) for sweep, source, target in axes}
    return tuple(result[axis] for axis in sorted(result))


def _mask_convolution(bucket: Bucket, site: Site) -> None:
    op, numbers = site.op, ir.convolution_numbers(site.op)
    for side, axis in enumerate((numbers.input_feature_dimension, numbers.kernel_input_feature_dimension)):
        op.operands[side] = padded.masked(bucket, op.operands[side], [(axis, site.operands[side][axis])])
    axes = numbers.input_spatial_dimensions, numbers.output_spatial_dimensions
    (_, _, dilations, _), padding = _columns(bucket, _lay_out(bucket, site, [padded.zero(op.operands[0])], *axes))
    if "lhs_dilation" in op.attributes:
        op.attributes["lhs_dilation"] = ir.axes(dilations)
    if op.name == "stablehlo.dynamic_conv":
        padded.set_sizes(op, 2, padding.tolist())
    else:
        op.attributes["padding"] = ir.dense(padding)


def _map_convolution(op: ir.Op, batch: Batch) -> list[ir.Value]:
    """The rows join the convolution's own batch."""
    (image, kernel), numbers = op.operands, ir.convolution_numbers(op)
    if batch.has(kernel) or ir.integer(op, "batch_group_count") != 1:
        return row_by_row(op, batch)

    def joined(shape: Sequence[int], at: int) -> list[int]:
        return [size * batch.size if axis == at else size for axis, size in enumerate(shape)]

    before, after, shape = numbers.input_batch_dimension, numbers.output_batch_dimension, op.result.type.shape
    images = ops.reshape(ops.move_axis(image, 0, before), joined(batch.row_shape(image), before))
    type_ = ir.tensor_type(tuple(joined(shape, after)), ir.dtype_of(op.result.type))
    result = ir.rebuild(op, [images, kernel], [type_]).result
    return [ops.move_axis(ops.reshape(result, [*shape[:after], batch.size, *shape[after:]]), after, 0)]


def _reduce_window(site: Site) -> Axes:
    links, axes = site.links(range(len(site.op.results))), list[Link | Size]()
    reducing.require_identity(site, *site.operands[0])
    for sweep, size, link in zip(sweeps(site), site.operands[0], links, strict=True):
        if not reducing.is_plain(site.op) and sweep.sees_padding(size):
            site.keep_exact("has a reducer of its own, whose windows would reach the padding", size)
        steps = _steps(site, sweep, size)
        axes.append(link if sweep == _STILL else steps)
    return tuple(axes)


def _mask_reduce_window(bucket: Bucket, site: Site) -> None:
    op, count, axes = site.op, len(site.results), range(len(site.operands[0]))
    columns, padding = _columns(bucket, _lay_out(bucket, site, list(op.operands)[count : 2 * count], axes, axes))
    if op.name == ir.CUSTOM_CALL:
        for position, numbers in enumerate([*columns, padding.tolist()], 2 * count):
            padded.set_sizes(op, position, numbers)
    else:
        op.attributes["padding"] = ir.dense(padding)


def _select_and_scatter(site: Site) -> Axes:
    shape, adds = site.operands[0], ir.reducer_name(site.op, region=1) == "add"
    for axis, (sweep, size) in enumerate(zip(sweeps(site), shape, strict=True)):
        site.require(1, axis, _steps(site, sweep, size))
        if sweep.high != ZERO or not adds:
            site.keep_exact("could select the padding", size)
    return tuple(site.link((0, at), (1, at)) if sweep == _STILL else shape[at] for at, sweep in enumerate(sweeps(site)))


def _mask_select_and_scatter(bucket: Bucket, site: Site) -> None:
    """No real window reaches the padding, so it is enough that the others add nothing."""
    op, rooms = site.op, bucket.rooms(site.operands[0])
    steps = [bucket.fixed(sweep.steps(constant(room))) for sweep, room in zip(sweeps(site), rooms, strict=True)]
    op.operands[1] = padded.masked(bucket, padded.fit(op.operands[1], steps), enumerate(site.operands[1]))
    padded.keep(bucket, site)


OPS = (
    Op(["convolution", "dynamic_conv"], _convolution, _mask_convolution, _map_convolution),
    Op(["reduce_window", "dynamic_reduce_window"], _reduce_window, _mask_reduce_window, reducing.map_reduction),
    Op(["select_and_scatter"], _select_and_scatter, _mask_select_and_scatter, reducing.map_reduction),
)
