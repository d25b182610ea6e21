"""Running the steps of sequences: several in one call, and with their state updated in place.

Each sequence keeps arrays of its own, so it can join or leave between any two steps. The executable is a stack of whole
calls, which no data can cross.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from callmodule._core import signature
from callmodule._core.log import log
from callmodule._core.program import Request
from callmodule._runtime.arrays import DeviceArray, shrunk
from callmodule._runtime.dispatch import padding
from callmodule._runtime.dispatch.padding import Call
from callmodule._runtime.dispatch.planning import Plan, Planner
from callmodule._runtime.dispatch.recent import Recent
from callmodule._runtime.executable import Executable
from callmodule.errors import CallModuleError

_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)
_FIRST_BAR, _HIGHEST_BAR = 8, 256
"""How many calls or copies an executable must have missed to be compiled. The commonest kind of step gets there first.

A compile slows the steps down, so each one doubles the bar.
"""
_WORTH_DONATING = 64 << 10


class Stepper:
    def __init__(self, planner: Planner, state: Iterable[tuple[int, int]], most: int, has_bound_inputs: bool) -> None:
        """`state` has the position of each input that is state, and of the result that is fed back to it."""
        self._planner, self._engine = planner, planner.engine
        self._state = tuple(sorted(state, key=lambda pair: pair[1]))
        self._inputs, self._results = [at for at, _ in self._state], {result for _, result in self._state}
        self._of_state = signature.variables(planner.masking.inputs[at] for at in self._inputs)
        is_plain = len(self._engine.devices.all) == 1 and not self._engine.prepared.has_bounds
        self._most = 0 if not is_plain or len(self._results) < len(self._state) else 1 if has_bound_inputs else most
        self._missed = Recent[Request, int]()
        self._wanted: set[Request] = set()

    @property
    def can_merge(self) -> bool:
        return self._most > 1

    def group_of(self, plan: Plan) -> Hashable:
        """Steps of one group differ only in the sizes of their state."""
        sizes = self._planner.sizes_of(plan.padded)
        return ("steps", *((name, size) for name, size in sizes.items() if name not in self._of_state))

    def largest_ready(self, plans: Sequence[Plan]) -> tuple[list[int], Executable | None, list[Request]]:
        """Which calls can run together now, with the first among them; on which executable; and what would let more."""
        buckets = sorted({plan.padded for plan in plans})
        fits = {row: [at for at, plan in enumerate(plans) if self._planner.can_run(row, plan)] for row in buckets}
        options = [(count, row) for row in buckets if 0 in fits[row] for count in _COUNTS if count <= len(fits[row])]
        wanted: list[Request] = []
        for index, (count, row) in enumerate(sorted(options, key=lambda option: -option[0])):
            if count > self._most or (count == 1 and (row != plans[0].padded or not self._is_large(row))):
                continue
            needed = self._requests(row, count)
            if not (missing := [each for each in needed if self._engine.memory.peek(each) is None]):
                return fits[row][:count], self._engine.memory.peek(needed[0]), wanted
            if not index or count in (1, min(self._most, _COUNTS[-1])):
                self._missed[needed[0]] = missed = self._missed.get(needed[0], 0) + max(count - 1, 1)
                if missed >= min(_FIRST_BAR << len(self._wanted), _HIGHEST_BAR) or needed[0] in self._wanted:
                    self._wanted.add(needed[0])
                    wanted += missing
        return [0], None, wanted

    def _is_large(self, row: Request) -> bool:
        specs = self._engine.signature.inputs
        return sum(math.prod(row.shapes[at]) * specs[at].dtype.itemsize for at in self._inputs) >= _WORTH_DONATING

    def _requests(self, row: Request, count: int) -> list[Request]:
        """The step, and what must run before it."""
        request = row._replace(state=self._state, stacked=count if count > 1 else 0)
        # A loop of one call may never end. The others are then run again alone, and need their state for that.
        if count > 1 and self._engine.prepared.has_control_flow:
            return [request]
        return [request._replace(donated=tuple(sorted(self._inputs))), *self._checks(row)]

    def _checks(self, row: Request) -> list[Request]:
        """A step that is refused keeps its state. So the model's checks on its data run first, with nothing else."""
        everything = tuple(range(len(self._engine.signature.outputs)))
        return [row._replace(skipped=everything)] if self._engine.prepared.checks else []

    def failed(self, request: Request, error: CallModuleError) -> None:
        if request.stacked and self.can_merge:
            log.warning("the steps of sequences are not merged: %s", error)
            self._most = 1

    def run(self, executable: Executable, calls: Sequence[Call]) -> Sequence[tuple[Any, ...] | Exception]:
        """If this raises, every state is as it was."""
        request = executable.request
        every = [padding.arguments_for(executable, call) for call in calls]
        for check in self._checks(request._replace(state=(), stacked=0, donated=())) if request.donated else ():
            for arguments in every:
                self._engine.executable(check).run(arguments)
        try:
            if not request.stacked:
                return [tuple(map(shrunk, executable.run(every[0], on_device=True), calls[0].plan.results))]
            return self._run_stack(executable, calls, every)
        except CallModuleError as error:
            if not request.donated:
                raise
            return [CallModuleError(f"{error}; the state of the sequence is lost")] * len(calls)

    def _run_stack(
        self, executable: Executable, calls: Sequence[Call], every: list[list[Any]]
    ) -> list[tuple[Any, ...]]:
        taken = {*executable.inputs, len(every[0]) - 1}.difference(self._inputs)
        arguments = [np.stack(rows) if at in taken else rows for at, rows in enumerate(zip(*every, strict=True))]
        found = executable.run(arguments, on_device=True)
        results = [each if at in self._results else np.asarray(each) for at, each in enumerate(found)]
        return [tuple(map(_share, results, [row] * len(results), call.plan.results)) for row, call in enumerate(calls)]


def _share(result: Any, row: int, shape: signature.Shape) -> Any:
    if isinstance(result[row], DeviceArray):
        return shrunk(result[row], shape)
    return padding.trimmed(result[row, ...], shape)
