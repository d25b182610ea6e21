import math

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import is_dense_2d
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.cpu.channels_last import input_order, output_order
from callmodule._compiler.passes.layouts import stored
from callmodule._ir import array_ops as ops

_MOST_WIDTH = 16
_LEAST_KERNEL = 1 << 18
"""For a smaller one, the gain is not worth the time that another op takes to compile."""


class GatherWindows(Pass):
    """Computes a float32 convolution of a narrow image with a large kernel as one product with all its windows.

    XLA's own kernel reads all the weights for each row of the result. This takes static 2-D convolutions with their
    channels last, whose result is at most 16 wide and whose kernel has 2^18 elements or more. If there is padding, the
    kernel must be marked finite.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.convolution"):
            if not _suits(op):
                ir.decline(op, "it is not a dense 2-D convolution of a narrow image with a large kernel")
            elif any(ir.integers(op, "padding")) and not stored.is_marked(op.operands[1], "finite"):
                ir.decline(op, "it has padding, and its kernel is not known to be finite")
            else:
                with ir.before(op):
                    ir.replace(op, [_convolve(op)])


def _suits(op: ir.Op) -> bool:
    return (
        is_dense_2d(op)
        and all(ir.element_count(value.type) for value in (*op.operands, op.result))
        and input_order(op) == output_order(op) == [0, 1, 2, 3]
        and (ir.element_count(op.operands[1].type) or 0) >= _LEAST_KERNEL
        and op.result.type.shape[2] <= _MOST_WIDTH
    )


def _convolve(op: ir.Op) -> ir.Value:
    window, (*places, outputs), taps = ir.window(op), op.result.type.shape, op.operands[1].type.shape[:2]
    image = ops.barrier(ops.pad(op.operands[0], 0, [(0, 0), *window.padding, (0, 0)]))
    *sizes, inputs = image.type.shape
    batch, row, column, down, across = np.indices([*places, *taps])
    (row_step, column_step), (down_step, across_step) = window.strides, window.window_dilations
    pixels = np.ravel_multi_index(
        (batch, row * row_step + down * down_step, column * column_step + across * across_step), sizes
    )
    found = ops.take(ops.reshape(image, [math.prod(sizes), inputs]), ir.constant(pixels.ravel().astype(np.int32)))
    length = math.prod(taps) * inputs
    rows, matrix = ops.reshape(found, [math.prod(places), length]), ops.reshape(op.operands[1], [length, outputs])
    return ops.reshape(ops.matmul(ops.barrier(rows), matrix), op.result.type.shape)
