import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.layouts import stored
from callmodule._ir import array_ops as ops


class PadConvolutions(Pass):
    """Pads the input of a static convolution up front, where it is smaller than a kernel that is marked finite.

    Otherwise XLA swaps the two operands and reverses the kernel. It would fold that for a constant, but for a lifted
    weight it does it on every call, and the swapped convolution has no fast CPU kernel.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.convolution"):
            image, kernel = op.operands
            numbers = ir.convolution_numbers(op)
            axes = numbers.input_spatial_dimensions, numbers.kernel_spatial_dimensions
            padding = np.reshape(ir.integers(op, "padding"), (-1, 2))
            is_static = all(ir.element_count(value.type) for value in op.operands)
            is_plain = padding.size and padding.min() >= 0 and set(ir.integers(op, "lhs_dilation")) <= {1}
            if not (is_static and is_plain and isinstance(image.type.element_type, ir.mlir.FloatType)):
                ir.decline(op, "it is not a plain padded convolution")
            elif all(image.type.shape[i] >= kernel.type.shape[k] for i, k in zip(*axes, strict=True)):
                ir.decline(op, "the input is no smaller than the kernel")
            elif not stored.is_marked(kernel, "finite"):
                ir.decline(op, "its kernel is not known to be finite")
            else:
                with ir.before(op):
                    op.operands[0] = _padded(image, axes[0], padding)
                del op.attributes["padding"]


def _padded(image: ir.Value, axes: list[int], padding: np.ndarray) -> ir.Value:
    edges = np.zeros((image.type.rank, 2), np.int64)
    edges[axes] = padding
    # The barrier keeps XLA from folding the padding back into the convolution.
    return ops.barrier(ops.pad(image, 0, edges.tolist()))
