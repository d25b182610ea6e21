"""Finding the floating-point arithmetic that depends on sizes and on no data.

In an exact call a size is a constant, and in a padded call it is not. XLA folds and rewrites the two differently: it
divides 49 by 7 when it compiles, but multiplies by 1/7 when it runs.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import WEIGHT_ELEMENTS
from callmodule._core import dims

_NEVER_ROUND = {"abs", "ceil", "clamp", "compare", "convert", "floor", "is_finite", "maximum", "minimum", "negate"}
_NEVER_ROUND |= {"round_nearest_afz", "round_nearest_even", "select", "sign"}
_TO_WHOLE = ("ceil", "floor", "remainder", "round_nearest_afz", "round_nearest_even")
_COPIES = ("broadcast_in_dim", "dynamic_broadcast_in_dim", "dynamic_reshape", "reshape")
_REDUCTIONS = ("reduce", "reduce_window", "dynamic_reduce_window")
_BARRIER = "optimization_barrier"
Axes: TypeAlias = frozenset[tuple[ir.Value, int]]


class Origin(NamedTuple):
    """Of a value that depends on no data."""

    sizes: Axes = frozenset()
    """The axes whose sizes it is computed from."""
    iotas: Axes = frozenset()
    """The axes whose positions it is computed from."""
    is_folded: bool = True
    """Whether XLA computes it while it compiles an exact call. It folds no loop, and an iota only of length 1."""


class _Flow(NamedTuple):
    target: ir.Value
    sources: Sequence[ir.Value]
    own: Origin | None


class SizeArithmetic:
    def __init__(self, main: ir.Op) -> None:
        self._main, flows = main, list(_flows(ir.body(main)))
        self._sources = {flow.target: flow.sources for flow in flows}
        roles = zip(ir.body(main).arguments, ir.input_positions(main), strict=True)
        self._origins = {argument: Origin(is_folded=False) if at is None else None for argument, at in roles}
        """None for a value that depends on data."""
        has_loops = bool(ir.walk(main, "stablehlo.while"))
        while self._spread(flows) and has_loops:
            pass

    def _spread(self, flows: Sequence[_Flow]) -> bool:
        """Whether anything changed. What a loop's body gives is not known in the first round."""
        before = dict(self._origins)
        for target, sources, own in flows:
            parts = [own, *(self._origins.get(source, Origin()) for source in sources)]
            known = [part for part in parts if part is not None]
            self._origins[target] = _merged(known, target) if len(known) == len(parts) else None
        return before != self._origins

    def loose_ops(self) -> Iterator[tuple[ir.Op, Origin]]:
        """The ops whose result could differ between an exact and a padded call."""
        for value, origin in self._origins.items():
            if origin and (origin.sizes or origin.iotas) and (op := ir.producer(value)) is not None and _is_loose(op):
                yield op, origin

    def left_to_xla(self) -> set[ir.Value]:
        """The values that decide a shape or an assertion, or an array of whole numbers such as a resize's indices.

        Refinement must fold the first kind. In the second, a last bit would pick another pixel than JAX does.
        """
        pending = [value for value, origin in self._origins.items() if origin and _is_made_whole(value, origin)]
        for op in ir.walk(self._main):
            pending += op.operands if ir.target(op) == "shape_assertion" else ir.shape_operands(op)
        found = set[ir.Value]()
        while pending:
            if (value := pending.pop()) not in found and ir.producer_named(value, _BARRIER) is None:
                found.add(value)
                pending += self._sources.get(value, ())
        return found


def _merged(parts: Sequence[Origin], target: ir.Value) -> Origin:
    sizes, iotas, are_folded = zip(*parts, strict=True)
    merged = Origin(frozenset().union(*sizes), frozenset().union(*iotas), all(are_folded))
    # Integers that XLA does not fold are exact, and hide from it that the size was a constant.
    return merged if merged.is_folded or ir.is_inexact(target.type) else merged._replace(sizes=frozenset())


