"""Products, with a weight or between activations."""

import math
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32
from callmodule._compiler.kernels import calls, panels, views
from callmodule._compiler.kernels.calls import Call, Outer, Result
from callmodule._compiler.kernels.programs import Program
from callmodule._compiler.kernels.views import Axis, Unfit, View
from callmodule._ir import array_ops as ops

_LEAST_COLUMNS, _LEAST_DEPTH = 8, 4
"""Below these, most of a tile would be wasted."""


class Side(NamedTuple):
    """An operand of a product, and which of its axes are of each kind."""

    value: ir.Value
    batch: list[int]
    free: list[int]
    summed: list[int]
    in_result: range
    """Where its free axes go."""

    def size(self, axes: list[int]) -> int:
        shape = self.value.type.shape
        return math.prod(shape[at] for at in axes)

    @property
    def is_too_small(self) -> bool:
        """To give a kernel's columns."""
        return self.size(self.free) < _LEAST_COLUMNS or self.size(self.summed) < _LEAST_DEPTH

    def as_rows(self) -> View:
        """[batch, free, summed], with the last adjacent."""
        view = views.view_of(self.value).grouped(self.batch, self.free, self.summed)
        return (
            view if views.is_adjacent(view.axes[2]) else views.in_order(self.value, self.batch, self.free, self.summed)
        )

    def as_columns(self) -> View:
        """[batch, summed, free], with one stride for each of the last two."""
        view = views.view_of(self.value).grouped(self.batch, self.summed, self.free)
        is_plain = max(map(len, view.axes[1:])) <= 1
        return view if is_plain else views.in_order(self.value, self.batch, self.summed, self.free)


def sides(op: ir.Op, leading: int = 0) -> tuple[Side, Side]:
    """That operand comes first, and its own order of axes decides the order of the sum."""
    numbers, found, start = ir.dot_numbers(op), [], len(ir.dot_numbers(op).lhs_batching_dimensions)
    order = sorted(range(len(numbers[2])), key=numbers[2 + leading].__getitem__)
    for value, batch, summed in zip(op.operands, numbers[:2], numbers[2:], strict=True):
        free = [at for at in range(value.type.rank) if at not in batch and at not in summed]
        found.append(Side(value, batch, free, [summed[at] for at in order], range(start, start := start + len(free))))
    return found[leading], found[1 - leading]


def result_axes(op: ir.Op, rows: Side, columns: Side) -> tuple[Axis, ...]:
    return views.whole(op.result).grouped([*range(len(rows.batch)), *rows.in_result], columns.in_result).axes


def beside(matrices: View, rows: int) -> View:
    """With a first axis that counts each batch's rows too."""
    return matrices.with_axes(views.joined(matrices.axes[0], views.repeated(rows)), *matrices.axes[1:])


def plan(op: ir.Op) -> Call:
    first, second = sides(op)
    is_narrow = second.size(second.free) < min(_LEAST_COLUMNS, first.size(first.free))
    if not panels.are_behind(second.value) and (panels.are_behind(first.value) or is_narrow):
        first, second = sides(op, leading=1)
    rows, depth, columns = first.size(first.free), first.size(first.summed), second.size(second.free)
    if not panels.are_behind(second.value) and second.is_too_small:
        raise Unfit("its matrices are too small")
    left = first._replace(value=ops.convert(first.value, FLOAT32)).as_rows().grouped([0, 1], [2])
    weights = panels.operands(second.as_columns())
    operands = [left, *(beside(part, rows) for part in weights.parts)]
    attributes = {"depth": [depth], **weights.attributes}
    if weights.layer is not None:
        operands.append(View(ops.as_index(weights.layer), (views.repeated(views.size_of(left.axes[0])), ())))

    def call(program: Program, result: Result) -> Call:
        every = [*operands, *program.inputs, result.view]
        outer, numbers = Outer.of(every, shared=range(1, 1 + len(weights.parts))), attributes | program.attributes
        return Call("product", [*outer.sizes, columns], outer.arguments(every), numbers, result.reordering)

    return calls.with_epilogue(op, result_axes(op, first, second), call)
