import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32
from callmodule._compiler.kernels import storing
from callmodule._compiler.kernels.forms import Blocks, Floats, Form
from callmodule._compiler.passes import Pass
from callmodule._core.program import PRECISIONS
from callmodule._ir import evaluating

_LEAST_MASK = 1e4
"""No trained weight is this large."""
_LEAST_MILD_MASK = 50
"""A value from here on is a mask if it stands apart from the others, as -100 does among weights near 1."""
_TINY = 1e-25
"""Below it, the scales of a matrix's smaller blocks could be taken for zero."""
_LEAST_VOCABULARY = (4096, 192)
"""The rows and the width of a table of words. A smaller one holds positions or angles, which 4 bits would ruin."""


class StoreLowerPrecision(Pass):
    """Rounds float32 weights to `precision`, which is `bfloat16`, `int8` or `int4`, and stores them in panels.

    It takes those of products, of convolutions that are large enough to gain, and of embeddings. An integer type gets a
    scale for each 32 terms of a sum. It leaves an op that asks for a high precision or an algorithm, and a matrix that
    holds a mask such as -1e9, which would round to an infinity or hide the rest of its block.
    """

    precision: str

    def run(self, module: ir.Module) -> int:
        """Gives the number of weights that it changed."""
        if self.precision not in PRECISIONS:
            raise ir.ModuleError(f"the precision must be one of {', '.join(PRECISIONS)}, not {self.precision!r}")
        return storing.store_weights(module, self._form, copies_shared=True)

    def _form(self, use: storing.Use) -> Form | None:
        op = use.op
        if ir.dtype_of(use.matrices.type) != FLOAT32 or not use.may_be_narrow:
            ir.decline(op, "it is not in float32, or has too few weights for each result to gain")
        elif "precision_config" in op.attributes and "HIGH" in str(op.attributes["precision_config"]):
            ir.decline(op, "it asks for a high precision")
        elif not _can_be_rounded(use.matrices):
            ir.decline(op, "its matrix may hold a mask, or values that are tiny or not finite")
        elif self.precision == "bfloat16":
            return Floats("bf16", rounds_rows=True)
        else:
            return Blocks(4 if self.precision == "int4" and _bears_4_bits(use) else 8)
        return None


def _bears_4_bits(use: storing.Use) -> bool:
    """A convolution would lose much and run no faster. A tied table gives the logits, whose errors nothing averages."""
    if use.is_table:
        return all(size >= least for size, least in zip(use.matrices.type.shape, _LEAST_VOCABULARY, strict=True))
    return use.op.name == "stablehlo.dot_general" and not use.is_tied


def _can_be_rounded(matrix: ir.Value) -> bool:
    if (array := evaluating.array_of(matrix, {})) is None:
        return False
    largest = np.maximum(array.max(), -array.min())
    if not _TINY < largest < _LEAST_MASK:
        return False
    return bool(largest < _LEAST_MILD_MASK or ((abs(array) > largest / 50) & (abs(array) < largest / 2)).mean() >= 0.1)
