"""The work that a cache hit saves: rewriting a program, computing its weights, and compiling."""

import contextlib
import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from callmodule import ir, parsing, pipeline
from callmodule._xla import client, mlir
from callmodule._xla.client import Devices
from callmodule.dtypes import Array
from callmodule.errors import CallModuleError, gist
from callmodule.passes.lift_weights import Lifted
from callmodule.passes.pad_convolutions import PadConvolutions
from callmodule.program import Prepared, Program
from callmodule.runtime import kernels
from callmodule.runtime.executable import Executable, Parameter
from callmodule.signature import ArrayType


def prepare(read: Callable[[], Program], devices: Devices) -> tuple[Prepared, Lifted]:
    """The program is passed as a function, so that its bytes can go as soon as they are parsed."""
    with mlir.context():
        program = read()
        description, module = program._description, parsing.parse(program.module)
        del program
        prepared, lifted = pipeline.prepare(module, description, devices.platform)
    kernels.require(prepared.kernels, devices, description.origin)
    return prepared, lifted


def compute_weights(lifted: Lifted, devices: Devices) -> list[Array]:
    """The lifted weights in memory of their own. This empties `lifted`, which frees the module's copy."""
    derived: tuple[Array, ...] = ()
    if lifted.recipe is not None:
        with parsing.opened(lifted.recipe) as module:
            derived = executable_for(module, devices.first()).run([lifted.constants[at] for at in lifted.recipe_inputs])
    count = len(lifted.constants)
    copies = iter(client.aligned_copies([lifted.constants[index] for index in lifted.arguments if index < count]))
    lifted.constants.clear()
    return [next(copies) if index < count else derived[index - count] for index in lifted.arguments]


def executable_for(module: ir.Module, devices: Devices) -> Executable:
    """Compile a static module as it is."""
    types = ir.body(ir.main(module)).arguments.types
    parameters = [Parameter(at, (tuple(type_.shape), ir.dtype_of(type_))) for at, type_ in enumerate(types)]
    loaded, results = _compile(module, devices, shardy=False)
    return Executable(devices, loaded, parameters, [], results)


def compile_for(
    prepared: Prepared, devices: Devices, types: Sequence[ArrayType], frozen: Mapping[int, Any], donate: Sequence[int]
) -> tuple[Any, list[ArrayType]]:
    """The loaded executable for these argument types, and the types of its results."""
    with parsing.opened(prepared.module) as module:
        pipeline.specialize(module, types, frozen, donate)
        if devices.platform == "cpu" and len(devices.all) == 1:
            PadConvolutions().run(module)
        return _compile(module, devices, prepared.uses_shardy)


def _compile(module: ir.Module, devices: Devices, shardy: bool) -> tuple[Any, list[ArrayType]]:
    results = [(tuple(type_.shape), ir.dtype_of(type_)) for type_ in ir.result_types(ir.main(module))]
    try:
        return devices.compile(module, shardy=shardy), results
    except (client.Failure, ValueError) as error:
        raise CallModuleError(f"XLA cannot compile the module for {devices.platform}: {gist(error)}") from None


def give_back_memory() -> None:
    """glibc keeps what MLIR and LLVM free, which is several times the size of what stays."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
