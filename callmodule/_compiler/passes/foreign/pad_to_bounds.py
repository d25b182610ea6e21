from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.foreign.bounded import with_sizes
from callmodule._ir import array_ops as ops
from callmodule._ir import sized


class PadToBounds(Pass):
    """Makes `main` take a plain `?` where an argument has a bounded size, and pad it to the bound itself.

    A size past the bound fails a shape assertion.
    """

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        bounded = [
            (argument, bounds) for argument in ir.body(main).arguments if (bounds := ir.bounds_of(argument.type))
        ]
        if not bounded:
            ir.decline(main, "no argument has a bounded size")
        for argument, bounds in bounded:
            type_, dtype = argument.type, ir.dtype_of(argument.type)
            uses = [(use.owner, use.operand_number) for use in argument.uses]
            if min(bounds) < 0:
                raise ir.ModuleError(f"a {type_} has sizes both with and without a bound", main.location)
            argument.set_type(ir.tensor_type(ir.shape_of(type_), dtype))
            with ir.at_start(main):
                sizes, none = sized.sizes_of(argument), ops.vector([0] * len(bounds))
                varying = {axis: size for axis, size in enumerate(sizes) if not isinstance(size, int)}
                for axis, size in varying.items():
                    limit = f"axis {axis} of argument {argument.arg_number} must be at most {bounds[axis]} long"
                    sized.require(ir.compare("LE", size, sized.as_scalar(bounds[axis])), limit)
                missing = ops.apply("subtract", ops.vector(bounds), ops.vector(sizes))
                value = ir.emit(
                    "dynamic_pad", [argument, ir.scalar(0, dtype), none, missing, none], sized.type_of(bounds, dtype)
                )
                value = with_sizes(value, dict(varying))
            for user, index in uses:
                user.operands[index] = value
        ir.update_type(main)
