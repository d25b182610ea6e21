"""Finding the weights of products, convolutions and embeddings, and storing each in the form that a pass chooses."""

import collections
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import Fixed, can_take_weights, is_float32, is_of_bytes
from callmodule._compiler.kernels import loops, panels, products, views, windows
from callmodule._compiler.kernels.forms import BLOCK, Form
from callmodule._compiler.kernels.products import Side
from callmodule._compiler.kernels.views import Piece, View
from callmodule._compiler.passes.layouts import stored
from callmodule._compiler.passes.layouts.store_weight_layouts import store_kernel
from callmodule._ir import array_ops as ops
from callmodule._ir import parsing
from callmodule._ir.sized import sizes_of

_MOST_NARROW_DEPTH = 1 << 12
"""A deeper matrix with less than a panel of columns would be mostly padding."""
_LEAST_OUTPUTS, _LEAST_TERMS = 32, 64
"""A smaller convolution spends its time on its images, and gains nothing from narrow weights."""


class Use(NamedTuple):
    op: ir.Op
    matrices: ir.Value
    """The weight as [..., columns, depth]. A table's rows are its columns."""
    other: ir.Value
    """The op's other operand."""
    may_be_narrow: bool = True
    is_tied: bool = False
    """Whether a product's weight is an embedding too."""

    @property
    def is_table(self) -> bool:
        return bool(self.op.name == "stablehlo.gather")


Choice: TypeAlias = Callable[[Use], Form | None]
"""None leaves the weight as it is."""


class _Weight(NamedTuple):
    op: ir.Op
    position: int
    side: Side
    view: View
    """Its axes are the batch, the columns and the depth."""
    layer: ir.Value | None = None
    """Which entry of the view's base it is, if that is a stack."""


def store_weights(module: ir.Module, choose: Choice, copies_shared: bool) -> int:
    """Gives how many it stored. With `copies_shared`, a product gets a copy of a weight that other ops read too."""
    count = 0
    for op in _taken(module, "stablehlo.convolution", "stablehlo.dynamic_conv"):
        if stored.is_marked(op.operands[1], "finite") and windows.has_kernel(op):
            with ir.before(op):
                count += _store_kernel(op, choose)
    fixed, by_base = Fixed(), collections.defaultdict(list)
    for op in _taken(module, "stablehlo.dot_general"):
        with ir.before(op):
            if (weight := _weight_of(op, fixed)) is not None:
                by_base[weight.view.base].append(weight)
    # The ops that the steps above left unused would count as other users of a weight.
    ir.erase_all_unused(module)
    for base, weights in by_base.items():
        count += _store_products(base, weights, choose, copies_shared)
    ir.erase_all_unused(module)
    count += _store_tables(module, choose)
    ir.erase_all_unused(module)
    parsing.run_native(module, "cse")
    return count


def _taken(module: ir.Module, *names: str) -> list[ir.Op]:
    left = loops.in_small_loops(module)
    found = [op for op in ir.walk(module, *names) if can_take_weights(op) and (is_float32(op) or is_of_bytes(op))]
    return [op for op in found if op.result not in left and all(ir.element_count(v.type) != 0 for v in op.operands)]


def _store_kernel(op: ir.Op, choose: Choice) -> bool:
    is_depthwise = windows.is_depthwise(op)
    if is_depthwise and is_of_bytes(op):
        return False
    op.operands[1] = ir.defining(op.operands[1]).operands[0]
    store_kernel(op)
    kernel, count = op.operands[1], windows.matrix_count(op)
    depth, columns = (ir.element_count(kernel.type) or 0) // kernel.type.shape[-1], kernel.type.shape[-1] // count
    matrices = ops.transpose(ops.reshape(kernel, [depth, count, columns]), [1, 2, 0])
    may_be_narrow = not is_depthwise and columns >= _LEAST_OUTPUTS and depth >= _LEAST_TERMS
    if (form := choose(Use(op, matrices, op.operands[0], may_be_narrow))) is None:
        (op.operands[1],) = stored.mark("finite", kernel)
    else:
        op.operands[1] = ops.reshape(ops.transpose(panels.store(form, matrices), [2, 0, 1]), kernel.type.shape)
    return form is not None


def _weight_of(op: ir.Op, fixed: Fixed) -> _Weight | None:
    for position in (1, 0):
        if stored.is_marked(matrix := ir.looking_through(op.operands[position], "reshape"), "matrix"):
            op.operands[position] = ops.reshape(ir.defining(matrix).operands[0], op.operands[position].type.shape)
        other, side = products.sides(op, leading=1 - position)
        if other.value in fixed or panels.are_behind(other.value) or not ir.element_count(side.value.type):
            continue
        view = views.view_of(side.value).grouped(side.batch, side.free, side.summed)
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


