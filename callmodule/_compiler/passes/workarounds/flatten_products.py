import math

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops


class FlattenProducts(Pass):
    """Makes a static product with an argument, which may be a weight, into a product of two matrices.

    XLA does that too, with a transpose of each operand that only its simplifier removes. With the simplifier off, it
    would then copy the weight in every call.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.dot_general"):
            numbers, is_static = ir.dot_numbers(op), all(ir.element_count(value.type) for value in op.operands)
            source = ir.looking_through(op.operands[1], "reshape")
            if not is_static or numbers.lhs_batching_dimensions or ir.producer(source):
                ir.decline(op, "it is dynamic, has batch axes, or its second operand is no argument")
            elif "sdy.sharding" in op.attributes or "mhlo.sharding" in op.attributes:
                ir.decline(op, "its result has a sharding")
            elif len(numbers.lhs_contracting_dimensions) == 1 and all(value.type.rank <= 2 for value in op.operands):
                ir.decline(op, "it is flat")
            else:
                with ir.before(op):
                    _flatten(op, numbers)


def _flatten(op: ir.Op, numbers: ir.DotNumbers) -> None:
    left, left_axis = _matrix(op.operands[0], numbers.lhs_contracting_dimensions)
    right, right_axis = _matrix(op.operands[1], numbers.rhs_contracting_dimensions)
    shape = left.type.shape[1 - left_axis], right.type.shape[1 - right_axis]
    flat = ir.rebuild(op, [left, right], [ir.tensor_type(shape, ir.dtype_of(op.result.type))])
    flat.attributes["dot_dimension_numbers"] = ir.dot_attribute(ir.DotNumbers([], [], [left_axis], [right_axis]))
    ir.replace(op, [ops.reshape(flat.result, op.result.type.shape)])


def _matrix(value: ir.Value, summed: list[int]) -> tuple[ir.Value, int]:
    """The operand as a matrix, and which of its two axes is summed over."""
    kept = [axis for axis in range(value.type.rank) if axis not in summed]
    length, count = (math.prod(value.type.shape[axis] for axis in axes) for axes in (summed, kept))
    if summed == list(range(len(summed))) and kept:
        return ops.reshape(ir.looking_through(value, "reshape"), [length, count]), 0
    return ops.reshape(ir.looking_through(ops.transpose(value, kept + summed), "reshape"), [count, length]), 1
