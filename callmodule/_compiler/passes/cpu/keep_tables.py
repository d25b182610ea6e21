from callmodule import _ir as ir
from callmodule._compiler.kernels import views
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops


class KeepTables(Pass):
    """Puts a barrier after each static sine or cosine that is then repeated, as a rotary embedding's are for the heads.

    XLA would otherwise compute it anew for each copy, in every layer.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.sine", "stablehlo.cosine"):
            if len({ir.element_count(each.type) for each in views.moved_from(op.result)}) > 1:
                with ir.before(op):
                    kept = ops.barrier(op.result)
                ir.defining(kept).move_after(op)
                op.result.replace_all_uses_except(kept, ir.defining(kept))
