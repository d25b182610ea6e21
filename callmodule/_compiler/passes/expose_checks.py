import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import ModuleError

CHECKS = ("check.expect_eq", "check.expect_close", "check.expect_almost_eq", "check.eq")


class ExposeChecks(Pass):
    """Makes `main` return the operands of its `check.eq` and `check.expect_*` calls, in pairs, in place of its results.

    `callmodule check` then compares each pair on the device. Calls must be inlined first, and a check inside a loop or
    a branch is an error.
    """

    def run(self, module: ir.Module) -> list[str]:
        """Gives the name of each check."""
        main = ir.main(module)
        checks = [op for op in ir.walk(module, ir.CUSTOM_CALL) if ir.target(op).startswith("check.")]
        for op in checks:
            if ir.target(op) not in CHECKS or len(op.operands) != 2 or len(op.results) != (ir.target(op) == "check.eq"):
                raise ModuleError(
                    f"@{ir.target(op)} must be one of {', '.join(CHECKS)}, with two operands", op.location
                )
            if op.parent != main:
                raise ModuleError(f"@{ir.target(op)} is not directly in main, so it cannot be run", op.location)
        if not checks:
            ir.decline(main, "the program has no check")
            return []
        names, values = list(map(ir.target, checks)), [value for op in checks for value in op.operands]
        ir.terminator(ir.body(main)).erase()
        for op in checks:
            with ir.before(op):
                ir.replace(op, [ir.cast(ir.scalar(True, np.dtype(bool)), type_) for type_ in op.results.types])
        ir.finish(main, values)
        ir.set_boundary_attributes(main, "res", [])
        return names
