from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import parsing
from callmodule._xla import mlir


class InlineCalls(Pass):
    """Inlines the calls and composites in `main`, and removes the functions that nothing uses any more.

    Later passes can then see a constant, a platform index or a size wherever it is used. Two kinds of call stay: the
    static composites that XLA implements itself (`chlo.*`), and the bodies of `shard_map` in Shardy's older encoding.
    """

    def run(self, module: ir.Module) -> None:
        main, functions = ir.main(module), ir.functions(module)
        for name, function in functions.items():
            if function != main:
                ir.make_private(function, name)
        for _ in range(len(functions)):
            calls = [op for op in ir.walk(main, "func.call", "stablehlo.composite") if _is_inlined(op)]
            if not calls:
                break
            for op in calls:
                (name,) = ir.callees(op)
                if name == "main" or not ir.blocks(functions[name]):
                    raise ir.ModuleError(f"@{name} is recursive or has no body, so it cannot be inlined", op.location)
                with ir.mlir.InsertionPoint(op):
                    ir.replace(op, mlir.inline(functions[name], list(op.operands), op.location))
        else:
            raise ir.ModuleError("recursive functions cannot be inlined", main.location)
        if "sym_visibility" in main.attributes:
            main.attributes["sym_visibility"] = ir.mlir.StringAttr.get("public")
        parsing.run_native(module, "symbol-dce")


def _is_inlined(op: ir.Op) -> bool:
    if op.name == "func.call":
        kept = "xla.sdy.manual_computation_body" in ir.text(op, "callee")
    else:
        is_static = all(ir.element_count(value.type) is not None for value in (*op.operands, *op.results))
        kept = is_static and ir.text(op, "name").startswith("chlo.")
    if kept:
        ir.decline(op, "XLA recognises this call by its name")
    return not kept
