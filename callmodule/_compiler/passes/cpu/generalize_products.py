from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops


class GeneralizeProducts(Pass):
    """Writes each product as a `dot_general`, and one whose matrix is repeated for every batch as a product with that.

    PyTorch's exporters repeat a weight in this way, which would hide it from the passes that store it.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.dot"):
            if ir.shape_of(op.operands[0].type) is not None:
                with ir.before(op):
                    numbers = ir.dot_attribute(ir.DotNumbers([], [], [op.operands[0].type.rank - 1], [0]))
                    kept = {name: op.attributes[name] for name in op.attributes}
                    ir.replace(
                        op,
                        [
                            ir.emit(
                                "dot_general", list(op.operands), op.result.type, dot_dimension_numbers=numbers, **kept
                            )
                        ],
                    )
        for op in ir.walk(module, "stablehlo.dot_general"):
            if (matrix := _repeated_matrix(op)) is not None:
                numbers = ir.dot_numbers(op)
                summed = [at - len(numbers.rhs_batching_dimensions) for at in numbers.rhs_contracting_dimensions]
                with ir.before(op):
                    op.operands[1] = ops.reshape(matrix, op.operands[1].type.shape[-2:])
                op.attributes["dot_dimension_numbers"] = ir.dot_attribute(
                    ir.DotNumbers([], [], numbers.lhs_contracting_dimensions, summed)
                )
        ir.erase_all_unused(module)


def _repeated_matrix(op: ir.Op) -> ir.Value | None:
    numbers, value = ir.dot_numbers(op), op.operands[1]
    batch = list(range(len(ir.shape_of(value.type) or ()) - 2))
    if not batch or numbers.lhs_batching_dimensions != batch or numbers.rhs_batching_dimensions != batch:
        return None
    matrix = value.type.shape[-2:]
    while (step := ir.producer_named(value, "broadcast_in_dim", "dynamic_broadcast_in_dim", "reshape")) is not None:
        source, last = step.operands[0], [value.type.rank - 2, value.type.rank - 1]
        keeps_matrix = step.name == "stablehlo.reshape" or ir.integers(step, "broadcast_dimensions")[-2:] == last
        if not keeps_matrix or (ir.shape_of(source.type) or ())[-2:] != tuple(matrix):
            break
        value = source
    is_single = min(matrix) > 0 and ir.element_count(value.type) == matrix[0] * matrix[1]
    return value if is_single and value != op.operands[1] else None
