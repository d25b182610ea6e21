from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import Fixed, is_float32
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops
from callmodule._ir import parsing


class MergeProducts(Pass):
    """Makes one product of those that multiply the same float32 value by different weight matrices.

    An attention's query, key and value are such products. Each result becomes a slice of the wide one. With `halves`,
    it merges those in float16 and bfloat16 too.
    """

    halves: bool = False

    def run(self, module: ir.Module) -> None:
        fixed, groups = Fixed(), dict[tuple[object, ...], list[ir.Op]]()
        for op in filter(self._applies, fixed.products(module, "dot_general")):
            numbers, (value, weight) = ir.dot_numbers(op), op.operands
            is_matrix = weight.type.rank == 2 and numbers.rhs_contracting_dimensions == [0]
            if is_matrix and not numbers.rhs_batching_dimensions and len(ir.users(weight)) == 1 and ir.is_at_top(op):
                key = (value, op.result.type.element_type, *map(str, _kept_attributes(op).values()))
                groups.setdefault(key, []).append(op)
        for group in groups.values():
            if len(group) > 1:
                _merge(group)
            else:
                ir.decline(group[0], "no other product takes the same value")
        parsing.run_native(module, "cse")

    def _applies(self, op: ir.Op) -> bool:
        has_halves = {str(value.type.element_type) for value in op.operands} in ({"f16"}, {"bf16"})
        return is_float32(op) or (self.halves and has_halves and "algorithm" not in op.attributes)


def _kept_attributes(op: ir.Op) -> dict[str, object]:
    """On a GPU, the precision decides whether float32 is rounded before it is multiplied."""
    return {
        name: op.attributes[name] for name in ("dot_dimension_numbers", "precision_config") if name in op.attributes
    }


def _merge(group: list[ir.Op]) -> None:
    first = group[0]
    for op in group[1:]:
        _hoist(op.operands[1], first)
    with ir.before(first):
        weight = ops.concatenate([op.operands[1] for op in group], 1)
        shape = (*(ir.shape_of(first.result.type) or ())[:-1], weight.type.shape[1])
        wide_type = ir.tensor_type(shape, ir.dtype_of(first.result.type))
        wide = ir.emit("dot_general", [first.operands[0], weight], wide_type, **_kept_attributes(first))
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
