"""The elementwise ops and reductions around a heavy op, as one expression over the kernel's own axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.kernels import views
from callmodule._compiler.kernels.views import Unfit, View
from callmodule._ir import evaluating

_OF_FLOATS = {
    *("abs", "add", "clamp", "compare", "divide", "erf", "erfc", "exponential", "log", "logistic", "maximum"),
    *("minimum", "multiply", "negate", "power", "rsqrt", "sqrt", "square", "subtract", "tanh"),
}
_OF_TRUTHS = {"and", "not", "or", "xor"}
_REDUCTIONS = {("add", "0.0"): "sum", ("maximum", "-inf"): "max", ("or", "0.0"): "any", ("and", "1.0"): "all"}
"""By the reducer and its initial value."""
_POWERS: dict[float | None, str] = {2: "square", 3: "cube"}
MOST_OPS, _MOST_REDUCTIONS, _MOST_PLACES = 160, 6, 640
"""They bound the time and the depth of matching. An op has a place for each order in which it is read."""


@dataclass(frozen=True, eq=False)
class Node:
    """Equal nodes of one formula are the same object."""

    name: str
    """An op's, a comparison's direction, a reduction's, or `anchor`, `input`, `number` or `true`. False is 0."""
    operands: tuple["Node", ...] = ()
    view: View | None = None
    number: float | None = None


def number_in(value: ir.Value) -> float | None:
    """What every element holds, if that is known. True is 1."""
    value = ir.looking_through(value, "broadcast_in_dim", "dynamic_broadcast_in_dim", "reshape")
    if (number := ir.number_of(value)) is not None:
        return number
    if (op := ir.producer_named(value, "constant")) is not None and str(value.type.element_type) == "i1":
        return float(op.attributes["value"].get_splat_value().value) if ir.is_dense(op) and ir.is_splat(op) else None
    array = evaluating.known(value) if ir.element_count(value.type) == 1 else None
    return None if array is None or array.dtype.kind not in "bf" else float(array.item())


def kind_of(op: ir.Op) -> str:
    """`move`, or the name of its node. Empty if no kernel computes the op."""
    if views.is_move(op):
        return "move"
    name = ir.operation_name(op)
    if len(op.results) != 1 or not ir.element_count(op.result.type) or "result_accuracy" in op.attributes:
        return ""
    if name not in _OF_FLOATS and name not in _OF_TRUTHS and name not in ("convert", "reduce", "select"):
        return ""
    given, made = str(op.operands[len(op.operands) - 1].type.element_type), str(op.result.type.element_type)
    if given not in ("f32", "i1") or made not in ("f32", "i1") or not ir.element_count(op.operands[0].type):
        return ""
    if name == "reduce":
        is_plain = op.operands[0].type.element_type == op.result.type.element_type
        found = _REDUCTIONS.get((ir.reducer_name(op), str(number_in(op.operands[1]))), "")
        return found if is_plain and (made == "f32") == (found in ("sum", "max")) else ""
    if name == "compare":
        is_total = "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"])
        return ir.comparison(op) if given == "f32" and not is_total else ""
    if name == "power":
        return _POWERS.get(number_in(op.operands[1]), "") if given == "f32" else ""
    return name if name == "select" or (given == "f32") == (name in _OF_FLOATS) else ""


def is_reduction(kind: str) -> bool:
    return kind in _REDUCTIONS.values()


class Region(NamedTuple):
    """Ops whose values nothing outside them uses, apart from the root."""

    root: ir.Value
    kinds: dict[ir.Op, str]


def regions_after(anchor: ir.Op, reduces: bool = False) -> Iterator[Region]:
    """Those that begin with `anchor`, the largest first. The last has no other op."""
    kinds, pending, ends = {anchor: "anchor"}, dict[ir.Op, str](), []
    op, block, open_uses, reductions = anchor, anchor.block, 0, 0
    while len(kinds) < MOST_OPS and reductions < _MOST_REDUCTIONS:
        users = ir.users(op.result)
        if not open_uses:
            ends.append((op.result, len(kinds)))
        found = {user: pending.get(user) or (kind_of(user) if user.block == block else "") for user in users}
        if not users or not all(kind and (reduces or not is_reduction(kind)) for kind in found.values()):
            break
        pending |= found
        op = next(iter(pending))
        for other in pending:
            op = other if other != op and other.is_before_in_block(op) else op
        kinds[op] = pending.pop(op)
        reductions += is_reduction(kinds[op])
        open_uses += len(users) - sum(ir.producer(value) in kinds for value in op.operands)
    listed = list(kinds.items())
    return (Region(root, dict(listed[:count])) for root, count in reversed(ends))


