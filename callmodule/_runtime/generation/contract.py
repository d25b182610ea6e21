"""The signature that a model needs to generate text, and the sizes that it allows."""

from typing import NamedTuple

from callmodule._core import signature
from callmodule._core.program import Request
from callmodule._core.samples import SizeSpace
from callmodule._core.sizes import none_broken
from callmodule._runtime.runner import Runner
from callmodule.errors import CallModuleError, listed

IDS, MASK, LENGTHS, LOGITS = "input_ids", "attention_mask", "cache.lengths", "logits"


class State(NamedTuple):
    """One array of the cache."""

    input: int
    result: int
    axis: int
    """The one that has a place for each token."""


class Contract:
    """Positions count all the flat inputs."""

    def __init__(self, runner: Runner) -> None:
        self._runner, specs = runner, runner.signature.inputs
        free = {specs[at].name: at for at in runner.free}
        results = {spec.name: at for at, spec in enumerate(runner.outputs)}
        cache = [name for name in free if name.startswith("cache.") and name != LENGTHS]
        _require(IDS in free and LENGTHS in free, f"it must take {IDS} and {LENGTHS}, but takes {listed(free, 6)}")
        others = [name for name in free if name not in (IDS, MASK, LENGTHS, *cache)]
        _require(not others, f"nothing gives its inputs {listed(others, 6)}; weights go in the option `weights`")
        missing = [name for name in (LOGITS, *cache) if name not in results]
        _require(not missing, f"it must give {listed(missing, 6)}, but gives {listed(results, 6)}")
        self.ids, self.mask, self.lengths, self.logits = free[IDS], free.get(MASK), free[LENGTHS], results[LOGITS]
        shape, scores = specs[self.ids].shape or (), runner.outputs[self.logits].shape or ()
        is_of_one = len(shape) == 2 and (shape[0] == 1 or isinstance(shape[0], str)) and isinstance(shape[1], str)
        _require(is_of_one, f"{IDS} must be [1, length], with a symbolic length")
        for name, wanted in {IDS: shape, LENGTHS: shape[:1], MASK: shape}.items():
            if name in free:
                spec = specs[free[name]]
                is_wide = name == MASK or (spec.dtype.kind in "iu" and spec.dtype.itemsize >= 4)
                _require(spec.shape == wanted and is_wide, f"{spec} must be [{listed(wanted)}] in int32 or int64")
        _require(len(scores) == 3 and isinstance(scores[2], int), f"{LOGITS} must be [batch, length, vocabulary]")
        self.vocabulary, self._batch, self._length = int(scores[2]), str(shape[0]), str(shape[1])
        rest = [name for name in signature.variables(runner.inputs) if name not in (self._batch, self._length)]
        _require(len(rest) == 1, f"its cache must have one symbolic size for the capacity, and has {listed(rest)}")
        self._capacity = rest[0]
        self.state = [self._state(free[name], results[name]) for name in sorted(cache, key=results.__getitem__)]

    def _state(self, position: int, result: int) -> State:
        spec, given = self._runner.signature.inputs[position], self._runner.outputs[result]
        shape = spec.shape or ()
        is_by_token = shape.count(self._capacity) == 1 and self._length not in shape
        _require(is_by_token, f"{spec} must have one axis of the size {self._capacity}, with a place for each token")
        _require((given.shape, given.dtype) == (shape, spec.dtype), f"it takes {spec}, but gives {given}")
        return State(position, result, shape.index(self._capacity))

    def _sizes(self, length: int, capacity: int) -> dict[str, int]:
        return {self._batch: 1, self._length: length, self._capacity: capacity}

    def capacity_near(self, wanted: int) -> int:
        constraints = self._runner.engine.constraints
        found = SizeSpace(self._runner.inputs, constraints).nearest({self._capacity: wanted})[self._capacity]
        _require(self.allows(1, found), f"it must allow a batch and a length of 1, but needs {listed(constraints)}")
        return found

    def allows(self, length: int, capacity: int) -> bool:
        return length <= capacity and none_broken(self._runner.engine.constraints, self._sizes(length, capacity))

    def request(self, length: int, capacity: int) -> Request:
        """For one sequence, whose cache is updated in place."""
        shapes = self._runner.with_bound(
            [spec.shape_for(self._sizes(length, capacity)) for spec in self._runner.inputs]
        )
        pairs = tuple((each.input, each.result) for each in self.state)
        return self._runner.engine.request(shapes, tuple(sorted(at for at, _ in pairs)))._replace(state=pairs)


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise CallModuleError(f"the model cannot generate text: {rule}")
