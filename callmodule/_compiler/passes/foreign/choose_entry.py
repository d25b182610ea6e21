from callmodule import _ir as ir
from callmodule._compiler.passes import Pass


class ChooseEntry(Pass):
    """Makes `function` the module's `main`. By default that is `main` itself, or else the only public function."""

    function: str = ""

    def run(self, module: ir.Module) -> None:
        entry, functions = ir.entry(module, self.function), ir.functions(module)
        if (name := ir.text(entry, "sym_name")) == "main":
            ir.decline(entry, "main is the entry already")
            return
        if "main" in functions:
            unused = "_" * max(map(len, functions)) + "main"
            _rename(module, functions["main"], "main", unused)
        _rename(module, entry, name, "main")


def _rename(module: ir.Module, function: ir.Op, old: str, new: str) -> None:
    for user in ir.ops(module.body):
        ir.mlir.SymbolTable.replace_all_symbol_uses(old, new, user)
    function.attributes["sym_name"] = ir.mlir.StringAttr.get(new)
