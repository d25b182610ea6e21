import collections
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import Fixed, can_take_weights, is_float32
from callmodule._compiler.kernels import loops, panels, products, views, windows
from callmodule._compiler.kernels.products import Side
from callmodule._compiler.kernels.views import Piece, View
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.layouts import stored
from callmodule._compiler.passes.layouts.store_weight_layouts import store_kernel
from callmodule._ir import array_ops as ops
from callmodule._ir import parsing

_MOST_NARROW_DEPTH = 1 << 12
"""A deeper matrix with less than a panel of columns would be mostly padding."""


class _Weight(NamedTuple):
    op: ir.Op
    position: int
    side: Side
    view: View
    """Its axes are the batch, the depth and the columns."""
    layer: ir.Value | None = None
    """Which entry of the view's base it is, if that is a stack."""


class StorePanels(Pass):
    """Stores the weights of float32 products and convolutions as our kernels read them, in panels of 16 columns.

    It takes the layers that a loop picks from a stack, what `store-lower-precision` has narrowed, and the kernels that
    `mark-kernels` found finite. An embedding that is tied to a product is looked up in the panels. A matrix that any
    other op uses too stays as it is, so that it is stored once.
    """

    def run(self, module: ir.Module) -> None:
        for op in _taken(module, "stablehlo.convolution", "stablehlo.dynamic_conv"):
            if stored.is_marked(op.operands[1], "finite") and windows.has_kernel(op):
                with ir.before(op):
                    _store_kernel(op)
        fixed, by_base = Fixed(), collections.defaultdict(list)
        for op in _taken(module, "stablehlo.dot_general"):
            with ir.before(op):
                if (narrow := stored.find(op.operands[1], "bfloat16", "int8")) is not None:
                    op.operands[1] = ops.reshape(panels.store(*narrow), op.operands[1].type.shape)
                elif (weight := _weight_of(op, fixed)) is not None:
                    by_base[weight.view.base].append(weight)
        # The ops that the steps above left unused would count as other users of a weight.
        ir.erase_all_unused(module)
        for base, weights in by_base.items():
            own = {each.op for each in weights}
            others = [op for op in _final_users(base) if op not in own]
            is_table = len(weights) == 1 and all(_takes_rows(op, weights[0].view) for op in others)
            is_shared = len({views.stride_of(each.view.axes[1][-1:]) for each in weights}) > 1 or (
                others and not is_table
            )
            for weight in weights:
                with ir.before(weight.op):
                    _keep_layout(weight) if is_shared else _store_matrix(weight)
            for op in () if is_shared else others:
                with ir.before(op):
                    ir.replace(op, [panels.rows(base, op.operands[1], op.result.type)])
        ir.erase_all_unused(module)
        parsing.run_native(module, "cse")


def _taken(module: ir.Module, *names: str) -> list[ir.Op]:
    left = loops.in_small_loops(module)
    found = [op for op in ir.walk(module, *names) if can_take_weights(op) and is_float32(op) and op.result not in left]
    return [op for op in found if all(ir.element_count(each.type) != 0 for each in op.operands)]


def _store_kernel(op: ir.Op) -> None:
    op.operands[1] = ir.defining(op.operands[1]).operands[0]
    store_kernel(op)
    shape, count = op.operands[1].type.shape, windows.matrix_count(op)
    matrices = ops.reshape(
        op.operands[1], [(ir.element_count(op.operands[1].type) or 0) // shape[-1], count, shape[-1] // count]
    )
    op.operands[1] = ops.reshape(ops.move_axis(panels.store(ops.move_axis(matrices, 1, 0)), 0, 1), shape)


def _weight_of(op: ir.Op, fixed: Fixed) -> _Weight | None:
    for position in (1, 0):
        if (matrix := stored.find(op.operands[position], "matrix")) is not None:
            op.operands[position] = ops.reshape(matrix[0], op.operands[position].type.shape)
        other, side = products.sides(op, leading=1 - position)
        if other.value in fixed or not ir.element_count(side.value.type):
            continue
        view = views.view_of(side.value).grouped(side.batch, side.summed, side.free)
        is_too_deep = side.size(side.free) < panels.WIDTH and side.size(side.summed) > _MOST_NARROW_DEPTH
        if is_too_deep or (side.size(side.batch) > 1 and side.is_too_small):
            ir.decline(op, "its weight is too narrow")
        elif fixed.is_weight(side.value) and all(piece.stride for axis in view.axes for piece in axis):
            return _Weight(op, position, side, view)
        elif (choice := ir.producer_named(view.base, "dynamic_slice")) and views.is_one_to_one(view):
            stack, shape = choice.operands[0], choice.result.type.shape
            if shape[0] == 1 and fixed.is_weight(stack) and stack.type.shape[1:] == shape[1:]:
                return _Weight(op, position, side, view._replace(base=stack), choice.operands[1])
    return None


def _final_users(value: ir.Value) -> list[ir.Op]:
    moved = dict.fromkeys(views.moved_from(value, "stablehlo.slice", "stablehlo.dynamic_slice"))
    return [op for each in moved for op in ir.users(each) if not op.results or op.results[0] not in moved]


def _takes_rows(op: ir.Op, weights: View) -> bool:
    """Whether it is an embedding's lookup, in a table whose rows are the product's columns."""
    table = weights.base
    if op.name != "stablehlo.gather" or op.operands[0] != table or weights != views.whole(table).grouped([], [-1], [0]):
        return False
    rank, sizes = op.operands[1].type.rank, ir.integers(op, "slice_sizes")
    is_plain = ir.gather_numbers(op) == ([rank - 1], [0], [], [], [0], rank - 1)
    return is_plain and sizes == [1, table.type.shape[1]] and op.operands[1].type.shape[-1] == 1


def _keep_layout(weight: _Weight) -> None:
    """The mark keeps `lift-weights` from storing a transposed copy."""
    ir.decline(weight.op, "other ops read its weight in another layout")
    view = views.view_of(weight.side.value)
    if weight.layer is None and views.is_one_to_one(view):
        (base,) = stored.mark("matrix", view.base)
        weight.op.operands[weight.position] = views.copied(view._replace(base=base), weight.side.value.type.shape)


def _store_matrix(weight: _Weight) -> None:
    side, view = weight.side, weight.view
    order, shape = [*side.batch, *side.summed, *side.free], list(map(views.size_of, view.axes))[not side.batch :]
    if weight.layer is None:
        matrices = ops.reshape(ops.transpose(side.value, order), shape)
    else:
        layers = Piece(view.base.type.shape[0], ir.element_count(side.value.type) or 0)
        matrices = views.copied(view.with_axes((layers,), *view.axes), [layers.size, *shape])
    restored = ops.reshape(panels.store(matrices, layer=weight.layer), [side.value.type.shape[at] for at in order])
    weight.op.operands[weight.position] = ops.transpose(restored, list(map(order.index, range(len(order)))))
