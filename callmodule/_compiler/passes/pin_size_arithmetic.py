import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.size_arithmetic import SizeArithmetic, is_sum
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops

_ELEMENTARY = {
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh"),
    *("cbrt", "cosh", "cosine", "digamma", "erf", "erf_inv"),
    *("erfc", "exponential", "exponential_minus_one", "lgamma", "log", "log_plus_one", "logistic", "power", "rsqrt"),
    *("sine", "sinh", "tan", "tanh"),
}
_FLOAT64 = np.dtype(np.float64)


class PinSizeArithmetic(Pass):
    """Makes the floats that are computed from sizes alone come out the same in an exact and in a padded call.

    Each such op gets barriers before it, so that XLA runs it as it is written, whether the sizes are constants or not.
    With `float64`, sums and elementary functions are computed in that type and rounded once. Then the
    order of a sum does not show, and `log(n)` is as exact as a folded constant.

    It leaves what decides a shape, and arrays that are rounded to whole numbers. Padding must keep clear of those.
    """

    float64: bool = True

    def run(self, module: ir.Module) -> None:
        found = SizeArithmetic(ir.main(module))
        loose = list(found.loose_ops())
        left = found.left_to_xla() if loose else set()
        for op, _ in loose:
            if op.results[0] in left:
                ir.decline(op, "it decides a shape, or an array of whole numbers")
            elif not is_sum(op):
                if self.float64 and ir.operation_name(op) in _ELEMENTARY and _can_widen(op):
                    _widen(op := _undressed(op))
                _pin(op)
            elif self.float64 and _can_widen(op):
                _widen(op)
            else:
                ir.decline(op, "it is a sum that cannot be taken in float64")


def _pin(op: ir.Op) -> None:
    with ir.before(op):
        for index, value in enumerate(list(op.operands)):
            if ir.is_inexact(value.type):
                op.operands[index] = ops.barrier(_unfused(value))


def _unfused(value: ir.Value) -> ir.Value:
    """The same values. Before jaxlib 0.11.1, a barrier alone lets a product fuse with the sum that uses it."""
    if ir.producer_named(value, "multiply") is None or str(value.type.element_type) not in ("f32", "f64"):
        return value
    return ops.apply("maximum", value, ops.apply("negate", ops.apply("abs", value)))


def _can_widen(op: ir.Op) -> bool:
    floats = [value for value in (*op.operands, *op.results) if ir.is_inexact(value.type)]
    is_narrow = all(str(value.type.element_type) in ("f32", "f16", "bf16") for value in floats)
    is_plain = ir.reducer_name(op) == "add" if len(op.regions) else not (is_sum(op) and ir.callees(op))
    return is_narrow and is_plain and "algorithm" not in op.attributes


def _undressed(op: ir.Op) -> ir.Op:
    """A composite's decomposition is for one type, and the op that it stands for takes any."""
    if op.name != "stablehlo.composite":
        return op
    with ir.before(op):
        plain = ir.create(ir.text(op, "name"), op.operands, op.results.types)
    ir.replace(op, plain.results)
    return plain


def _widen(op: ir.Op) -> None:
    narrow = op.result.type
    with ir.before(op):
        for index, value in enumerate(list(op.operands)):
            if ir.is_inexact(value.type):
                op.operands[index] = ops.convert(value, _FLOAT64)
        rounded = ir.create("stablehlo.convert", [op.result], [narrow])
    rounded.move_after(op)
    op.result.replace_all_uses_except(rounded.result, rounded)
    arguments = [argument for block in ir.blocks(op) for argument in block.arguments]
    for value in (*arguments, *(result for inner in ir.walk(op) for result in inner.results)):
        value.set_type(ir.tensor_type(ir.shape_of(value.type), _FLOAT64))
