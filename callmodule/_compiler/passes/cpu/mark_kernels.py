import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import Fixed, can_take_weights
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.layouts import stored
from callmodule._ir import evaluating


class MarkKernels(Pass):
    """Marks each constant kernel of a convolution as `finite` or `not-finite`, while its values can still be read.

    Zeros in place of a convolution's padding make NaN of a weight that is not finite, and a window that skips its
    padding does not. So only a finite kernel is stored in panels, and one that is not stays with XLA.
    """

    def run(self, module: ir.Module) -> None:
        fixed = Fixed()
        for op in filter(can_take_weights, ir.walk(module, "stablehlo.convolution", "stablehlo.dynamic_conv")):
            kernel = op.operands[1]
            if op.operands[0] in fixed or kernel not in fixed or (array := evaluating.array_of(kernel, {})) is None:
                ir.decline(op, "it does not apply a known kernel to something that varies")
                continue
            with ir.before(op):
                (op.operands[1],) = stored.mark("finite" if np.isfinite(array).all() else "not-finite", kernel)
