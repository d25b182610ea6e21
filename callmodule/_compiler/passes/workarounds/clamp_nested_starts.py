import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops


class ClampNestedStarts(Pass):
    """Clamps the starts of a dynamic slice or update that shares an array with another, as the op itself would.

    Before jaxlib 0.12, XLA merges the two by adding their starts, which is right only if both are in range.
    """

    def run(self, module: ir.Module) -> None:
        nested: dict[ir.Op, None] = {}
        for op in ir.walk(module, "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice"):
            is_update = op.name == "stablehlo.dynamic_update_slice"
            for array in list(op.operands)[: 1 + is_update]:
                source = ir.looking_through(array, "reshape", "transpose")
                if inner := ir.producer_named(source, "dynamic_slice", "dynamic_update_slice"):
                    nested |= dict.fromkeys((inner, op))
        for op in nested:
            if op.operands[0].type.has_static_shape:
                with ir.before(op):
                    _clamp(op)


def _clamp(op: ir.Op) -> None:
    whole = op.operands[0].type.shape
    part = (op.result if op.name == "stablehlo.dynamic_slice" else op.operands[1]).type.shape
    for index, (size, taken) in enumerate(zip(whole, part, strict=True), len(op.operands) - len(whole)):
        last = min(size - taken, np.iinfo(ir.dtype_of(op.operands[index].type)).max)
        op.operands[index] = ops.apply("clamp", 0, op.operands[index], last)
