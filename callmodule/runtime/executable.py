"""A module compiled for some devices and one set of shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from callmodule._xla import client
from callmodule._xla.client import Aval, Buffer, Devices, Placement
from callmodule.errors import CallModuleError, gist
from callmodule.runtime import staging
from callmodule.runtime.arrays import Argument, DeviceArray, Resident, donating
from callmodule.signature import ArrayType, Shape

_ONLY_NUMPY = {np.ndarray}


class Parameter(NamedTuple):
    """An argument of the compiled `main` that a caller supplies."""

    position: int
    """Among the caller's flat arguments."""
    type: ArrayType
    donated: bool = False


class Executable:
    def __init__(
        self,
        devices: Devices,
        loaded: Any,
        parameters: Sequence[Parameter],
        weights: Sequence[Resident],
        results: Sequence[ArrayType],
        size: int = 0,
        input_shapes: tuple[Shape, ...] = (),
    ) -> None:
        self.input_shapes = input_shapes
        self.results = tuple(Aval(*type_) for type_ in results)
        self.size = size
        """Of its serialized form, as a measure of the memory that it holds."""
        self.last_used = 0
        self._devices = devices
        self._execute = loaded.execute_sharded
        _check_memory(devices, _memory_needed(loaded))
        placements = devices.placements(loaded, len(parameters) + len(weights))
        self._parameters = list(zip(parameters, placements, strict=False))
        self._positions = [parameter.position for parameter in parameters]
        self._donated = [parameter.position for parameter in parameters if parameter.donated]
        self._weights = [w._placed(devices, at) for w, at in zip(weights, placements[len(parameters) :], strict=True)]
        self._result_placements = devices.result_placements(loaded, len(results))
        self._handlers = list(map(devices.result_handler, self.results, self._result_placements))
        types = [*(Aval(*parameter.type) for parameter in parameters), *self.results]
        is_small = devices.host_memory and len(devices.all) == 1 and results and staging.are_small(types)
        self._staging = staging.Staging(devices) if is_small else None

    def run(self, arguments: Sequence[Argument], on_device: bool = False) -> tuple[Any, ...]:
        """The arguments must already have the types that this was compiled for."""
        client.refuse_after_fork()
        passed: list[Any] = [arguments[position] for position in self._positions]
        try:
            if self._staging is not None and not on_device and set(map(type, passed)) <= _ONLY_NUMPY:
                frame = self._staging.fill(passed)
                arrays = tuple(map(staging.read, self._start(frame.buffers), self.results))
                self._staging.release(frame)
                return arrays
            with donating([arguments[position] for position in self._donated]):
                results = self._start([self._buffer(*pair) for pair in zip(passed, self._parameters, strict=True)])
            # Until then XLA may read the caller's memory, and a failure has not been reported.
            self._devices.wait(results)
            if len(self._devices.all) > 1:
                results = list(map(self._devices.gather, results, self.results, self._result_placements))
                self._devices.wait(results)
        except (client.Failure, ValueError, BufferError) as error:
            raise CallModuleError(f"the call failed: {gist(error)}") from None
        if on_device:
            return tuple(
                [DeviceArray(r, a.shape, a.dtype, self._devices) for r, a in zip(results, self.results, strict=True)]
            )
        return tuple(map(self._devices.fetch, results, self.results))

    def _buffer(self, argument: Argument, place: tuple[Parameter, Placement]) -> Buffer:
        parameter, placement = place
        if isinstance(argument, np.ndarray):
            return self._devices.put(np.asarray(argument, order="C"), placement, copy=parameter.donated)
        return argument._placed(self._devices, placement)

    def _start(self, buffers: list[Buffer]) -> list[Buffer]:
        results: list[Buffer] = self._execute(buffers + self._weights).consume_with_handlers(self._handlers)
        return results


def _memory_needed(loaded: Any) -> int:
    stats = loaded.get_compiled_memory_stats()
    return int(stats.output_size_in_bytes + stats.temp_size_in_bytes - stats.alias_size_in_bytes)


def _check_memory(devices: Devices, needed: int) -> None:
    limit = devices.memory_limit()
    if limit is not None and not 0 <= needed <= limit:
        raise CallModuleError(
            f"a call at these shapes needs {needed / 2**30:,.1f} GiB of memory for its results and temporaries, "
            f"and the {devices.platform} device has {limit / 2**30:,.1f} GiB; use smaller shapes"
        )
