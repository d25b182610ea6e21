import math

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import Fixed
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.layouts import stored
from callmodule._ir import array_ops as ops


class StoreWeightLayouts(Pass):
    """Gives each weight of a product or a convolution the layout that the device's kernels read without a copy.

    For a product, that is a matrix with the summed axes first, or a stack of such matrices. For a convolution on
    the CPU, it is the spatial axes, then the input features, then the output features. With `cuda`, the major number
    of a GPU's compute capability, a kernel gets cuDNN's layout there, and an 8-bit matrix has its summed axes last.
    `lift-weights` computes the transposes once.
    """

    cuda: int = 0

    def run(self, module: ir.Module) -> None:
        fixed = Fixed()
        for op in fixed.products(module, "convolution", "dynamic_conv"):
            with ir.before(op):
                store_kernel(op, self.cuda)
        for op in ir.walk(module, "stablehlo.dot_general"):
            for side in (0, 1):
                if fixed.is_weight(op.operands[side]) and op.operands[1 - side] not in fixed:
                    with ir.before(op):
                        _store_matrix(op, side, must_sum_last=self.cuda > 0 and _bits(op.operands[side]) <= 8)


def _bits(value: ir.Value) -> int:
    return int(getattr(value.type.element_type, "width", 64))


def _kernel_order(op: ir.Op, cuda: int) -> list[int]:
    numbers, bits = ir.convolution_numbers(op), _bits(op.operands[1])
    spatial = numbers.kernel_spatial_dimensions
    inputs, outputs = numbers.kernel_input_feature_dimension, numbers.kernel_output_feature_dimension
    if not cuda:
        return [*spatial, inputs, outputs]
    # What XLA's layout assignment chooses, as its optimized HLO shows.
    has_features_last = (
        len(spatial) <= 2 and bits <= 32 if cuda >= 9 else len(spatial) == 2 and bits <= 16 and cuda >= 7
    )
    return [outputs, *spatial, inputs] if has_features_last else [outputs, inputs, *spatial]


def store_kernel(op: ir.Op, cuda: int = 0) -> None:
    numbers, kernel = ir.convolution_numbers(op), op.operands[1]
    spatial = numbers.kernel_spatial_dimensions
    if reversed_axes := [axis for axis, flag in zip(spatial, ir.integers(op, "window_reversal"), strict=False) if flag]:
        kernel = ops.reverse(kernel, reversed_axes)
        del op.attributes["window_reversal"]
    order = _kernel_order(op, cuda)
    op.operands[1] = ops.transpose(kernel, order)
    op.attributes["dimension_numbers"] = ir.convolution_attribute(
        numbers._replace(
            kernel_spatial_dimensions=list(map(order.index, spatial)),
            kernel_input_feature_dimension=order.index(numbers.kernel_input_feature_dimension),
            kernel_output_feature_dimension=order.index(numbers.kernel_output_feature_dimension),
        )
    )


def _store_matrix(op: ir.Op, side: int, must_sum_last: bool) -> None:
    """A weight on the left has its summed axes last too."""
    numbers, weight = ir.dot_numbers(op), op.operands[side]
    batch = (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions)[side]
    both = (numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions)
    # In the order of the other operand's axes, so that XLA need not transpose that one either.
    pairs = sorted(zip(both[1 - side], both[side], strict=True))
    others, summed = [other for other, _ in pairs], [own for _, own in pairs]
    free = [axis for axis in range(weight.type.rank) if axis not in batch + summed]
    if weight.type.rank == 2 and len(summed) == 1 and len(ir.users(weight)) > 1 and not must_sum_last:
        ir.decline(op, "the kernel can read this matrix either way, and its other users would need a copy of their own")
        return
    groups = (free, summed) if must_sum_last or not side else (summed, free)
    order = [*batch, *groups[0], *groups[1]]
    new = ops.transpose(weight, order)
    if max(map(len, groups)) > 1:
        shape = [math.prod(weight.type.shape[axis] for axis in group) for group in groups]
        (matrix,) = stored.mark("matrix", ops.reshape(new, [*new.type.shape[: len(batch)], *shape]))
        new = ops.reshape(matrix, new.type.shape)
    op.operands[side] = new
    new_batch, new_summed = list(range(len(batch))), [order.index(axis) for axis in summed]
    if side:
        numbers = ir.DotNumbers(numbers.lhs_batching_dimensions, new_batch, others, new_summed)
    else:
        numbers = ir.DotNumbers(new_batch, numbers.rhs_batching_dimensions, new_summed, others)
    op.attributes["dot_dimension_numbers"] = ir.dot_attribute(numbers)
