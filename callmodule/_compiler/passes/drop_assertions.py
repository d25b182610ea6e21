from callmodule import _ir as ir
from callmodule._compiler.passes import Pass


class DropAssertions(Pass):
    """Removes every `@shape_assertion` unchecked, as conventions before 7 and the disabled check ask.

    With `functions`, it removes only those in the functions of these names.
    """

    functions: tuple[str, ...] = ()

    def run(self, module: ir.Module) -> None:
        chosen = [op for name, op in ir.functions(module).items() if not self.functions or name in self.functions]
        assertions = [op for function in chosen for op in ir.custom_calls(function, "shape_assertion")]
        if not assertions:
            ir.decline(ir.main(module), "there are no shape assertions")
        for op in assertions:
            if len(op.results):
                raise ir.ModuleError("@shape_assertion expects size(results) = 0", op.location)
            op.erase()
