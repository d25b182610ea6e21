import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32, can_take_weights
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops


class RoundProducts(Pass):
    """Multiplies each static float32 product or quotient by a 1 that XLA cannot see, so it is rounded before a sum.

    XLA fuses a multiply with an add for some shapes and not for others. A token's bits would then depend on how many
    sequences share its step.
    """

    def run(self, module: ir.Module) -> None:
        found = ir.walk(ir.main(module), "stablehlo.multiply", "stablehlo.divide")
        found = [op for op in found if ir.element_count(op.result.type) and ir.dtype_of(op.result.type) == FLOAT32]
        if not (found := list(filter(can_take_weights, found))):
            ir.decline(ir.main(module), "it has no such product outside a reducer")
            return
        with ir.at_start(ir.main(module)):
            # Old releases drop a barrier before they fuse, and would then see a scalar.
            one = ops.item(ops.barrier(ir.constant(np.array([1, 2], FLOAT32))), 0)
        for op in found:
            with ir.before(op):
                plain = ir.rebuild(op, list(op.operands), op.results.types).result
                ir.replace(op, [ops.apply("multiply", plain, ops.spread(one, plain))])
