from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops

_BLOCK = 32
"""XLA's CPU compiler reduces a longer axis in blocks of this size."""
_IDENTITIES = {"add": 0, "multiply": 1, "xor": 0}
_IDEMPOTENT = ("and", "maximum", "minimum", "or")


class GuardReductions(Pass):
    """Makes a reduction over a long axis count its initial value once, and apply its body to each element once.

    XLA's CPU compiler starts every block from the initial value, and then reduces the blocks' results. So a sum or a
    product starts from its identity, and gets its initial value afterwards. Any other body that may not give the same
    in blocks gets a second operand, since XLA reduces several operands in order.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.reduce"):
            shape, name = op.operands[0].type.shape, ir.reducer_name(op)
            if len(op.results) > 1 or all(0 <= shape[axis] <= _BLOCK for axis in ir.integers(op, "dimensions")):
                ir.decline(op, "XLA does not reduce it in blocks")
            elif name in _IDEMPOTENT or (name in _IDENTITIES and ir.is_number(op.operands[1], _IDENTITIES[name])):
                ir.decline(op, "it gives the same in blocks")
            else:
                with ir.before(op):
                    is_split = name in _IDENTITIES and op.result.type.has_static_shape
                    ir.replace(op, [_from_identity(op, name) if is_split else _in_order(op)])


def _from_identity(op: ir.Op, name: str) -> ir.Value:
    array, initial = op.operands
    identity = ir.scalar(_IDENTITIES[name], ir.dtype_of(initial.type))
    reduced = ir.rebuild(op, [array, identity], [op.result.type]).result
    return ops.apply(name, ops.spread(initial, reduced), reduced)


def _in_order(op: ir.Op) -> ir.Value:
    array, initial = op.operands
    types, over = [op.result.type] * 2, {"dimensions": op.attributes["dimensions"]}
    paired = ir.create(op.name, [array, array, initial, initial], types, over, regions=1)
    with ir.region(paired, [ir.body(op).arguments[0].type] * 4) as arguments:
        ir.give(*ir.copy_body(ir.body(op), arguments[::2]), arguments[1])
    # XLA would drop an operand whose result is unused.
    return ir.create("stablehlo.optimization_barrier", paired.results, types).results[0]
