from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops


class PairChannels(Pass):
    """Adds a channel of zeros to each group of a static depthwise convolution in float64 or complex128.

    XLA's CPU compiler computes groups of one channel as a dense convolution whose kernel is zero between the groups.
    A NaN or an infinity in one channel then reaches all the others.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.convolution"):
            numbers = ir.convolution_numbers(op)
            axes = numbers.input_feature_dimension, numbers.kernel_input_feature_dimension
            is_depthwise = ir.integer(op, "feature_group_count") > 1 and op.operands[1].type.shape[axes[1]] == 1
            is_wide = any("f64" in str(value.type) for value in (*op.operands, op.result))
            if not (is_depthwise and is_wide and all(ir.element_count(value.type) for value in op.operands)):
                ir.decline(op, "it is not a static depthwise convolution of 64-bit floats")
                continue
            with ir.before(op):
                for side, axis in enumerate(axes):
                    gaps = [int(other == axis) for other in range(op.result.type.rank)]
                    op.operands[side] = ops.pad(ops.dilate(op.operands[side], 0, gaps), 0, [(0, gap) for gap in gaps])
