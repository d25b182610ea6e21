from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops

_BLOCK = 32
"""XLA's CPU compiler reduces a longer axis in blocks of this size."""
_IDEMPOTENT = ("and", "maximum", "minimum", "or")


class GuardReductions(Pass):
    """Makes a reduction count its initial value once, and apply its body to each element once.

    XLA's CPU compiler starts every block from the initial value, and then reduces the blocks' results. So a sum or a
    product starts from its identity, and gets its initial value afterwards. Any other body that may not give the same
    in blocks gets a second operand, since XLA reduces several operands in order.

    XLA leaves the initial value out where only one element is reduced, so the body is applied to that directly.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.reduce"):
            shape, name = op.operands[0].type.shape, ir.reducer_name(op)
            lengths = [shape[axis] for axis in ir.integers(op, "dimensions")]
            if set(lengths) <= {1} and all(value.type.has_static_shape for value in op.operands):
                with ir.before(op):
                    ir.replace(op, _applied_once(op, name))
            elif len(op.results) > 1 or all(0 <= length <= _BLOCK for length in lengths):
                ir.decline(op, "XLA does not reduce it in blocks")
            elif name in _IDEMPOTENT or (name in ir.IDENTITIES and ir.is_number(op.operands[1], ir.IDENTITIES[name])):
                ir.decline(op, "it gives the same in blocks")
            else:
                with ir.before(op):
                    is_split = name in ir.IDENTITIES and op.result.type.has_static_shape
                    ir.replace(op, [_from_identity(op, name) if is_split else _in_order(op)])


def _applied_once(op: ir.Op, name: str) -> list[ir.Value]:
    count, shape, types = len(op.results), op.results[0].type.shape, list(ir.body(op).arguments.types)
    operands = list(op.operands)
    arrays = [ops.broadcast(each, [], shape) for each in operands[count:]]
    arrays += [ops.reshape(each, shape) for each in operands[:count]]
    arrays = [ops.convert(array, ir.dtype_of(type_)) for array, type_ in zip(arrays, types, strict=True)]
    if name in (*ir.IDENTITIES, *_IDEMPOTENT):
        return [ops.apply(name, *arrays)]
    maps = [
        ir.create("stablehlo.map", arrays, [type_], {"dimensions": ir.axes(range(len(shape)))}, regions=1)
        for type_ in op.results.types
    ]
    for index, each in enumerate(maps):
        with ir.region(each, types) as arguments:
            ir.give(ir.copy_body(ir.body(op), arguments)[index])
    return [each.result for each in maps]


def _from_identity(op: ir.Op, name: str) -> ir.Value:
    array, initial = op.operands
    identity = ir.scalar(ir.IDENTITIES[name], ir.dtype_of(initial.type))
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
