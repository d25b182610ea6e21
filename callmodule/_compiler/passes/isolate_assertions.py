from callmodule import _ir as ir
from callmodule._compiler.passes import Pass


class IsolateAssertions(Pass):
    """Reduces `main` to its own shape assertions and what they need.

    The runtime refines this small module first. With a broken constraint, refining the whole one would fail in the
    verifier before it reached the assertion that explains why.
    """

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        ir.drop_results(main, range(len(ir.result_types(main))))
        needed = [op for op in ir.ops(ir.body(main)) if ir.target(op) == "shape_assertion"]
        ir.keep_only(main, needed)
        if not needed:
            ir.decline(main, "main has no shape assertions, so nothing is left")
