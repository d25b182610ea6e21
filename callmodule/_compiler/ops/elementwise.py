"""Ops that compute each element from the same element of their operands."""

from callmodule import _ir as ir
from callmodule._compiler.ops import padded
from callmodule._compiler.ops.batch import Batch, row_by_row, same_op
from callmodule._compiler.ops.record import Op
from callmodule._compiler.ops.site import WORKS_ALONG, Axes, Site
from callmodule._core.sizes import constant


def _axes(site: Site) -> Axes:
    return site.links(position for position, shape in enumerate(site.operands) if shape)


def _map(op: ir.Op, batch: Batch) -> list[ir.Value]:
    shape = op.results[0].type.shape
    attributes = {"dimensions": ir.axes(range(len(shape) + 1))} if op.name == "stablehlo.map" else {}
    return batch.rebuild(op, [batch.rows(value, shape) for value in op.operands], **attributes)


def _bitcast(site: Site) -> Axes:
    """Between types of different widths, the last axis comes or goes."""
    shape, result = site.operands[0], site.op.result.type
    site.keep_exact(WORKS_ALONG, *shape[result.rank :])
    return (*site.links([0])[: result.rank], *map(constant, result.shape[len(shape) :]))


def _batch_norm(site: Site) -> Axes:
    along, links = ir.integer(site.op, "feature_index"), site.links([0])
    return (*links[:along], site.link((0, along), *((at, 0) for at in range(1, 5))), *links[along + 1 :])


def _map_batch_norm(op: ir.Op, batch: Batch) -> list[ir.Value]:
    if batch.has(*list(op.operands)[1:]):
        return row_by_row(op, batch)
    along = ir.i64(ir.integer(op, "feature_index") + 1)
    return batch.rebuild(op, op.operands, feature_index=along)


OPS = (
    Op(["batch_norm_inference"], _batch_norm, padded.keep, _map_batch_norm),
    Op(ir.ELEMENTWISE, _axes, padded.keep, _map),
    Op(["bitcast_convert"], _bitcast, padded.keep, same_op),
)
