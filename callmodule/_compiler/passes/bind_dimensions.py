import re

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._core import dtypes
from callmodule._ir import ModuleError


class BindDimensions(Pass):
    """Wraps `main` in a function that supplies its leading dimension arguments.

    `spec` has an entry for each: `1.0` reads axis 0 of array argument 1, which refinement makes a constant, and a
    plain number is the value itself. A dimension argument must be `tensor<i32>` or `tensor<i64>`.
    """

    spec: tuple[str | int, ...] = ()

    def run(self, module: ir.Module) -> None:
        main, count = ir.main(module), len(self.spec)
        if not count:
            ir.decline(main, "there are no dimension arguments to bind")
            return
        types = ir.body(main).arguments.types
        needs_array = any(isinstance(entry, str) for entry in self.spec)
        if len(types) < count + needs_array:
            raise ModuleError(
                f"main should have {count} dimension arguments{' and an array' * needs_array}, "
                f"but it has only {len(types)} total arguments",
                main.location,
            )
        name = "_wrapped_main"
        while name in ir.functions(module):
            name += "_"
        ir.make_private(main, name)
        wrapper = ir.new_function(module, "main", types[count:])
        arrays = list(ir.body(wrapper).arguments)
        with ir.at_start(wrapper):
            sizes = [self._size(index, types[index], arrays, main) for index in range(count)]
            results = ir.call(main, sizes + arrays)
        ir.finish(wrapper, results)
        ir.set_boundary_attributes(wrapper, "arg", ir.boundary_attributes(main, "arg")[count:])
        ir.set_boundary_attributes(wrapper, "res", ir.boundary_attributes(main, "res"))

    def _size(self, index: int, type_: ir.Type, arrays: list[ir.Value], main: ir.Op) -> ir.Value:
        entry = self.spec[index]

        def refuse(why: str) -> ModuleError:
            return ModuleError(f"dim_args_spec[{index}] = {entry!r}: {why}", main.location)

        if str(type_) not in ir.INDEX_TYPES:
            raise refuse(
                f"the argument should be a 0-dimensional 32-bit or 64-bit integer-tensor dimension argument, "
                f"but it is {type_}"
            )
        if isinstance(entry, int):
            if not 0 <= entry <= dtypes.integer_range(ir.dtype_of(type_))[1]:
                raise refuse(f"a size must be 0 or more and fit {type_}")
            return ir.constant(np.array(entry, ir.dtype_of(type_)))
        found = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", entry)
        if not found:
            raise refuse("syntax error in dim_args_spec; expected 'argument.axis', such as '0.1'")
        argument, axis = int(found[1]), int(found[2])
        if argument >= len(arrays):
            raise refuse(f"invalid argument index {argument}; main has {len(arrays)} other arguments")
        shape = ir.shape_of(arrays[argument].type)
        if shape is None:
            raise refuse(f"argument {argument} is {arrays[argument].type}, which is not a ranked tensor")
        if axis >= len(shape):
            raise refuse(f"invalid axis index {axis}; argument {argument} is {arrays[argument].type}")
        return ir.cast(ir.dimension_size(arrays[argument], axis), type_)
