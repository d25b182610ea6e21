from callmodule import _ir as ir
from callmodule._compiler.passes import Pass

_LOADS = ("ml_program.global_load", "ml_program.global_load_const")


class InlineGlobals(Pass):
    """Replaces each read of an `ml_program` global, as TensorFlow writes its variables, with the global's value.

    A model has no state, so reading a global that `main` or its callees write to is an error.
    """

    def run(self, module: ir.Module) -> None:
        declared = {ir.text(op, "sym_name"): op for op in ir.ops(module.body) if op.name == "ml_program.global"}
        if not declared:
            ir.decline(ir.main(module), "the module has no globals")
        used = _reachable(module)
        for name, function in ir.functions(module).items():
            if name not in used:
                function.erase()
        stores = ir.walk(module, "ml_program.global_store")
        written = {ir.text(op, "global") for op in stores}
        for op in ir.walk(module, *_LOADS):
            name = ir.text(op, "global")
            if name in written or name not in declared or "value" not in declared[name].attributes:
                why = "the module changes it, and a model has no state" if name in written else "it has no value here"
                raise ir.ModuleError(f"the global @{name} cannot be read: {why}. Make it an argument", op.location)
            value = declared[name].attributes["value"]
            with ir.before(op):
                ir.replace(op, [ir.cast(ir.emit("constant", [], value.type, value=value), op.result.type)])
        for op in (*stores, *declared.values()):
            op.erase()


def _reachable(module: ir.Module) -> set[str]:
    functions, found, pending = ir.functions(module), set(), ["main"]
    while pending:
        if (name := pending.pop()) in functions and name not in found:
            found.add(name)
            calls = ir.walk(functions[name], "func.call", "stablehlo.composite", ir.CUSTOM_CALL)
            pending += [callee for op in calls for callee in ir.callees(op)]
    return found
