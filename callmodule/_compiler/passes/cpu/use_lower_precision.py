import math

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.cpu.store_lower_precision import quantized
from callmodule._compiler.passes.layouts import stored
from callmodule._ir import array_ops as ops


class UseLowerPrecision(Pass):
    """Computes each static product in the precision that `store-lower-precision` gave its weight.

    The other operand is rounded to bfloat16, or to int8 with a scale for each row, which keeps rows independent. Sums
    are in float32 or int32, and the result is float32.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.dot_general"):
            if (found := stored.find(op.operands[1], "bfloat16", "int8")) is None:
                ir.decline(op, "its weight is not stored in a lower precision")
                continue
            value, summed = op.operands[0], ir.dot_numbers(op).lhs_contracting_dimensions
            free = [axis for axis in range(value.type.rank) if axis not in summed]
            shape = [math.prod(value.type.shape[axis] for axis in free), found[0].type.shape[0]]
            with ir.before(op):
                rows = ops.reshape(ops.transpose(value, free + summed), shape)
                ir.replace(op, [ops.reshape(_product(rows, *found), op.result.type.shape)])


def _product(rows: ir.Value, weight: ir.Value, column_scales: ir.Value | None = None) -> ir.Value:
    if column_scales is None:
        # XLA would fold a transpose on either side into the product, and jaxlib 0.10 then has no kernel for it.
        # It would also move the rounding into an attention before it, which doubles that one's time.
        narrow = ops.barrier(ops.convert(ops.barrier(rows), ir.dtype_of(weight.type)))
        return ops.barrier(ops.matmul(narrow, weight, FLOAT32))
    codes, row_scales = quantized(rows, 0)
    result = ops.convert(ops.matmul(codes, weight, np.dtype(np.int32)), FLOAT32)
    for axis, scales in ((1, column_scales), (0, row_scales)):
        result = ops.apply("multiply", result, ops.broadcast(scales, [axis], result.type.shape))
    return result
