import xxhash

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass

_EXPANSIONS = ("0a14969c9e7485c6", "83b155f2557c9748")
"""The `digest_of` each way in which a release of StableHLO spells out `chlo.erfc` for float32."""
_COMMUTATIVE = ("stablehlo.add", "stablehlo.multiply")
_MOST_OPS = 100


class RecomposeErfc(Pass):
    """Makes one `chlo.erfc` again of the sixty ops that JAX expands it into, as in an exact GELU.

    Every op and constant must be that of a known expansion. Any other arithmetic stays as it is written.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.select"):
            test = ir.producer_named(op.operands[0], "compare")
            if test is not None and str(op.result.type.element_type) == "f32":
                argument = ir.looking_through(test.operands[0], "abs")
                if argument.type == op.result.type and digest_of(op.result, argument) in _EXPANSIONS:
                    with ir.before(op):
                        ir.replace(op, [ir.create("chlo.erfc", [argument], [argument.type]).result])
        ir.erase_all_unused(module)


def digest_of(result: ir.Value, argument: ir.Value) -> str:
    """It names the elementwise arithmetic between the two, whatever its order and its shapes."""
    known = {argument: "x"}

    def name(value: ir.Value) -> str:
        if value not in known:
            op, known[value] = ir.producer_named(value, *ir.ELEMENTWISE), "unknown"
            if (number := ir.number_of(value)) is not None:
                known[value] = repr(number)
            elif op is not None and len(known) < _MOST_OPS:
                operands = list(map(name, op.operands))
                kind = ir.comparison(op) if op.name == "stablehlo.compare" else op.name
                is_total = "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"])
                operands = sorted(operands) if op.name in _COMMUTATIVE else operands
                text = f"{kind} {is_total} {value.type.element_type} {operands}"
                known[value] = xxhash.xxh3_64_hexdigest(text.encode())
        return known[value]

    return name(result)
