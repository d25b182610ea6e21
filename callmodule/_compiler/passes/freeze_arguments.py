from collections.abc import Mapping
from dataclasses import field
from typing import Any

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import ModuleError


class FreezeArguments(Pass):
    """Replaces arguments of `main` with constants. `values` maps positions to values, as in `values=0:3,2:1.5`."""

    values: Mapping[int, Any] = field(default_factory=dict)

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        if not self.values:
            ir.decline(main, "no values were given")
        types, constants = ir.body(main).arguments.types, {}
        with ir.at_start(main):
            for index, value in self.values.items():
                if not 0 <= index < len(types):
                    raise ModuleError(f"main has no argument {index}", main.location)
                with np.errstate(all="ignore"):
                    array = np.asarray(value).astype(ir.dtype_of(types[index]), copy=False)
                if not ir.admits(types[index], array.shape) or (array.dtype.kind in "biu" and np.any(array != value)):
                    raise ModuleError(f"the value does not fit argument {index}, a {types[index]}", main.location)
                constants[index] = ir.cast(ir.constant(array), types[index])
        ir.replace_arguments(main, constants)
