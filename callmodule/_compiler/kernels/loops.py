"""XLA compiles a loop of small ops into one function, whose step takes less time than one call of a kernel."""

import math

from callmodule import _ir as ir

_HEAVY = ("convolution", "dot_general", "dynamic_conv", "reduce", "reduce_window")
_MOST_ELEMENTS = 1 << 13


def in_small_loops(module: ir.Module) -> set[ir.Value]:
    """The first results of the heavy ops that are best left in such loops. A size that is not known counts as 1."""
    found: set[ir.Value] = set()
    for loop in ir.walk(module, "stablehlo.while"):
        heavy = ir.walk(loop, *(f"stablehlo.{name}" for name in _HEAVY))
        shapes = [ir.shape_of(value.type) or () for op in heavy for value in (*op.operands, *op.results)]
        if sum(math.prod(size for size in shape if isinstance(size, int)) for shape in shapes) < _MOST_ELEMENTS:
            found.update(op.results[0] for op in heavy)
    return found
