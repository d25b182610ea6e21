"""Ops that combine or compare the elements of an axis: reductions, sorts and `top_k`."""

import math
from collections.abc import Sequence

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.ops import padded
from callmodule._compiler.ops.batch import Batch, along_dimension, prefixed, row_by_row, same_op, shifted
from callmodule._compiler.ops.bucket import Bucket
from callmodule._compiler.ops.record import Op
from callmodule._compiler.ops.site import WORKS_ALONG, Axes, Site
from callmodule._core.sizes import Size, constant
from callmodule._ir import array_ops as ops
from callmodule._ir.sized import INDEX

_LOG_ADD_EXP = (
    "select(NE(subtract(x,y),subtract(x,y)),add(x,y),"
    "add(maximum(x,y),log_plus_one(exponential(negate(abs(subtract(x,y)))))))"
)


def _name(op: ir.Op) -> str:
    return ir.reducer_name(op if len(op.regions) else ir.callee(op))


def _is_log_sum(op: ir.Op) -> bool:
    """Whether it reduces with JAX's `logaddexp`, from its identity."""
    block = ir.body(op if len(op.regions) else ir.callee(op))
    if len(block.arguments) != 2 or len(ir.ops(block)) != 11 or ir.number_of(op.operands[1]) != -math.inf:
        return False
    spelled, (*steps, end) = dict(zip(block.arguments, "xy", strict=True)), ir.ops(block)
    for step in steps:
        name = ir.comparison(step) if step.name == "stablehlo.compare" else ir.operation_name(step)
        spelled |= dict.fromkeys(step.results, f"{name}({','.join(spelled.get(v, '?') for v in step.operands)})")
    return spelled.get(end.operands[0]) == _LOG_ADD_EXP


def is_plain(op: ir.Op) -> bool:
    """Whether a reduction's initial value can stand in for its padding, once `require_identity` has passed."""
    return _name(op) in (*ir.IDENTITIES, "and", "maximum", "minimum", "or") or _is_log_sum(op)


def require_identity(site: Site, *sizes: Size) -> None:
    """How often XLA adds in the initial value depends on the shape, so a sum is masked only if it starts from 0."""
    op = site.op
    if (identity := ir.IDENTITIES.get(_name(op))) is None:
        return
    start = op.operands[1]
    while (copy := ir.producer_named(start, "broadcast_in_dim", "convert", "reshape")) is not None:
        start = copy.operands[0]
    if not ir.is_number(start, identity):
        site.keep_exact("starts from a value that changes its result", *sizes)


def _reduce(site: Site) -> Axes:
    links, reduced = site.links(range(len(site.op.results))), ir.integers(site.op, "dimensions")
    require_identity(site, *(site.operands[0][axis] for axis in reduced))
    return tuple(link for axis, link in enumerate(links) if axis not in reduced)


def _mask_reduce(bucket: Bucket, site: Site) -> Sequence[ir.Value] | None:
    op = site.op
    sizes = [(axis, site.operands[0][axis]) for axis in ir.integers(op, "dimensions")]
    padded.keep(bucket, site)
    if is_plain(op):
        op.operands[0] = padded.masked(bucket, op.operands[0], sizes, op.operands[1])
        return None
    mask = padded.is_real(bucket, op.operands[0].type.shape, sizes)
    return None if mask is None else _reduce_real(op, mask)


def _reduce_real(op: ir.Op, mask: ir.Value) -> Sequence[ir.Value]:
    """For a reducer whose identity is not known. The mask is reduced beside the values, to tell which are real."""
    count, operands, old = len(op.results), list(op.operands), ir.body(op)
    true, truths = ir.scalar(True, np.dtype(bool)), ir.tensor_type(tuple(op.results[0].type.shape), np.dtype(bool))
    values = [*operands[:count], mask, *operands[count:], true]
    new = ir.create(op.name, values, [*op.results.types, truths], {"dimensions": op.attributes["dimensions"]}, 1)
    with ir.region(new, [*old.arguments.types[:count], true.type] * 2) as arguments:
        (*lefts, is_left), (*rights, is_right) = arguments[: count + 1], arguments[count + 1 :]
        chosen = [
            ops.apply("select", is_right, ops.apply("select", is_left, both, right), left)
            for both, left, right in zip(ir.copy_body(old, lefts + rights), lefts, rights, strict=True)
        ]
        ir.give(*chosen, ops.apply("or", is_left, is_right))
    return list(new.results)[:count]


