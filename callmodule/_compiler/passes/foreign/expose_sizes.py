from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.foreign.bounded import with_padding
from callmodule._ir import array_ops as ops
from callmodule._ir import sized


class ExposeSizes(Pass):
    """Gives each bounded result of `main` its greatest shape, and adds a result with its true shape.

    The runtime then cuts it to that shape.
    """

    def run(self, module: ir.Module) -> tuple[int, ...]:
        """Gives the positions of the results that it changed."""
        main = ir.main(module)
        end, attributes = ir.terminator(ir.body(main)), ir.boundary_attributes(main, "res")
        values, shapes = list(end.operands), {}
        with ir.before(end):
            for position, value in enumerate(end.operands):
                if ir.bounds_of(value.type):
                    shapes[position] = ops.vector(sized.sizes_of(value))
                    values[position] = with_padding(value)
        if not shapes:
            ir.decline(main, "no result has a bounded size")
            return ()
        end.erase()
        ir.finish(main, [*values, *shapes.values()])
        ir.set_boundary_attributes(main, "res", [*attributes, *({} for _ in shapes)])
        return tuple(shapes)