def _store_products(base: ir.Value, weights: list[_Weight], choose: Choice, copies_shared: bool) -> int:
    own, count, fixed = {each.op for each in weights}, 0, Fixed()
    # An op whose result is fixed runs once, and does not keep the weight.
    others = [op for op in _final_users(base) if op not in own and not (op.results and op.results[0] in fixed)]
    is_by_rows = all(each.view == views.whole(base).grouped([], [0], [-1]) for each in weights)
    is_tied = bool(others) and is_by_rows and all(is_lookup(op) and op.operands[0] == base for op in others)
    is_shared = len({views.stride_of(each.view.axes[2][-1:]) for each in weights}) > 1 or (others and not is_tied)
    for weight in weights:
        with ir.before(weight.op):
            if is_shared and not copies_shared:
                _keep_layout(weight)
                continue
            use = Use(weight.op, _matrices(weight), weight.op.operands[1 - weight.position], is_tied=is_tied)
            if (form := choose(use)) is None:
                continue
            _replace_weight(weight, panels.store(form, use.matrices, weight.layer))
        while is_tied and others:
            _look_up(others.pop(), form, panels.WIDTH)
        count += 1
    return count


def _store_tables(module: ir.Module, choose: Choice) -> int:
    fixed, count = Fixed(), 0
    lookups = [op for op in ir.walk(module, "stablehlo.gather") if is_lookup(op) and op.operands[1] not in fixed]
    for table in filter(fixed.is_weight, dict.fromkeys(op.operands[0] for op in lookups)):
        users = ir.users(table)
        if str(table.type.element_type) != "f32" or not all(map(is_lookup, users)):
            continue
        with ir.before(users[0]):
            form = choose(Use(users[0], table, users[0].operands[1], table.type.shape[1] >= BLOCK))
        if form is not None:
            count += 1
            for op in users:
                _look_up(op, form, width=1)
    return count


def _final_users(value: ir.Value) -> list[ir.Op]:
    moved = dict.fromkeys(views.moved_from(value, "stablehlo.slice", "stablehlo.dynamic_slice"))
    return [op for each in moved for op in ir.users(each) if not op.results or op.results[0] not in moved]


def is_lookup(op: ir.Op) -> bool:
    """Whether it takes whole rows of a matrix, as an embedding does."""
    if op.name != "stablehlo.gather" or not can_take_weights(op):
        return False
    (table, indices), last = (each.type.shape for each in op.operands), op.result.type.rank - 1
    is_plain = ir.gather_numbers(op) == ([last], [0], [], [], [0], last) and indices[last:] in ([], [1])
    return is_plain and ir.integers(op, "slice_sizes") == [1, *table[1:]] and len(table) == 2


def _look_up(op: ir.Op, form: Form, width: int) -> None:
    """The op is left unused. Erasing it would make stale what `Fixed` remembers."""
    with ir.before(op):
        table, indices = op.operands
        if indices.type.rank < op.result.type.rank:  # torch-mlir leaves out the axis of the index vector.
            indices = ops.broadcast(indices, range(indices.type.rank), [*sizes_of(indices), 1])
        op.result.replace_all_uses_with(ir.cast(panels.rows(form, table, indices, width), op.result.type))


def _keep_layout(weight: _Weight) -> None:
    """The mark keeps `lift-weights` from storing a transposed copy."""
    ir.decline(weight.op, "other ops read its weight in another layout")
    view = views.view_of(weight.side.value)
    if weight.layer is None and views.is_one_to_one(view):
        (base,) = stored.mark("matrix", view.base)
        weight.op.operands[weight.position] = views.copied(view._replace(base=base), weight.side.value.type.shape)


def _matrices(weight: _Weight) -> ir.Value:
    side, view = weight.side, weight.view
    shape = list(map(views.size_of, view.axes))[not side.batch :]
    if weight.layer is None and views.is_one_to_one(view):
        return views.copied(view, shape)
    if weight.layer is None:
        return ops.reshape(ops.transpose(side.value, [*side.batch, *side.free, *side.summed]), shape)
    layers = Piece(view.base.type.shape[0], ir.element_count(side.value.type) or 0)
    return views.copied(view.with_axes((layers,), *view.axes), [layers.size, *shape])


def _replace_weight(weight: _Weight, matrices: ir.Value) -> None:
    side = weight.side
    order = [*side.batch, *side.free, *side.summed]
    restored = ops.reshape(matrices, [side.value.type.shape[at] for at in order])
    weight.op.operands[weight.position] = ops.transpose(restored, list(map(order.index, range(len(order)))))
