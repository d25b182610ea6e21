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


def store(matrices: ir.Value, scales: ir.Value | None = None, index: ir.Value | None = None) -> ir.Value:
    """Fixed matrices of [..., depth, columns] in float32, as they come back from their panels.

    `scales` multiply the columns. With `index`, it is only that entry of the first axis.
    """
    *leading, depth, columns = matrices.type.shape
    count = -(-columns // WIDTH)
    if missing := count * WIDTH - columns:
        zeros = ops.full([*leading, depth, missing], 0, ir.dtype_of(matrices.type))
        matrices = ops.concatenate([matrices, zeros], len(leading) + 1)
    panels = _swapped(ops.reshape(matrices, [*leading, depth, count, WIDTH]))
    (panels,) = stored.mark("panels", panels)
    if index is not None:
        starts = [index, *[ir.scalar(0, ir.dtype_of(index.type))] * (panels.type.rank - 1)]
        panels, leading = ops.dynamic_slice(panels, starts, [1, *panels.type.shape[1:]]), leading[1:]
    restored = ops.reshape(_swapped(panels), [*leading, depth, count * WIDTH])
    restored = ops.convert(ops.columns(restored, 0, columns) if missing else restored, FLOAT32)
    if scales is not None:
        restored = ops.apply("multiply", restored, ops.broadcast_to(scales, restored.type.shape))
    return stored.mark("restored", restored)[0]


def _swapped(value: ir.Value) -> ir.Value:
    rank = value.type.rank
    return ops.transpose(value, [*range(rank - 3), rank - 2, rank - 3, rank - 1])


class Stored(NamedTuple):
    view: View
    """Its axes are the batch, the panels, and a panel's elements."""
    scales: View | None
    index: ir.Value | None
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
    value, scales, index = ir.defining(weights.base).operands[0], None, None
    if (scaling := ir.producer_named(value, "multiply")) is not None:
        value, scales = scaling.operands[0], views.view_of(scaling.operands[1]).grouped([-1])
    value = ir.looking_through(value, "convert", "slice", "reshape", "transpose")
    if (choice := ir.producer_named(value, "dynamic_slice")) is not None:
        value, index = choice.operands[0], choice.operands[1]
    if not stored.is_marked(value, "panels"):
        return None
    count, length = value.type.shape[-3], math.prod(value.type.shape[-2:])
    batch = tuple(Piece(size, stride // (depth * columns) * count * length) for size, stride in weights.axes[0])
    base = ir.defining(value).operands[0]
    return Stored(View(base, (batch, *views.dense(base, [count, length]).axes)), scales, index)
