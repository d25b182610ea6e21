from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from callmodule import _ir as ir
from callmodule._ir import array_ops as ops


@dataclass(frozen=True)
class ClampNestedStarts:
    """Clamps the starts of a dynamic slice or update that shares an array with another, as the op itself would.

    Before jaxlib 0.12, XLA merges the two by adding their starts, which is right only if both are in range.
    """

    name: ClassVar[str] = "clamp-nested-starts"

    def run(self, module: ir.Module) -> None:
        nested: dict[ir.Op, None] = {}
        for op in ir.walk(module, "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice"):
            is_update = op.name == "stablehlo.dynamic_update_slice"
            for array in list(op.operands)[: 1 + is_update]:
                while view := ir.producer_named(array, "reshape", "transpose"):
                    array = view.operands[0]
                if inner := ir.producer_named(array, "dynamic_slice", "dynamic_update_slice"):
                    nested |= dict.fromkeys((inner, op))
        for op in nested:
            if op.operands[0].type.has_static_shape:
                with ir.before(op):
                    _clamp(op)


def _clamp(op: ir.Op) -> None:
    whole = op.operands[0].type.shape
    part = (op.result if op.name == "stablehlo.dynamic_slice" else op.operands[1]).type.shape
    for index, (size, taken) in enumerate(zip(whole, part, strict=True), len(op.operands) - len(whole)):
        dtype = ir.dtype_of(op.operands[index].type)
        last = ir.scalar(min(size - taken, np.iinfo(dtype).max), dtype)
        op.operands[index] = ops.apply("clamp", ir.scalar(0, dtype), op.operands[index], last)
