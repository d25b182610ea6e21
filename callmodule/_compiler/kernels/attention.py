"""A product, a softmax of anything elementwise that follows from it, and a product with that."""

import contextlib
import math
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import is_float32
from callmodule._compiler.kernels import calls, formulas, panels, products, programs, views
from callmodule._compiler.kernels.calls import Argument, Call, Outer, Result
from callmodule._compiler.kernels.formulas import Formula, Node, is_number
from callmodule._compiler.kernels.products import Side
from callmodule._compiler.kernels.views import Piece, Unfit, View
from callmodule._compiler.ops.batch import stacked_rows

_MOST_FILL = -1e9
"""`attention.h` skips the keys that a mask gives this score or less."""
_MOST_PARTS = 64


class _Softmax(NamedTuple):
    scores: Node
    is_real: Node | None
    """The mask that hides padded keys from every sum."""
    empty_is_zero: bool


def plan(op: ir.Op) -> Call | None:
    """None if the product does not give an attention's scores."""
    if any(map(panels.are_behind, op.operands)):
        return None
    region = next(formulas.regions_after(op, reduces=True))
    uses = list(region.root.uses)
    if len(uses) != 1 or "sum" not in region.kinds.values():
        return None
    mixing = uses[0].owner.operation
    if mixing.name != "stablehlo.dot_general" or mixing.block != op.block or not is_float32(mixing):
        return None
    if not ir.element_count(mixing.result.type) or any(map(panels.are_behind, mixing.operands)):
        return None
    try:
        return _plan(op, Formula(region.kinds), mixing, *products.sides(mixing, uses[0].operand_number))
    except Unfit as error:
        ir.decline(op, f"it is not taken as attention: {error}")
        return None


def _plan(op: ir.Op, formula: Formula, mixing: ir.Op, weights: Side, mixed: Side) -> Call:
    softmax = _softmax(formula.of(views.whole(weights.value).grouped(weights.batch + weights.free, weights.summed)))
    inner = formulas.nodes_in(softmax.scores)
    anchors = [node.view for node in inner if node.name == "anchor" and node.view]
    if len(anchors) != 1 or any(formulas.is_reduction(node.name) for node in inner):
        raise Unfit("its scores do not follow from the product element by element")
    program = programs.compiled(formula, softmax.scores)
    with ir.before(mixing):
        values = products.beside(mixed.as_columns(), weights.size(weights.free))
    operands = [*_queries_and_keys(op, anchors[0]), values]
    if softmax.is_real is not None:
        operands[2:] = [_unmasked(values, softmax.is_real), _lengths(softmax.is_real)]
    mask = _mask(softmax.scores)
    attributes = {
        "depth": [views.size_of(operands[0].axes[1])],
        "width": [mixed.size(mixed.free)],
        "has_lengths": [int(softmax.is_real is not None)],
        "empty_is_zero": [int(softmax.empty_is_zero)],
        "mask": [program.inputs.index(mask) if mask else -1],
    }
    result = _result(View(mixing.result, products.result_axes(mixing, weights, mixed)))
    every = [*operands, *program.inputs, result.view]
    outer = Outer.of([*every, *_row_of_stack(operands[1])], shared=range(1, len(operands)))
    queries, keys, values_, *others = outer.arguments(every)
    parts = [_parts(outer, *pair) for pair in zip((keys, values_), operands[1:], strict=False)]
    attributes |= {"parts": list(map(len, parts)), **program.attributes}
    sizes = [*outer.sizes, weights.size(weights.summed)]
    return Call("attention", sizes, [queries, *parts[0], *parts[1], *others], attributes, result.reordering)


