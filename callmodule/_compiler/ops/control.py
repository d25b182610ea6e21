"""Loops, branches and barriers. They are mapped in place, and only some of their results may have rows."""

import itertools
from collections.abc import Iterable

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.dependence import WHILE, condition_of, spread
from callmodule._compiler.ops import padded
from callmodule._compiler.ops.batch import Batch
from callmodule._compiler.ops.bucket import Bucket
from callmodule._compiler.ops.record import Op
from callmodule._compiler.ops.site import Axes, Link, Site, declared
from callmodule._ir import array_ops as ops


def _handed_on(site: Site) -> list[Axes]:
    return [site.links([position]) for position in range(len(site.operands))]


def _loop(site: Site) -> list[Axes]:
    shapes = [declared(site.findings, *pair) for pair in zip(site.op.results, site.operands, strict=True)]
    _, end = [site.follow(block, shapes) for block in ir.blocks(site.op)]
    for position, shape in enumerate(shapes):
        site.require_shape(position, shape)
        end.require_shape(position, shape)
    return _handed_on(site)


def _branch(site: Site) -> list[Axes]:
    ends = [site.follow(block, []) for block in ir.blocks(site.op)]
    shapes = [declared(site.findings, *pair) for pair in zip(site.op.results, ends[0].operands, strict=True)]
    for end, (position, shape) in itertools.product(ends, enumerate(shapes)):
        end.require_shape(position, shape)
    return [tuple(map(Link, shape)) for shape in shapes]


def _mask_loop(bucket: Bucket, site: Site) -> None:
    for block in ir.blocks(site.op):
        for argument, shape in zip(block.arguments, site.results, strict=True):
            padded.set_shape(argument, bucket.rooms(shape))
    padded.keep(bucket, site)


def _pass_rows(op: ir.Op, receivers: Iterable[ir.Value], batch: Batch) -> None:
    """Give rows to each operand whose receiver is mapped."""
    with ir.before(op):
        for index, receiver in enumerate(receivers):
            if batch.has(receiver):
                op.operands[index] = batch.rows(op.operands[index])


def _map_branch(op: ir.Op, batch: Batch) -> None:
    """All the rows take the same branch."""
    for block in ir.blocks(op):
        batch.map_block(block, batch)
        _pass_rows(ir.terminator(block), op.results, batch)
    batch.add_rows(op.results)


def _map_loop(op: ir.Op, batch: Batch) -> None:
    test, body = ir.blocks(op)
    if stops_apart := batch.has(condition_of(op)):
        _hold_finished_rows(op, batch)
    batch.add_rows([*test.arguments, *body.arguments, *op.results])
    batch.map_block(test, batch)
    batch.map_block(body, batch)
    _pass_rows(op, op.results, batch)
    _pass_rows(ir.terminator(body), op.results, batch)
    if stops_apart:
        end = ir.terminator(test)
        with ir.before(end):
            (end.operands[0],) = ir.reduce([end.operands[0]], [ir.scalar(False, np.dtype(bool))], [0], ["or"])


def _hold_finished_rows(loop: ir.Op, batch: Batch) -> None:
    """Make the body, which is not mapped yet, change nothing once the condition is false."""
    test, body = ir.blocks(loop)
    steps, end = ir.ops(body), ir.terminator(body)
    copies = dict(zip(test.arguments, body.arguments, strict=True))
    for op in ir.ops(test)[:-1]:
        ir.copy(op, ir.mlir.InsertionPoint(steps[0]), copies)
    goes_on = copies.get(condition_of(loop), condition_of(loop))
    with ir.before(end):
        for index, old in enumerate(body.arguments):
            if end.operands[index] != old:
                end.operands[index] = ops.apply("select", goes_on, end.operands[index], old)
    stop_unless(goes_on, [inner for step in steps for inner in ir.walk(step, WHILE) if batch.has(condition_of(inner))])
    spread(body, batch.mapped)


def stop_unless(is_reached: ir.Value, loops: Iterable[ir.Op]) -> None:
    """A loop might never end for the values of a row that would not reach it on its own."""
    for loop in loops:
        with ir.before(end := ir.terminator(ir.body(loop))):
            end.operands[0] = ops.apply("and", is_reached, condition_of(loop))


OPS = (
    Op(["while"], _loop, _mask_loop, _map_loop),
    Op(["case", "if"], _branch, padded.keep, _map_branch),
    Op(["optimization_barrier"], _handed_on, padded.keep, lambda op, batch: batch.add_rows(op.results)),
)
