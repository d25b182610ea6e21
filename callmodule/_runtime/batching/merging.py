"""Merging the calls of several callers into one, along a dimension whose rows are proved independent."""

from collections.abc import Sequence

from callmodule._core.dtypes import Array
from callmodule._core.program import Request
from callmodule._runtime.batching.buckets import Buckets
from callmodule._runtime.batching.padding import Call, Stacking
from callmodule._runtime.batching.planning import Plan, inputs_with
from callmodule._runtime.executable import Executable

_MOST_FILLER = 0.125
"""The share of a merged call's rows that may be padding."""
_MOST_REMEMBERED = 4096


class Merger:
    def __init__(self, buckets: Buckets) -> None:
        self._planner, self._padding = buckets.planner, buckets.padding
        specs = buckets.engine.signature.inputs
        # An input without rows could differ between two calls, so every input must have them.
        proved = [name for name, verdict in self._planner.verdicts.items() if verdict.is_proved]
        everywhere = [name for name in proved if len(inputs_with(specs, name)) == len(specs)]
        self.dimension = min(everywhere, key=lambda name: (specs[0].shape or ()).index(name), default="")
        """Empty if calls cannot be merged."""
        self._requests: dict[tuple[Request, int], Request | None] = {}

    def group_of(self, plan: Plan) -> Request | None:
        """Calls of one group can be merged. None for a call that must run alone."""
        return self._planner.resized(plan.padded, {self.dimension: 1}) if self.dimension in plan.sizes else None

    def rows_of(self, plan: Plan) -> int:
        return plan.sizes.get(self.dimension, 0)

    def request_for(self, group: Request, rows: int) -> Request | None:
        """The bucket for so many rows of a group. None if it would be mostly padding, or would break a constraint."""
        if (group, rows) not in self._requests:
            if len(self._requests) > _MOST_REMEMBERED:
                self._requests.clear()
            planner = self._planner
            sizes = planner.sizes_of(group.shapes) | {self.dimension: rows}
            sizes[self.dimension] = bucket = planner.bucket(self.dimension, sizes)
            is_usable = planner.allows(sizes) and bucket - rows <= _MOST_FILLER * bucket
            self._requests[group, rows] = planner.resized(group, sizes) if is_usable else None
        return self._requests[group, rows]

    def run(self, executable: Executable, calls: Sequence[Call]) -> list[tuple[Array, ...]]:
        """The results of each call."""
        if len(calls) == 1:
            return [self._padding.run(executable, calls[0])]
        rows = self._planner.sizes_of(executable.request.shapes)[self.dimension]
        stacking = Stacking(self.dimension, rows, self._planner.verdicts[self.dimension].output_axes)
        return self._padding.run_stacked(executable, calls, stacking)
