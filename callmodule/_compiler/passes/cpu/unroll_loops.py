from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops

_MOST_PRODUCTS = 16
_MOST_OPS = 256
"""For the whole module. More would show in the time of a compile."""


class UnrollLoops(Pass):
    """Unrolls the short loops that hold a product or a convolution, since XLA packs no weight that a loop uses.

    A loop must count from one constant to another in steps of 1. Unrolled, they may have 16 such ops and 256 in all.
    Barriers keep XLA from merging the arithmetic of two steps, which it would not do in the loop.
    """

    def run(self, module: ir.Module) -> None:
        room = _MOST_OPS
        for loop in filter(ir.is_at_top, ir.walk(module, "stablehlo.while")):
            trips, size = _trips(loop), len(ir.walk(loop))
            products = trips * len(ir.walk(loop, "stablehlo.dot_general", "stablehlo.convolution"))
            if 0 < products <= _MOST_PRODUCTS and trips * size <= room:
                room -= trips * size
                with ir.before(loop):
                    _unroll(loop, trips)
            else:
                ir.decline(loop, "it is not a short counted loop with a product or a convolution")


def _trips(loop: ir.Op) -> int:
    """0 if it is not known."""
    condition, body = ir.blocks(loop)
    test, returned = ir.producer_named(ir.terminator(condition).operands[0], "compare"), ir.terminator(body).operands
    if test is None or ir.comparison(test) != "LT" or any(map(ir.has_effect, ir.walk(loop))):
        return 0
    if any(first.type != value.type for first, value in zip(loop.operands, returned, strict=True)):
        return 0
    for first, tested, counter, following in zip(
        loop.operands, condition.arguments, body.arguments, returned, strict=True
    ):
        step = ir.producer_named(following, "add")
        if test.operands[0] == tested and step is not None and step.operands[0] == counter:
            start, end, stride = map(ir.small_integers, (first, test.operands[1], step.operands[1]))
            if start and end and stride == [1]:
                return max(end[0] - start[0], 0)
    return 0


def _unroll(loop: ir.Op, trips: int) -> None:
    body, carried = ir.blocks(loop)[1], list(map(_kept_apart, loop.operands))
    for _ in range(trips):
        carried = list(map(_kept_apart, ir.copy_body(body, carried)))
    ir.replace(loop, carried)


def _kept_apart(value: ir.Value) -> ir.Value:
    return ops.barrier(value) if ir.is_inexact(value.type) else value
