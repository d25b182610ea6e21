"""A module that is compiled for some devices and one set of shapes, and calling it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from callmodule._core.program import Interface, Request
from callmodule._core.signature import Shape
from callmodule._formats.records import StoredExecutable
from callmodule._runtime import staging
from callmodule._runtime.arrays import Argument, DeviceArray, buffer_for, donating, shrunk
from callmodule._runtime.residents import Resident
from callmodule._xla import client
from callmodule._xla.client import Aval, Buffer, Devices, Placement
from callmodule.errors import ArgumentError, CallModuleError, gist

_ONLY_NUMPY = {np.ndarray}


class Compiled(NamedTuple):
    """What the compiler gives, and what the disk cache gives back."""

    loaded: Any
    """jaxlib's executable."""
    interface: Interface
    memory_needed: int
    """The bytes of a call's results and temporaries."""
    seconds: float = 0
    """How long it took to compile."""


class _Input(NamedTuple):
    position: int
    placement: Placement
    shape: Shape
    is_donated: bool


class Executable:
    def __init__(
        self, devices: Devices, compiled: Compiled, weights: Sequence[Resident] = (), request: Request | None = None
    ) -> None:
        _check_memory(devices, compiled.memory_needed)
        parameters, arguments, results, self._bounded, self._failures = compiled.interface
        self.loaded = compiled.loaded
        self.request = request or Request(tuple(argument.shape for argument in arguments))
        self.results = tuple(Aval(*result) for result in results)
        self.stored: StoredExecutable | None = None
        """Its serialized form, for a bundle. None if XLA cannot give one."""
        self.last_used = 0
        self._devices = devices
        self.compile_seconds, self.memory_needed = compiled.seconds, compiled.memory_needed
        self.load_seconds = 0.0
        """How long it took to load, if it came from a store."""
        placed = list(zip(parameters, devices.placements(self.loaded, len(parameters)), arguments, strict=True))
        self._inputs = [
            _Input(parameter.position, placement, type_.shape, parameter.position in self.request.donated)
            for parameter, placement, type_ in placed
            if parameter.role != "weight"
        ]
        self._apart = dict.fromkeys(each.position for each in parameters if each.role == "row")
        self._whole = [entry for entry in self._inputs if entry.position not in self._apart]
        self.inputs = {each.position: type_ for each, _, type_ in placed if each.role in ("input", "row")}
        """The type of each flat input that it takes, with the room for any padding. For state, it is one call's."""
        self._weights = [weights[each.position].placed(place) for each, place, _ in placed if each.role == "weight"]
        self._residents = weights
        self._checks = {weight.check for weight in weights if weight.check is not None}
        # The weights come after the inputs, and before the true sizes.
        self._first_weight = sum(parameter.role == "input" for parameter in parameters)
        self._result_placements = devices.result_placements(self.loaded, len(results))
        self._handlers = list(map(devices.result_handler, self.results, self._result_placements))
        is_plain = results and not self._bounded and not self._apart
        is_small = is_plain and staging.are_small([*arguments[: self._first_weight], *results])
        self._staging = staging.Staging(devices) if is_small and devices.host_memory and len(devices.all) == 1 else None

    @property
    def size(self) -> int:
        """The bytes of its code, as a measure of the memory that it holds."""
        return len(self.stored.code) if self.stored else 0

    def is_apart(self, position: int) -> bool:
        """Whether it takes an array of this input for each call of its stack."""
        return position in self._apart

    def run(self, arguments: Sequence[Any], on_device: bool = False) -> tuple[Any, ...]:
        """`arguments` has every flat input, and then any true sizes, with the types that this was compiled for.

        For a stack, an input or a result that is state is a sequence with an array for each call.
        """
        client.refuse_after_fork()
        passed: list[Any] = [arguments[entry.position] for entry in self._whole]
        for position in self._apart:
            passed += arguments[position]
        try:
            if self._staging is not None and not on_device and set(map(type, passed)) <= _ONLY_NUMPY:
                for check in self._checks:
                    check()
                frame = self._staging.fill(passed)
                arrays = tuple(map(staging.read, self._start(frame.buffers), self.results))
                self._staging.release(frame)
                for check in self._checks:
                    check()
                return self._unless_failed(arrays) if self._failures else arrays
            results = self._run_in_place(passed)
        except (client.Failure, ValueError, BufferError) as error:
            raise CallModuleError(f"the call failed: {gist(error)}") from None
        if on_device:
            pairs = zip(results, self.results, strict=True)
            found: tuple[Any, ...] = tuple(
                [DeviceArray(buffer, aval.shape, aval.dtype, self._devices) for buffer, aval in pairs]
            )
        else:
            found = tuple(map(self._devices.fetch, results, self.results))
        found = self._at_true_sizes(found) if self._bounded else found
        found = self._regrouped(found) if self.request.state and self.request.stacked else found
        return self._unless_failed(found) if self._failures else found

    def _regrouped(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        found = list(flat)
        for position in sorted(result for _, result in self.request.state):
            found[position : position + self.request.stacked] = [found[position : position + self.request.stacked]]
        return tuple(found)

    def _unless_failed(self, found: tuple[Any, ...]) -> tuple[Any, ...]:
        """The last result says which of the model's checks on its data failed, for each call of a stack."""
        if (first := np.asarray(found[-1]).min()) < len(self._failures):
            raise ArgumentError(self._failures[first])
        return found[:-1]

    def _at_true_sizes(self, found: Sequence[Any]) -> tuple[Any, ...]:
        results = list(found[: -len(self._bounded)])
        for position, sizes in zip(self._bounded, found[len(results) :], strict=True):
            result, shape = results[position], tuple(np.asarray(sizes).tolist())
            if not all(0 <= size <= bound for size, bound in zip(shape, result.shape, strict=True)):
                raise CallModuleError(f"result {position} would have the shape {shape}, past its bound {result.shape}")
            is_on_device = isinstance(result, DeviceArray)
            results[position] = shrunk(result, shape) if is_on_device else result[tuple(map(slice, shape))].copy()
        return tuple(results)

    def _run_in_place(self, passed: Sequence[Argument]) -> list[Buffer]:
        devices, pairs = self._devices, list(zip(passed, self._inputs, strict=True))
        checks = self._checks.union(each.check for each in passed if type(each) is Resident and each.check)
        for check in checks:
            check()
        with donating([argument for argument, entry in pairs if entry.is_donated]):
            buffers = [
                buffer_for(argument, devices, entry.placement, entry.shape, copy=entry.is_donated)
                for argument, entry in pairs
            ]
            results = self._start(buffers)
        # Until then XLA may read the caller's memory, and a failure has not been reported.
        devices.wait(results)
        for check in checks:
            check()
        if len(devices.all) > 1:
            results = list(map(devices.gather, results, self.results, self._result_placements))
            devices.wait(results)
        return results

    def _start(self, buffers: list[Buffer]) -> list[Buffer]:
        if self._weights:
            buffers = buffers[: self._first_weight] + self._weights + buffers[self._first_weight :]
        results: list[Buffer] = self.loaded.execute_sharded(buffers).consume_with_handlers(self._handlers)
        return results


def _check_memory(devices: Devices, needed: int) -> None:
    limit = devices.memory_limit()
    if limit is not None and not 0 <= needed <= limit:
        raise CallModuleError(
            f"a call at these shapes needs {needed / 2**30:,.1f} GiB of memory for its results and temporaries, "
            f"and the {devices.platform} device has {limit / 2**30:,.1f} GiB; use smaller shapes"
        )
