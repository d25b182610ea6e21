"""Matrix products."""

from callmodule import _ir as ir
from callmodule._compiler.ops import padded
from callmodule._compiler.ops.batch import Batch, shifted
from callmodule._compiler.ops.bucket import Bucket
from callmodule._compiler.ops.record import Op
from callmodule._compiler.ops.site import Axes, Site, sizes_of
from callmodule._ir import array_ops as ops


def _numbers(op: ir.Op, left_rank: int) -> ir.DotNumbers:
    return ir.DotNumbers([], [], [left_rank - 1], [0]) if op.name == "stablehlo.dot" else ir.dot_numbers(op)


def _axes(site: Site) -> Axes:
    left_batch, right_batch, left_summed, right_summed = _numbers(site.op, len(site.operands[0]))
    left, right = left_batch + left_summed, right_batch + right_summed
    shared = tuple(site.link((0, ours), (1, theirs)) for ours, theirs in zip(left, right, strict=True))
    if any("f8E8M0" in str(value.type) for value in site.op.operands):
        site.keep_exact("sums in a type that has no zero", *sizes_of(shared[len(left_batch) :]))
    own = [
        (side, axis) for side in (0, 1) for axis in range(len(site.operands[side])) if axis not in (left, right)[side]
    ]
    return (*shared[: len(left_batch)], *map(site.link, own))


def _mask(bucket: Bucket, site: Site) -> None:
    # Both sides, since 0 x NaN is NaN.
    for side, summed in enumerate(_numbers(site.op, len(site.operands[0]))[2:]):
        sizes = [(axis, site.operands[side][axis]) for axis in summed]
        site.op.operands[side] = padded.masked(bucket, site.op.operands[side], sizes)
    padded.keep(bucket, site)


def _map(op: ir.Op, batch: Batch) -> list[ir.Value]:
    """An operand without rows stays as it is, so that the CPU's passes still find a weight there."""
    left, right = op.operands
    rank = len(batch.row_shape(left))
    numbers = _numbers(op, rank)
    left_paired, right_paired, left_summed, right_summed = (
        shifted(axes) if batch.has(side) else axes for axes, side in zip(numbers, [left, right] * 2, strict=True)
    )
    # The result has the paired axes, then the left operand's own, then the right one's.
    if batch.has(left) and batch.has(right):
        left_paired, right_paired, place = [0, *left_paired], [0, *right_paired], 0
    else:
        place = len(left_paired) if batch.has(left) else rank - len(left_summed)
    shape = op.result.type.shape
    shape.insert(place, batch.size)
    attributes = {name: op.attributes[name] for name in op.attributes}
    attributes["dot_dimension_numbers"] = ir.dot_attribute(
        ir.DotNumbers(left_paired, right_paired, left_summed, right_summed)
    )
    type_ = ir.tensor_type(tuple(shape), ir.dtype_of(op.result.type))
    return [ops.move_axis(ir.emit("dot_general", [left, right], type_, **attributes), place, 0)]


OPS = (Op(["dot", "dot_general"], _axes, _mask, _map),)
