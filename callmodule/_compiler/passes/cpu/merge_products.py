from dataclasses import dataclass
from typing import ClassVar

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32, Fixed, is_float32
from callmodule._ir import array_ops as ops
from callmodule._ir import parsing


@dataclass(frozen=True)
class MergeProducts:
    """Makes one product of those that multiply the same float32 value by different weight matrices.

    An attention's query, key and value are such products. Each result becomes a slice of the wide one.
    """

    name: ClassVar[str] = "merge-products"

    def run(self, module: ir.Module) -> None:
        fixed, groups = Fixed(), dict[tuple[object, ...], list[ir.Op]]()
        for op in filter(is_float32, fixed.products(module, "dot_general")):
            numbers, (value, weight) = ir.dot_numbers(op), op.operands
            is_matrix = weight.type.rank == 2 and numbers.rhs_contracting_dimensions == [0]
            if is_matrix and not numbers.rhs_batching_dimensions and len(ir.users(weight)) == 1 and ir.is_at_top(op):
                groups.setdefault((value, *numbers.lhs_contracting_dimensions), []).append(op)
        for group in groups.values():
            if len(group) > 1:
                _merge(group)
            else:
                ir.decline(group[0], "no other product takes the same value")
        parsing.run_native(module, "cse")


def _merge(group: list[ir.Op]) -> None:
    first = group[0]
    for op in group[1:]:
        _hoist(op.operands[1], first)
    with ir.before(first):
        weight = ops.concatenate([op.operands[1] for op in group], 1)
        shape = (*(ir.shape_of(first.result.type) or ())[:-1], weight.type.shape[1])
        numbers = first.attributes["dot_dimension_numbers"]
        wide = ir.emit(
            "dot_general", [first.operands[0], weight], ir.tensor_type(shape, FLOAT32), dot_dimension_numbers=numbers
        )
        start = 0
        for op in group:
            width = op.operands[1].type.shape[1]
            op.result.replace_all_uses_with(ir.cast(ops.columns(wide, start, width), op.result.type))
            start += width


def _hoist(value: ir.Value, place: ir.Op) -> None:
    """Move the ops that compute a fixed value before `place`, if they come after it."""
    op = ir.defining(value)
    if not op.is_before_in_block(place):
        for operand in op.operands:
            _hoist(operand, place)
        op.move_before(place)
