import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass


class SkipResults(Pass):
    """Makes `main` give `false` in place of these `results`, and removes the ops that only they needed.

    The other results keep their positions. A language model reads a prompt in this way, without its logits.
    """

    results: tuple[int, ...]

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        end = ir.terminator(ir.body(main))
        for index in self.results:
            if not 0 <= index < len(end.operands):
                raise ir.ModuleError(f"main has no result {index} to skip", main.location)
            with ir.before(end):
                end.operands[index] = ir.scalar(False, np.dtype(bool))
        ir.update_type(main)
        ir.erase_all_unused(module)