def _flows(block: ir.Block) -> Iterator[_Flow]:
    for op in ir.ops(block):
        if op.name == "stablehlo.while":
            test, body = ir.blocks(op)
            carried = list(zip(op.operands, ir.terminator(body).operands, strict=True))
            for inner in (test, body):
                for argument, sources in zip(inner.arguments, carried, strict=True):
                    yield _Flow(argument, sources, Origin(is_folded=False))
                yield from _flows(inner)
            for result, sources in zip(op.results, carried, strict=True):
                yield _Flow(result, (*sources, *ir.terminator(test).operands), Origin(is_folded=False))
        elif op.name in ir.BRANCHES:
            for branch in ir.blocks(op):
                yield from _flows(branch)
            for at, result in enumerate(op.results):
                ends = (ir.terminator(branch).operands[at] for branch in ir.blocks(op))
                yield _Flow(result, (*op.operands, *ends), Origin())
        elif len(op.results):
            step = _step(op)
            yield from (_Flow(result, *step) for result in op.results)


def _step(op: ir.Op) -> tuple[Sequence[ir.Value], Origin | None]:
    """The values that the op's elements come from, and what it adds itself."""
    name = ir.operation_name(op)
    if name == "get_dimension_size":
        return (), Origin(frozenset([(op.operands[0], ir.integer(op, "dimension"))]))
    if name in ("iota", "dynamic_iota"):
        axis = ir.integer(op, "iota_dimension")
        iotas = frozenset(place for place in _dynamic_axes(op.results) if place[1] == axis)
        return (), Origin(iotas=iotas, is_folded=op.result.type.shape[axis] == 1)
    if name in _COPIES:
        return [op.operands[0]], Origin()
    # Random numbers count as data, and come from a bitcast.
    if name in ("", "bitcast_convert") or ir.has_effect(op):
        return (), None
    operands = list(op.operands)
    # A product with a weight is a layer of the model, whose sums may be in any order.
    if name in ir.PRODUCTS and any((ir.element_count(value.type) or 0) >= WEIGHT_ELEMENTS for value in operands):
        return (), None
    if name in _REDUCTIONS + ir.PRODUCTS:
        axes = _dynamic_axes(operands)
        return operands, Origin(axes, is_folded=not axes)
    return operands, Origin()


def _dynamic_axes(values: Iterable[ir.Value]) -> Axes:
    shapes = [(value, ir.shape_of(value.type) or ()) for value in values]
    return frozenset((value, at) for value, shape in shapes for at, size in enumerate(shape) if size == dims.UNKNOWN)


def _is_made_whole(value: ir.Value, origin: Origin) -> bool:
    if origin.is_folded or (op := ir.producer_named(value, "convert", *_TO_WHOLE)) is None:
        return False
    return ir.is_inexact(op.operands[0].type) and (op.name != "stablehlo.convert" or not ir.is_inexact(value.type))


def is_sum(op: ir.Op) -> bool:
    """Whether the op combines several floats, in an order that depends on the shapes."""
    name = ir.operation_name(op)
    if name not in _REDUCTIONS + ir.PRODUCTS or not all(map(ir.is_inexact, op.results.types)):
        return False
    if name == "dot_general":
        return any(op.operands[0].type.shape[axis] != 1 for axis in ir.dot_numbers(op).lhs_contracting_dimensions)
    if name in ir.PRODUCTS:
        return True
    return ir.reducer_name(op if len(op.regions) else ir.callee(op)) not in ("maximum", "minimum")


def _is_loose(op: ir.Op) -> bool:
    name, floats = ir.operation_name(op), [value for value in op.operands if ir.is_inexact(value.type)]
    if is_sum(op):
        return not all(map(_sums_exactly, floats))
    if name in _NEVER_ROUND:
        # XLA may skip a rounding to 16 bits that it does not fold.
        floats = [value for value in floats if getattr(value.type.element_type, "width", 32) < 32]
    is_arithmetic = name in ir.ELEMENTWISE or name == "dot_general"
    return is_arithmetic and not all(ir.producer_named(value, _BARRIER) for value in floats)


def _sums_exactly(value: ir.Value) -> bool:
    """Whether it holds zeros and ones, or narrower floats as float64, whose sum is rounded only at the end."""
    while (op := ir.producer_named(value, *_COPIES)) is not None:
        value = op.operands[0]
    if (op := ir.producer_named(value, "convert")) is None:
        return ir.is_number(value, 0) or ir.is_number(value, 1)
    source, target = (str(each.type.element_type) for each in (op.operands[0], value))
    return source == "i1" or (target == "f64" and source in ("f32", "f16", "bf16"))
