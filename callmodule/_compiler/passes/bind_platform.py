import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._core.convention import Convention, platform_names
from callmodule._ir import ModuleError


class BindPlatform(Pass):
    """Replaces main's first argument, the platform index, with the position of `platform` in `platforms`.

    The index must be `tensor<i32>` or `tensor<i64>`. A module with one platform has no index, and is left alone.
    With `unchecked`, a platform that is not listed gets index 0.
    """

    platform: str
    platforms: tuple[str, ...] = ()
    unchecked: bool = False

    def run(self, module: ir.Module) -> None:
        convention = Convention(None, platform_names(self.platforms), (), ("platform",) if self.unchecked else ())
        index, main = convention.platform_index(self.platform.lower()), ir.main(module)
        if not convention.has_platform_index:
            ir.decline(main, "a module with one platform has no platform index")
            return
        arguments = ir.body(main).arguments
        if not len(arguments):
            raise ModuleError("main should have a platform index argument but it has no arguments", main.location)
        if str(arguments[0].type) not in ir.INDEX_TYPES:
            raise ModuleError(
                "argument 0 should be a 0-dimensional 32-bit or 64-bit integer-tensor platform index argument, "
                f"but it is {arguments[0].type}",
                main.location,
            )
        with ir.at_start(main):
            ir.replace_arguments(main, {0: ir.constant(np.array(index, ir.dtype_of(arguments[0].type)))})
