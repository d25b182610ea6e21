from callmodule import _ir as ir
from callmodule._compiler.passes import Pass


class ForwardInvariants(Pass):
    """Takes the values that never change out of a loop's arguments, and copies constant scalars into a `shard_map`.

    JAX threads weights, sizes and the platform index through such arguments, which hides them from other passes.
    """

    def run(self, module: ir.Module) -> None:
        # Inner loops first: what an inner loop only carries, the outer one may only carry too.
        for loop in reversed(ir.walk(module, "stablehlo.while")):
            _forward_loop(loop)
        for op in ir.walk(module, ir.MANUAL):
            for operand, argument in zip(op.operands, ir.body(op).arguments, strict=True):
                if ir.shape_of(operand.type) == () and ir.small_integers(operand):
                    argument.replace_all_uses_with(ir.defining(operand).clone(ip=ir.at_start(op)).result)


def _forward_loop(loop: ir.Op) -> None:
    condition, body = ir.blocks(loop)
    returned = ir.terminator(body).operands
    carried = [
        index
        for index, (operand, argument) in enumerate(zip(loop.operands, body.arguments, strict=True))
        if returned[index] in (argument, operand) and operand.type == argument.type and not ir.is_token(operand.type)
    ]
    if not carried:
        ir.decline(loop, "every value changes in the loop")
        return
    for index in reversed(carried):
        loop.results[index].replace_all_uses_with(loop.operands[index])
        for block in (condition, body):
            block.arguments[index].replace_all_uses_with(loop.operands[index])
    changing = sorted(set(range(len(loop.operands))).difference(carried))
    if not changing:
        return
    for index in reversed(carried):
        condition.erase_argument(index)
        body.erase_argument(index)
    end = ir.terminator(body)
    with ir.mlir.InsertionPoint(end), end.location:
        ir.create(end.name, [end.operands[index] for index in changing], [])
    end.erase()
    smaller = ir.rebuild(loop, [loop.operands[i] for i in changing], [loop.results[i].type for i in changing])
    # These give a sharding for each of the old results.
    ir.drop_attributes(smaller, "mhlo.sharding", "sdy.sharding")
    for index, result in zip(changing, smaller.results, strict=True):
        loop.results[index].replace_all_uses_with(result)
    loop.erase()
