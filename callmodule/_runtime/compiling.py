"""The work that a cache hit saves: rewriting a program, computing its weights, and compiling.

Importing this file imports MLIR, which a restart from the cache must not pay for.
"""

import contextlib
import ctypes
import time
from collections.abc import Callable

from callmodule import _ir as ir
from callmodule._compiler import pipeline
from callmodule._compiler.passes.lift_weights import Lifted
from callmodule._core.dtypes import Array
from callmodule._core.log import log
from callmodule._core.program import Export, Prepared, Request
from callmodule._ir import parsing
from callmodule._runtime import kernels
from callmodule._runtime.executable import Compiled, Executable
from callmodule._xla import client, mlir
from callmodule._xla.client import Devices
from callmodule.errors import CallModuleError, gist, listed


def prepare(read: Callable[[], Export], devices: Devices) -> tuple[Prepared, Lifted]:
    """The export is passed as a function, so that its bytes can be freed as soon as they are parsed."""
    start = time.perf_counter()
    with mlir.context():
        export = read()
        description, module = export.description, parsing.parse(export.module)
        del export
        prepared, lifted = pipeline.prepare(module, description, devices.platform)
    log.debug("prepared the program for %s in %.3f s", devices.platform, time.perf_counter() - start)
    # Computing the weights may call kernels already.
    kernels.require(prepared.kernels, devices, description.origin)
    return prepared, lifted


def compute_weights(lifted: Lifted, devices: Devices) -> list[Array]:
    """The lifted weights in memory of their own. This empties `lifted`, which frees the module's copy."""
    derived: tuple[Array, ...] = ()
    if lifted.recipe is not None:
        with parsing.opened(lifted.recipe) as module:
            recipe = executable_for(module, devices.first(), "the weights' recipe")
        derived = recipe.run([lifted.constants[at] for at in lifted.recipe_inputs])
    count = len(lifted.constants)
    copies = iter(client.aligned_copies([lifted.constants[index] for index in lifted.arguments if index < count]))
    lifted.constants.clear()
    return [next(copies) if index < count else derived[index - count] for index in lifted.arguments]


def executable_for(module: ir.Module, devices: Devices, what: str) -> Executable:
    """Compile a static module as it is. `what` names it in the log."""
    return Executable(devices, _compile(module, devices, what, shardy=False))


def compile_for(prepared: Prepared, devices: Devices, request: Request) -> Compiled:
    with parsing.opened(prepared.module) as module:
        pipeline.specialize(module, request, for_one_cpu=devices.platform == "cpu" and len(devices.all) == 1)
        return _compile(module, devices, f"the shapes {listed(request.shapes)}", prepared.uses_shardy)


def _compile(module: ir.Module, devices: Devices, what: str, shardy: bool) -> Compiled:
    start, interface = time.perf_counter(), pipeline.interface_of(module)
    try:
        loaded = devices.compile(module, shardy=shardy)
    except (client.Failure, ValueError) as error:
        raise CallModuleError(f"XLA cannot compile the module for {devices.platform}: {gist(error)}") from None
    log.debug("compiled %s for %s in %.3f s", what, devices.platform, time.perf_counter() - start)
    memory = loaded.get_compiled_memory_stats()
    needed = memory.output_size_in_bytes + memory.temp_size_in_bytes - memory.alias_size_in_bytes
    return Compiled(loaded, interface, int(needed))


def give_back_memory() -> None:
    """glibc keeps what MLIR and LLVM free, which is several times the size of what stays."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
