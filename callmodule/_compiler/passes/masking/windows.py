"""The rules for convolutions and pooling."""

from collections.abc import Sequence

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.shapes.sites import Site
from callmodule._compiler.analysis.shapes.windows import Sweep, sweeps
from callmodule._compiler.passes.masking import padded
from callmodule._compiler.passes.masking.bucket import Bucket
from callmodule._core.sizes import ONE, ZERO, Size, constant
from callmodule._ir import array_ops as ops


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


def convolution(bucket: Bucket, site: Site) -> None:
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


def reduce_window(bucket: Bucket, site: Site) -> None:
    op, count, axes = site.op, len(site.results), range(len(site.operands[0]))
    columns, padding = _columns(bucket, _lay_out(bucket, site, list(op.operands)[count : 2 * count], axes, axes))
    if op.name == ir.CUSTOM_CALL:
        for position, numbers in enumerate([*columns, padding.tolist()], 2 * count):
            padded.set_sizes(op, position, numbers)
    else:
        op.attributes["padding"] = ir.dense(padding)


def select_and_scatter(bucket: Bucket, site: Site) -> None:
    """No real window reaches the padding, so it is enough that the others add nothing."""
    op, rooms = site.op, bucket.rooms(site.operands[0])
    steps = [bucket.fixed(sweep.steps(constant(room))) for sweep, room in zip(sweeps(site), rooms, strict=True)]
    op.operands[1] = padded.masked(bucket, padded.fit(op.operands[1], steps), enumerate(site.operands[1]))
    padded.keep(bucket, site)
