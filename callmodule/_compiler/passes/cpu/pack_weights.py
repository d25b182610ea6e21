import math

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.layouts import stored
from callmodule._ir import array_ops as ops

_WORTH_TWO_ROWS = 1 << 16
"""The elements of a weight from which its packed kernel is faster for two rows than XLA's own loop is for one."""


class PackWeights(Pass):
    """Marks those of main's `arguments` that are the weight of a product or a convolution, for XLA to pack once.

    XLA finds the packed copy by the buffer's address, so they must never change or move. It has no packed kernel for
    a single row, so with `double-rows` such a product is computed for two.
    """

    arguments: tuple[int, ...] = ()
    double_rows: bool = False

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        attributes, values = ir.boundary_attributes(main, "arg"), ir.body(main).arguments
        for index in self.arguments:
            if not 0 <= index < len(values):
                raise ir.ModuleError(f"main has no argument {index} to pack", main.location)
            if products := list(filter(ir.is_at_top, products_with(values[index]))):
                attributes[index]["mhlo.frontend_attributes"] = ir.mlir.Attribute.parse('{is_constant = "true"}')
            for op in filter(_has_one_row, products if self.double_rows else ()):
                with ir.before(op):
                    _double_row(op)
        ir.set_boundary_attributes(main, "arg", attributes)


def weight_positions(module: ir.Module) -> tuple[int, ...]:
    return tuple(index for index, role in enumerate(ir.parameters(ir.main(module))) if role.role == "weight")


def packable_bytes(module: ir.Module) -> int:
    """Of a module whose weights are lifted: about how much memory their packed copies take."""
    weights = [ir.body(ir.main(module)).arguments[index] for index in weight_positions(module)]
    packed = [value for value in weights if products_with(value) or any(map(stored.is_mark, ir.users(value)))]
    return sum((ir.element_count(value.type) or 0) * ir.dtype_of(value.type).itemsize for value in packed)


def products_with(weight: ir.Value) -> list[ir.Op]:
    """The products and convolutions whose second operand is `weight` or a reshape of it."""
    found = []
    for op in ir.users(weight):
        if op.name == "stablehlo.reshape":
            found += products_with(op.result)
        elif op.name in ("stablehlo.dot_general", "stablehlo.convolution") and op.operands[1] == weight:
            found.append(op)
    return list(dict.fromkeys(found))


def _has_one_row(op: ir.Op) -> bool:
    if op.name != "stablehlo.dot_general" or (ir.element_count(op.operands[1].type) or 0) < _WORTH_TWO_ROWS:
        return False
    numbers, shape = ir.dot_numbers(op), op.operands[0].type.shape
    summed = numbers.lhs_contracting_dimensions
    is_one_row = math.prod(shape) == math.prod(shape[axis] for axis in summed)
    return is_one_row and not numbers.lhs_batching_dimensions and "algorithm" not in op.attributes


def _double_row(op: ir.Op) -> None:
    (row, right), numbers = op.operands, ir.dot_numbers(op)
    rows = ops.barrier(ops.broadcast(row, range(1, row.type.rank + 1), [2, *row.type.shape]))
    shifted = numbers._replace(lhs_contracting_dimensions=[axis + 1 for axis in numbers.lhs_contracting_dimensions])
    type_ = ir.tensor_type((2, *op.result.type.shape), ir.dtype_of(op.result.type))
    both = ops.barrier(ir.emit("dot_general", [rows, right], type_, dot_dimension_numbers=ir.dot_attribute(shifted)))
    ir.replace(op, [ops.item(both, 0)])
