"""Finding the values that are the same in every call, because they are computed from constants alone."""

import numpy as np

from callmodule import _ir as ir

WEIGHT_ELEMENTS = 256
"""A constant with at least this many elements is a weight."""
FLOAT32 = np.dtype(np.float32)
_OPS = {
    *ir.ELEMENTWISE,
    *("broadcast_in_dim", "concatenate", "dot_general", "gather", "iota", "pad", "reduce", "reshape", "reverse"),
    *("slice", "transpose"),
}
_CONTROL_FLOW = (*ir.CONTROL_FLOW, "func.func")


class Fixed:
    """Answers are remembered, so it must not be asked about a value that a pass has since erased."""

    def __init__(self) -> None:
        self._known: dict[ir.Value, bool] = {}

    def __contains__(self, value: ir.Value) -> bool:
        pending = [value]
        while pending:
            top = pending[-1]
            op = ir.producer_named(top, "constant", *_OPS)
            if op is None or (len(op.regions) and not ir.reducer_name(op)) or ir.element_count(top.type) is None:
                self._known[pending.pop()] = ir.weight_of(ir.producer(top)) is not None
                continue
            answers = [self._known.get(operand) for operand in op.operands]
            if False in answers or None not in answers:
                self._known[pending.pop()] = False not in answers
            else:
                pending.append(op.operands[answers.index(None)])
        return self._known[value]

    def is_weight(self, value: ir.Value) -> bool:
        return (ir.element_count(value.type) or 0) >= WEIGHT_ELEMENTS and value in self and not _is_broadcast(value)

    def products(self, module: ir.Module, *names: str) -> list[ir.Op]:
        """The ops with these names that multiply something that varies by a weight, which is their second operand."""
        found = [op for op in ir.walk(module, *(f"stablehlo.{name}" for name in names)) if can_take_weights(op)]
        return [op for op in found if self.is_weight(op.operands[1]) and op.operands[0] not in self]


def _is_broadcast(value: ir.Value) -> bool:
    """Such a value is not stored whole."""
    op = ir.producer_named(value, "broadcast_in_dim", "constant")
    if op is None or op.name == ir.CONSTANT:
        return op is not None and ir.is_splat(op)
    return ir.element_count(op.operands[0].type) != ir.element_count(value.type)


def can_take_weights(op: ir.Op) -> bool:
    """Other regions, such as a reduction's, cannot use main's arguments."""
    is_ranked = all(ir.shape_of(value.type) is not None for value in (*op.operands, *op.results))
    outer = op.parent
    while outer is not None and outer.name in _CONTROL_FLOW:
        outer = outer.parent
    return is_ranked and outer is not None and outer.name == "builtin.module"


def is_float32(op: ir.Op) -> bool:
    """Whether a product or a convolution is an ordinary one, in float32 throughout."""
    values = (op.operands[0], op.operands[1], op.result)
    return "algorithm" not in op.attributes and all(str(value.type.element_type) == "f32" for value in values)


def is_of_bytes(op: ir.Op) -> bool:
    """Whether a product or a convolution takes int8, and gives its sums in int32."""
    types = [str(value.type.element_type) for value in (op.operands[0], op.operands[1], op.result)]
    return types == ["i8", "i8", "i32"]
