from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import parsing

_WITHOUT_EFFECT = ("mhlo.copy", "mhlo.add_dependency")
_IN_CHLO = {
    f"mhlo.{name}": f"chlo.{name}" for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh")
}
_IN_CHLO["mhlo.topk"] = "chlo.top_k"


class LegalizeMhlo(Pass):
    """Turns MHLO, as TensorFlow and XLA's converter write it, into StableHLO.

    Copies go, and fusions are inlined. An op that StableHLO lacks, such as `erf` or `topk`, becomes CHLO's.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, *_WITHOUT_EFFECT):
            ir.replace(op, [op.operands[0]])
        for op in reversed(ir.walk(module, "mhlo.fusion")):
            for argument, operand in zip(ir.body(op).arguments, op.operands, strict=True):
                argument.replace_all_uses_with(operand)
            ir.dissolve(op)
        for op in ir.walk(module, *_IN_CHLO):
            if "largest = false" not in ir.printed(op):
                attributes = {"k": op.attributes["k"]} if "k" in op.attributes else {}
                with ir.before(op):
                    ir.replace(op, ir.create(_IN_CHLO[op.name], op.operands, op.results.types, attributes).results)
        parsing.run_native(module, "hlo-legalize-to-stablehlo{allow-experimental-features=true}")
