import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32, Fixed, can_take_weights, is_float32
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.layouts import stored
from callmodule._core import dtypes
from callmodule._core.program import PRECISIONS
from callmodule._ir import array_ops as ops
from callmodule._ir import evaluating

_LEAST_MASK = 1e4
"""No trained weight is this large."""
_LEAST_MILD_MASK = 50
"""A value from here on is a mask if it stands apart from the others, as -100 does among weights near 1."""


class StoreLowerPrecision(Pass):
    """Stores the weight matrix of each float32 product in `precision`, which is `bfloat16` or `int8`.

    An int8 weight gets a scale for each output channel. Our product kernel widens the weights as it reads them.
    It leaves a product that asks for a high precision or an algorithm, and a matrix that holds a mask such as -1e9,
    which would round to an infinity or hide the rest of its column.
    """

    precision: str

    def run(self, module: ir.Module) -> int:
        """Gives the number of products that it changed."""
        if self.precision not in PRECISIONS:
            raise ir.ModuleError(f"the precision must be {' or '.join(PRECISIONS)}, not {self.precision!r}")
        fixed, count = Fixed(), 0
        for op in ir.walk(module, "stablehlo.dot_general"):
            numbers, weight = ir.dot_numbers(op), op.operands[1]
            source = (stored.find(weight, "matrix") or [weight])[0]
            if not fixed.is_weight(source) or op.operands[0] in fixed or not can_take_weights(op):
                continue
            summed = numbers.rhs_contracting_dimensions
            # `store-weight-layouts` leaves a matrix transposed if it has other users.
            is_transposed = weight.type.rank == 2 and summed == [1]
            is_leading = summed == list(range(len(summed))) and (len(summed) == 1 or source != weight)
            is_matrix = source.type.rank == 2 and summed and (is_transposed or is_leading)
            if not is_float32(op) or numbers.rhs_batching_dimensions or not is_matrix:
                ir.decline(op, "it is not a float32 product with one weight matrix")
                continue
            if "precision_config" in op.attributes and "HIGH" in str(op.attributes["precision_config"]):
                ir.decline(op, "it asks for a high precision")
                continue
            if _may_hold_a_mask(source):
                ir.decline(op, "its matrix may hold a mask, or values that are not finite")
                continue
            with ir.before(op):
                matrix = ops.transpose(source, [1, 0]) if is_transposed else source
                matrix = _as_bfloat16(matrix) if self.precision == "bfloat16" else _as_int8(matrix)
                op.operands[1] = matrix if is_transposed else ops.reshape(matrix, weight.type.shape)
            if is_transposed:
                op.attributes["dot_dimension_numbers"] = ir.dot_attribute(
                    numbers._replace(rhs_contracting_dimensions=[0])
                )
            count += 1
        return count


def _may_hold_a_mask(matrix: ir.Value) -> bool:
    if (array := evaluating.array_of(matrix, {})) is None:
        return True
    largest = np.maximum(array.max(), -array.min())
    if not largest < _LEAST_MASK:
        return True
    if largest < _LEAST_MILD_MASK:
        return False
    return bool(((abs(array) > largest / 50) & (abs(array) < largest / 2)).mean() < 0.1)


def _as_bfloat16(matrix: ir.Value) -> ir.Value:
    (narrow,) = stored.mark("bfloat16", ops.convert(matrix, dtypes.from_mlir("bf16")))
    return ops.convert(narrow, FLOAT32)


def _as_int8(matrix: ir.Value) -> ir.Value:
    """A column of zeros has the scale 0."""
    shape = matrix.type.shape
    (largest,) = ir.reduce([ops.apply("abs", matrix)], [ir.scalar(0, FLOAT32)], [0], ["maximum"])
    top = ops.full(largest.type.shape, 127, FLOAT32)
    scaled = ops.apply("multiply", matrix, ops.broadcast(ops.apply("divide", top, largest), [1], shape))
    codes = ops.convert(ops.apply("round_nearest_even", scaled), np.dtype(np.int8))
    codes, scales = stored.mark("int8", codes, ops.apply("divide", largest, top))
    return ops.apply("multiply", ops.convert(codes, FLOAT32), ops.broadcast(scales, [1], shape))
