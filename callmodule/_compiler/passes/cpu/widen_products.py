from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32, Fixed, can_take_weights
from callmodule._compiler.kernels.forms import REARRANGING
from callmodule._compiler.kernels.storing import is_lookup
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops
from callmodule._ir import parsing

_NARROW = ("bf16", "f16")
_TAKING_FROM_WEIGHTS = (*REARRANGING, "dynamic_slice")


class WidenProducts(Pass):
    """Writes a product or a convolution that has a bfloat16 or float16 weight as one in float32, and rounds its result.

    That is how XLA computes it too. The weight is widened where it is defined, for every op that takes a part of it, so
    that `store-panels` stores it once, and narrow again. With `tables`, so is an embedding that no product shares.
    """

    tables: bool = False

    def run(self, module: ir.Module) -> None:
        fixed, wide = Fixed(), dict[ir.Value, ir.Value]()
        products = filter(_is_narrow, ir.walk(module, *(f"stablehlo.{name}" for name in ir.PRODUCTS)))
        found = [(op, [fixed.is_weight(_source(each)) for each in list(op.operands)[:2]]) for op in products]
        for op, are_weights in found:
            if sum(are_weights) == 1:
                with ir.before(op):
                    operands = [
                        _widened(value, wide) if is_weight else ops.convert(value, FLOAT32)
                        for value, is_weight in zip(op.operands, are_weights, strict=False)
                    ]
                    _replace(op, [*operands, *list(op.operands)[2:]])
        for op in filter(is_lookup, ir.walk(module, "stablehlo.gather") if self.tables else ()):
            if str(op.result.type.element_type) in _NARROW and fixed.is_weight(op.operands[0]):
                with ir.before(op):
                    _replace(op, [_widened(op.operands[0], wide), op.operands[1]])
        if not wide:
            ir.decline(ir.main(module), "no product has a narrow weight")
            return
        for op in ir.walk(module, "stablehlo.gather"):
            if op.operands[0] in wide:
                with ir.before(op):
                    _replace(op, [wide[op.operands[0]], op.operands[1]])
        ir.erase_all_unused(module)
        parsing.run_native(module, "cse")


def _is_narrow(op: ir.Op) -> bool:
    left, right, result = (str(value.type.element_type) for value in (*list(op.operands)[:2], op.result))
    is_plain = "algorithm" not in op.attributes and can_take_weights(op)
    return is_plain and left == right and left in _NARROW and result in (left, "f32")


def _source(value: ir.Value) -> ir.Value:
    return ir.looking_through(value, *_TAKING_FROM_WEIGHTS)


def _in_float32(op: ir.Op, operands: list[ir.Value]) -> ir.Value:
    return ir.rebuild(op, operands, [ir.tensor_type(ir.shape_of(op.result.type), FLOAT32)]).result


def _replace(op: ir.Op, operands: list[ir.Value]) -> None:
    op.result.replace_all_uses_with(ir.cast(_in_float32(op, operands), op.result.type))


def _widened(value: ir.Value, wide: dict[ir.Value, ir.Value]) -> ir.Value:
    """`wide` has the weights that are widened so far."""
    value, steps = ir.chain_to(value, *_TAKING_FROM_WEIGHTS)
    if value not in wide:
        wide[value] = ops.convert(value, FLOAT32)
        ir.defining(wide[value]).move_after(ir.defining(value))
    value = wide[value]
    for op in steps:
        value = _in_float32(op, [value, *list(op.operands)[1:]])
    return value