def ends_with_arithmetic(region: Region) -> bool:
    return str(region.root.type.element_type) != "i1" and region.kinds[ir.defining(region.root)] != "move"


def view_from_root(region: Region, *wanted: str) -> View:
    """The root, flat, as a view of the result of some op of these kinds that it is computed from."""
    view = views.whole(region.root).grouped(range(region.root.type.rank))
    while (op := ir.producer(view.base)) is not None and op in region.kinds:
        if (kind := region.kinds[op]) in wanted:
            return view
        inner = [value for value in op.operands if ir.producer(value) in region.kinds]
        if not inner or is_reduction(kind):
            break
        source = views.view_of(op.result if kind == "move" else inner[0])
        if source.base == view.base or (kind != "move" and inner[0].type.rank != op.result.type.rank):
            break
        view = views.through(view, source)
    raise Unfit("the result does not follow from it element by element")


class Formula:
    """Its views all have the same axes, and a reduction is along the last."""

    def __init__(self, kinds: dict[ir.Op, str]) -> None:
        self._kinds = kinds
        self._nodes: dict[object, Node] = {}
        self._found: dict[View, Node] = {}
        self._anchor: View | None = None

    def node(self, name: str, *operands: Node, view: View | None = None) -> Node:
        return self._nodes.setdefault((name, operands, view), Node(name, operands, view))

    def number(self, number: float) -> Node:
        return self._nodes.setdefault(repr(float(number)), Node("number", number=float(number)))

    def of(self, place: View) -> Node:
        """For the elements of `place.base`, taken in that order."""
        if place not in self._found:
            if len(self._found) > _MOST_PLACES:
                raise Unfit("its values are read in too many orders")
            self._found[place] = self._computed(views.through(place, views.view_of(place.base)))
        return self._found[place]

    def _computed(self, view: View) -> Node:
        op = ir.producer(view.base)
        if op is None or op not in self._kinds:
            number = number_in(view.base)
            return self.node("input", view=view) if number is None else self._known(number, view.base)
        if (kind := self._kinds[op]) == "move":
            raise Unfit("a reshape cuts across an operand's strides")
        if kind == "anchor":
            if self._anchor not in (None, view):
                raise Unfit("its result is combined with itself in another order")
            self._anchor = view
            return self.node("anchor", view=view)
        if is_reduction(kind):
            return self.node(kind, self.of(_before_reduction(op, view)))
        operands = [op.operands[0]] if kind in _POWERS.values() else op.operands
        return self.node(kind, *(self.of(_at_same_places(each, view)) for each in operands))

    def _known(self, number: float, value: ir.Value) -> Node:
        is_true = number and str(value.type.element_type) == "i1"
        return self.node("true") if is_true else self.number(number)


def _at_same_places(operand: ir.Value, result: View) -> View:
    """`select` and `clamp` may have a scalar for every element."""
    if operand.type.rank:
        return View(operand, result.axes)
    return View(operand, tuple(views.repeated(views.size_of(axis)) for axis in result.axes))


def _before_reduction(op: ir.Op, view: View) -> View:
    source, reduced = views.whole(op.operands[0]), ir.integers(op, "dimensions")
    kept, along = source.grouped([at for at in range(len(source.axes)) if at not in reduced], sorted(reduced)).axes
    if not views.is_repeated(view.axes[-1]) or views.size_of(view.axes[-1]) != views.size_of(along):
        raise Unfit("its reductions are over different axes")
    outer = views.through(view.with_axes(*view.axes[:-1]), source.with_axes(kept))
    return source.with_axes(*outer.axes, along)


def nodes_in(root: Node) -> list[Node]:
    """Each once, after its operands."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for operand in node.operands:
                visit(operand)
            found[node] = None

    visit(root)
    return list(found)


def is_number(node: Node, number: float) -> bool:
    return node.number == number and math.copysign(1, node.number) == math.copysign(1, number)
