"""Norms and softmax: any arithmetic that takes sums or maxima along some axes, and applies them to each element."""

from callmodule import _ir as ir
from callmodule._compiler.kernels import formulas, programs, views
from callmodule._compiler.kernels.calls import Call, Outer
from callmodule._compiler.kernels.formulas import Formula, Region
from callmodule._compiler.kernels.views import Factor, Piece, Unfit, View

_LEAST_REDUCED, _LEAST_COLUMNS = 16, 8
"""Below these, most of a tile would be wasted."""


def plan(op: ir.Op) -> Call | None:
    """None if the result of the reduction is not applied to each element again."""
    kind, count = formulas.kind_of(op), ir.element_count(op.operands[0].type) or 0
    if kind not in ("sum", "max"):
        raise Unfit("it is no plain sum or maximum")
    if count < _LEAST_REDUCED * (ir.element_count(op.result.type) or 0):
        raise Unfit("it reduces too few elements")
    reason = None
    for region in filter(formulas.ends_with_arithmetic, formulas.regions_after(op, reduces=True)):
        if ir.element_count(region.root.type) == count:
            region.kinds[op] = kind
            for kinds in (_with_sources(region, op), region.kinds):
                try:
                    return _call(region, Formula(kinds))
                except Unfit as error:
                    reason = error
    if reason:
        raise reason
    return None


def _with_sources(region: Region, first: ir.Op) -> dict[ir.Op, str]:
    """With the ops that only the region uses, such as the squares that it sums, or a second sum beside the first."""
    kinds, pending = dict(region.kinds), list(region.kinds)
    count, kept = (ir.element_count(value.type) for value in (first.operands[0], first.result))
    while pending and len(kinds) < formulas.MOST_OPS:
        for op in filter(None, map(ir.producer, pending.pop().operands)):
            if op in kinds or op.block != first.block or not (kind := formulas.kind_of(op)):
                continue
            users, own = set(ir.users(op.result)), ir.element_count(op.result.type)
            # Each stage would compute a shared value anew.
            if users <= kinds.keys() and (kind == "move" or own == kept or (own == count and len(users) == 1)):
                kinds[op] = kind
                pending.append(op)
    return kinds


def _call(region: Region, formula: Formula) -> Call:
    (pieces,) = formulas.view_from_root(region, "sum", "max").axes
    own = views.dense(region.root, [piece.size for piece in pieces])
    place = own.grouped(*([at for at, piece in enumerate(pieces) if bool(piece.stride) == kept] for kept in (1, 0)))
    program = programs.compiled(formula, formula.of(place))
    every = [*program.inputs, place]
    kept, reduced = (views.factors([view.axes[at] for view in every]) for at in (0, 1))
    # The kernel follows the layout of the array that is normalized.
    main = max(range(len(every)), key=lambda at: all(factor.strides[at] for factor in (*kept, *reduced)))
    over_columns = any(factor.strides[main] == 1 for factor in reduced)
    columns = _take(reduced if over_columns else kept, main)
    if columns.size < _LEAST_COLUMNS or len(reduced) > 1 or not (reduced or over_columns):
        raise Unfit("the axes that it reduces are split, or too short")
    order = [*sorted(kept, key=lambda factor: -factor.strides[main]), *reduced]
    if not reduced:
        order = sorted(order, key=lambda factor: factor.size) or [Factor(1, (0,) * len(every))]
    reordering = None
    if columns.strides[-1] != 1:
        order.append(columns)
        reordering = View(region.root, tuple(views.joined([Piece(each.size, each.strides[-1])]) for each in order))
        dense = views.dense(region.root, [each.size for each in order]).axes
        *order, columns = (
            Factor(each.size, (*each.strides[:-1], views.stride_of(axis)))
            for each, axis in zip(order, dense, strict=True)
        )
    outer = Outer(order)
    arguments = outer.arguments(
        [view.with_axes((), (Piece(columns.size, at),)) for view, at in zip(every, columns.strides, strict=True)]
    )
    attributes = program.attributes | {"over": [len(reduced), int(over_columns)]}
    return Call("normalization", [*outer.sizes, columns.size], arguments, attributes, reordering)


def _take(factors: list[Factor], main: int) -> Factor:
    for at, factor in enumerate(factors):
        if factor.strides[main] == 1:
            return factors.pop(at)
    raise Unfit("its operand has no adjacent axis")