def map_reduction(op: ir.Op, batch: Batch) -> list[ir.Value]:
    """For `reduce`, `reduce_window` and `select_and_scatter`, whose last operands are the initial values."""
    operands, count = list(op.operands), len(op.results)
    arrays, initial = operands[:-count], operands[-count:]
    if batch.has(*initial):
        return row_by_row(op, batch)
    attributes = prefixed(op, window_dimensions=1, window_strides=1, base_dilations=1, window_dilations=1)
    if "padding" in op.attributes:
        attributes["padding"] = ir.dense(np.array([0, 0, *ir.integers(op, "padding")], np.int64).reshape(-1, 2))
    if op.name == "stablehlo.reduce":
        attributes["dimensions"] = ir.axes(shifted(ir.integers(op, "dimensions")))
    return batch.rebuild(op, [*map(batch.rows, arrays), *initial], **attributes)


def _sorted_axis(site: Site) -> int:
    return (ir.integer(site.op, "dimension") if "dimension" in site.op.attributes else -1) % len(site.operands[0])


def _sort(site: Site) -> Axes:
    return site.links(range(len(site.operands)), but=[_sorted_axis(site)])


def _mask_sort(bucket: Bucket, site: Site) -> Sequence[ir.Value] | None:
    padded.keep(bucket, site)
    return _sort_real(bucket, site.op, _sorted_axis(site), site.operands[0][_sorted_axis(site)])


def _sort_real(bucket: Bucket, op: ir.Op, axis: int, size: Size) -> Sequence[ir.Value] | None:
    """A further key sends the padding last. The new sort takes the op's region."""
    if (mask := padded.is_real(bucket, op.operands[0].type.shape, [(axis, size)])) is None:
        return None
    new = ir.rebuild(op, [*op.operands, mask], [*op.results.types, mask.type])
    block, truth = ir.body(new), ir.tensor_type((), np.dtype(bool))
    is_left, is_right = (block.add_argument(truth, op.location) for _ in range(2))
    end = ir.terminator(block)
    with ir.before(end):
        end.operands[0] = ops.apply("and", is_left, ops.apply("or", ops.apply("not", is_right), end.operands[0]))
    return list(new.results)[:-1]


def _top_k(site: Site) -> Axes:
    batch, size = site.links([0])[:-1], site.operands[0][-1]
    count = site.sizes(1)[0] if len(site.operands) > 1 else constant(site.op.results[0].type.shape[-1])
    site.findings.at_least(size, count)
    if "largest = false" in str(site.op):
        site.keep_exact(WORKS_ALONG, size, count)
    return (*batch, count)


def _mask_top_k(bucket: Bucket, site: Site) -> Sequence[ir.Value] | None:
    value, size, count = site.op.operands[0], site.operands[0][-1], site.results[0][-1]
    if not bucket.varies(size) and not bucket.varies(count):
        padded.keep(bucket, site)
        if len(site.operands) > 1:
            padded.set_sizes(site.op, 1, [bucket.fixed(count)])
        return None
    axis = value.type.rank - 1
    whole = ops.sort_descending(value, ops.iota(value.type.shape, axis, INDEX))
    with ir.before(whole):
        real = _sort_real(bucket, whole, axis, size)
    if real is None:
        return list(whole.results)
    whole.erase()
    return real


OPS = (
    Op(["reduce"], _reduce, _mask_reduce, map_reduction),
    Op(["sort"], _sort, _mask_sort, along_dimension),
    Op(["top_k", "topk", "dynamic_top_k"], _top_k, _mask_top_k, same_op),
)
