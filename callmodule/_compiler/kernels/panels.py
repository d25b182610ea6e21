"""Weights in the layout that the kernels read: [..., columns / 16, depth, 16].

The module computes the matrix back from its panels, so it keeps its meaning. A kernel takes the panels, and then
nothing uses those ops.
"""

import math
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32
from callmodule._compiler.kernels import views
from callmodule._compiler.kernels.views import Piece, View
from callmodule._compiler.passes.layouts import stored
from callmodule._ir import array_ops as ops

WIDTH = 16


def store(matrices: ir.Value, scales: ir.Value | None = None, layer: ir.Value | None = None) -> ir.Value:
    """Fixed matrices of [..., depth, columns] in float32, as they come back from their panels.

    `scales` multiply the columns. With `layer`, it is only that entry of the first axis.
    """
    *leading, depth, columns = matrices.type.shape
    panels, count, missing = _packed(matrices), -(-columns // WIDTH), -columns % WIDTH
    if layer is not None:
        starts = [layer, *[ir.scalar(0, ir.dtype_of(layer.type))] * (panels.type.rank - 1)]
        panels, leading = ops.dynamic_slice(panels, starts, [1, *panels.type.shape[1:]]), leading[1:]
    restored = ops.reshape(_swapped(panels), [*leading, depth, count * WIDTH])
    restored = ops.convert(ops.columns(restored, 0, columns) if missing else restored, FLOAT32)
    if scales is not None:
        restored = ops.apply("multiply", restored, ops.broadcast_to(scales, restored.type.shape))
    return stored.mark("restored", restored)[0]


def _packed(matrices: ir.Value) -> ir.Value:
    *leading, depth, columns = matrices.type.shape
    if missing := -columns % WIDTH:
        zeros = ops.full([*leading, depth, missing], 0, ir.dtype_of(matrices.type))
        matrices = ops.concatenate([matrices, zeros], len(leading) + 1)
    return stored.mark(
        "panels", _swapped(ops.reshape(matrices, [*leading, depth, (columns + missing) // WIDTH, WIDTH]))
    )[0]


def rows(table: ir.Value, indices: ir.Value, type_: ir.Type) -> ir.Value:
    """Those of a fixed table that indices of [..., 1] name, from the panels of its transpose."""
    (count, depth), last = table.type.shape, indices.type.rank - 1
    row = ops.apply("clamp", 0, ops.as_index(indices), count - 1)
    places = ops.concatenate([ops.apply("divide", row, WIDTH), ops.apply("remainder", row, WIDTH)], last)
    numbers = ir.gather_attribute(ir.GatherNumbers([last], [0, 2], [], [], [0, 2], last))
    operands = [_packed(ops.transpose(table, [1, 0])), places]
    return ir.emit("gather", operands, type_, dimension_numbers=numbers, slice_sizes=ir.axes([1, depth, 1]))


def _swapped(value: ir.Value) -> ir.Value:
    rank = value.type.rank
    return ops.transpose(value, [*range(rank - 3), rank - 2, rank - 3, rank - 1])


class Stored(NamedTuple):
    view: View
    """Its axes are the batch, the panels, and a panel's elements."""
    scales: View | None
    layer: ir.Value | None
    """Which entry of the base's first axis."""


def are_behind(value: ir.Value) -> bool:
    """Whether a weight was stored in panels. A convolution's is then finite."""
    return stored.is_marked(ir.looking_through(value, "reshape", "transpose"), "restored")


def find(weights: View) -> Stored | None:
    """For a view whose axes are the batch, the depth and the columns."""
    if weights.offset or not stored.is_marked(weights.base, "restored"):
        return None
    *_, depth, columns = weights.base.type.shape
    if weights.axes[1:] != views.dense(weights.base, [depth, columns]).axes:
        return None
    if any(piece.stride % (depth * columns) for piece in weights.axes[0]):
        return None
    value, scales, layer = ir.defining(weights.base).operands[0], None, None
    if (scaling := ir.producer_named(value, "multiply")) is not None:
        value, scales = scaling.operands[0], views.view_of(scaling.operands[1]).grouped([-1])
    value = ir.looking_through(value, "convert", "slice", "reshape", "transpose")
    if (choice := ir.producer_named(value, "dynamic_slice")) is not None:
        value, layer = choice.operands[0], choice.operands[1]
    if not stored.is_marked(value, "panels"):
        return None
    count, length = value.type.shape[-3], math.prod(value.type.shape[-2:])
    batch = tuple(Piece(size, stride // (depth * columns) * count * length) for size, stride in weights.axes[0])
    base = ir.defining(value).operands[0]
    return Stored(View(base, (batch, *views.dense(base, [count, length]).axes)), scales, layer)
