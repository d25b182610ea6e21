"""Finding the values that differ between rows."""

from callmodule import _ir as ir

WHILE = "stablehlo.while"
BARRIER = "stablehlo.optimization_barrier"


def spread(block: ir.Block, mapped: set[ir.Value]) -> None:
    """Add to `mapped` the values in the block that depend on it."""
    for op in ir.ops(block):
        if op.name == WHILE:
            _spread_in_loop(op, mapped)
        elif op.name in ir.BRANCHES:
            for branch in ir.blocks(op):
                spread(branch, mapped)
                pairs = zip(op.results, ir.terminator(branch).operands, strict=True)
                mapped.update(result for result, value in pairs if value in mapped or op.operands[0] in mapped)
        elif op.name == BARRIER:
            mapped.update(result for result, value in zip(op.results, op.operands, strict=True) if value in mapped)
        elif not mapped.isdisjoint([*op.operands, *(ir.captured(op) if len(op.regions) else ())]):
            mapped.update(op.results)


def condition_of(loop: ir.Op) -> ir.Value:
    return ir.terminator(ir.body(loop)).operands[0]


def _spread_in_loop(loop: ir.Op, mapped: set[ir.Value]) -> None:
    test, body = ir.blocks(loop)
    known = -1
    while known != len(mapped):
        known = len(mapped)
        for index, following in enumerate(ir.terminator(body).operands):
            stops_apart = condition_of(loop) in mapped and following != body.arguments[index]
            if stops_apart or loop.operands[index] in mapped or following in mapped:
                mapped.update((test.arguments[index], body.arguments[index], loop.results[index]))
        spread(test, mapped)
        spread(body, mapped)
