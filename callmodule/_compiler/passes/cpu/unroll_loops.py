from callmodule import _ir as ir
from callmodule._compiler.passes import Pass


class UnrollLoops(Pass):
    """Puts the body of a loop that runs once in the loop's place, where a kernel can take it in with the ops around it.

    The loop must count from one constant to the next. torchax writes such loops over a batch.
    """

    def run(self, module: ir.Module) -> None:
        for loop in reversed(ir.walk(module, "stablehlo.while")):
            if _runs_once(loop):
                with ir.before(loop):
                    ir.replace(loop, ir.copy_body(ir.blocks(loop)[1], loop.operands))
            else:
                ir.decline(loop, "it is not known to run once")


def _runs_once(loop: ir.Op) -> bool:
    condition, body = ir.blocks(loop)
    test, returned = ir.producer_named(ir.terminator(condition).operands[0], "compare"), ir.terminator(body).operands
    if test is None or ir.comparison(test) != "LT" or any(map(ir.has_effect, ir.walk(loop))):
        return False
    if any(first.type != value.type for first, value in zip(loop.operands, returned, strict=True)):
        return False
    for first, tested, counter, following in zip(
        loop.operands, condition.arguments, body.arguments, returned, strict=True
    ):
        step = ir.producer_named(following, "add")
        if test.operands[0] == tested and step is not None and step.operands[0] == counter:
            start, end, stride = map(ir.small_integers, (first, test.operands[1], step.operands[1]))
            return bool(start and end == [start[0] + 1] and stride == [1])
    return False