def _row_of_stack(keys: View) -> list[View]:
    """If the keys are a stack of arrays, a view that gives the stack a batch axis of its own."""
    count, first = len(stacked_rows(keys.base)), keys.axes[0][:1]
    if count < 2 or not first or first[0].size % count:
        return []
    return [keys.with_axes(views.joined([Piece(count, 1)], views.repeated(views.size_of(keys.axes[0]) // count)))]


def _parts(outer: Outer, whole: Argument, view: View) -> list[Argument]:
    """The arrays of a stack are read where they lie, so the caches of several sequences are never joined."""
    rows, (step, *strides) = stacked_rows(whole.base), whole.strides
    if not 1 < len(rows) <= _MOST_PARTS or len(outer.sizes) < 2 or outer.sizes[0] != len(rows):
        return [whole]
    span = sum((size - 1) * stride for axis in view.axes for size, stride in axis) - (len(rows) - 1) * step
    if step != ir.element_count(rows[0].type) or whole.offset + span >= step:
        return [whole]
    return [Argument(row, whole.offset, [0, *strides]) for row in rows]


def _operands(node: Node, name: str) -> tuple[Node, ...]:
    if node.name != name:
        raise Unfit("what lies between the two products is no softmax")
    return node.operands


def _softmax(node: Node) -> _Softmax:
    is_real = None
    if node.name == "select" and node.operands[0].name == "input" and is_number(node.operands[2], 0):
        is_real, node, _ = node.operands

    def reduced(node: Node, name: str, identity: float) -> Node:
        (inner,) = _operands(node, name)
        if is_real is None:
            return inner
        mask, inner, fill = _operands(inner, "select")
        if mask is not is_real or not (is_number(fill, identity) or (fill.name, identity) == ("true", 1)):
            raise Unfit("its softmax has masks that differ")
        return inner

    # PyTorch gives zeros for a query whose scores are all -inf.
    is_empty = None
    if node.name == "select" and is_number(node.operands[1], 0):
        test, _, node = node.operands
        if test.name == "all":
            is_empty = reduced(test, "all", 1)
        else:
            (is_empty,) = _operands(reduced(_operands(test, "not")[0], "any", 0), "not")
    weights, total = _operands(node, "divide")
    scores, peak = _operands(_operands(weights, "exponential")[0], "subtract")
    if peak.name == "maximum" and any(is_number(each, -math.inf) for each in peak.operands):
        peak = peak.operands[is_number(peak.operands[0], -math.inf)]
    is_sound = reduced(total, "sum", 0) is weights and reduced(peak, "max", -math.inf) is scores
    if is_empty is not None:
        tested, bound = _operands(is_empty, "EQ")
        is_sound &= tested is scores and is_number(bound, -math.inf)
    if not is_sound:
        raise Unfit("what lies between the two products is no softmax")
    return _Softmax(scores, is_real, is_empty is not None)


def _queries_and_keys(op: ir.Op, scores: View) -> list[View]:
    """`scores` has the kernel's rows and columns as a view of the product's result."""
    pair = products.sides(op)

    def placed(position: int, view: View) -> View:
        """From [batch, free, summed] to the kernel's [outer, depth, keys]."""
        free = [
            view.axes[1] if at == position else views.repeated(each.size(each.free)) for at, each in enumerate(pair)
        ]
        outer, across = views.through(scores, view.with_axes(view.axes[0], *free)).axes
        return view.with_axes(outer, view.axes[2], across)

    for position in (0, 1):
        whole = views.whole(pair[position].value).grouped(pair[position].batch, pair[position].free, [])
        if views.is_repeated(placed(position, whole).axes[2]):
            keys = pair[1 - position].as_columns().grouped([0], [2], [1])
            return [placed(position, pair[position].as_rows()).grouped([0], [1]), placed(1 - position, keys)]
    raise Unfit("its softmax is not along one operand of the product")


def _mask(scores: Node) -> View | None:
    """The input that may remove keys, if it is applied last."""
    if scores.name == "select" and (fill := scores.operands[2].number) is not None and fill <= _MOST_FILL:
        return scores.operands[0].view
    inputs = [node.view for node in scores.operands if node.name == "input"]
    return inputs[0] if scores.name == "add" and inputs else None


def _lengths(is_real: Node) -> View:
    """Of a mask that is `iota < lengths` along the keys."""
    mask = is_real.view
    test = mask and ir.producer_named(mask.base, "compare")
    if mask and test and ir.comparison(test) == "LT" and views.covers(mask):
        places, lengths = (views.through(mask, views.view_of(value)) for value in test.operands)
        is_counted = ir.producer_named(places.base, "iota") and places.base.type.rank == 1 and not places.offset
        is_along_keys = views.is_repeated(places.axes[0]) and views.is_adjacent(places.axes[1])
        is_plain = views.is_repeated(lengths.axes[1]) and str(lengths.base.type.element_type) == "i32"
        if is_counted and is_along_keys and is_plain:
            return lengths
    raise Unfit("its softmax has a mask that is no length")


def _unmasked(values: View, is_real: Node) -> View:
    """The kernel never reads the values of padded keys, so it needs no copy that has zeros there."""
    op = ir.producer_named(values.base, "select")
    if op is not None and views.covers(values):
        mask, inner, fill = Formula({op: "select"}).of(values).operands
        is_same = mask.view and views.is_repeated(mask.view.axes[2]) and mask.view.grouped([0], [1]) == is_real.view
        if is_same and inner.view and is_number(fill, 0):
            return inner.view
    return values


def _result(sums: View) -> Result:
    """The heads are written where the transposes after them would put them."""
    end = sums.base
    while len(users := ir.users(end)) == 1 and views.is_move(users[0]) and users[0].block == ir.defining(end).block:
        end = users[0].result
    moved = views.view_of(end)
    with contextlib.suppress(Unfit):
        if moved.base == sums.base and views.is_one_to_one(moved):
            place = views.through(sums, views.inverse(moved, end))
            if views.is_adjacent(place.axes[-1]):
                return Result(place, None)
    return calls.result_at(sums)
