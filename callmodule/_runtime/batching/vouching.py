"""Checking a user's word that a dimension can be padded, by running calls both padded and exact.

An exact run needs a compile for its shapes. So each vouched dimension gets one trial, a pair of executables for a
small call. Made-up inputs go through it once, and a real call's data whenever that is of a new kind.
"""

import contextlib
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from callmodule._core import dtypes, samples
from callmodule._core.dtypes import Array
from callmodule._core.program import Request
from callmodule._core.signature import Shape
from callmodule._runtime import comparator
from callmodule._runtime.arrays import Resident
from callmodule._runtime.batching.padding import Call, Padding
from callmodule._runtime.batching.planning import Plan, Planner, inputs_with
from callmodule._runtime.comparator import Comparison
from callmodule._runtime.executable import Executable
from callmodule.errors import ArgumentError, CallModuleError, NotCompiledError, listed

Results: TypeAlias = Sequence[Array]


class _Trial(NamedTuple):
    plan: Plan
    exact: Executable
    padded: Executable


class _Kind(NamedTuple):
    """Roughly what one input of a call holds."""

    position: int
    lowest: str
    highest: str


class Vouch:
    """What is known of one model's vouched dimensions. A bound model has its own, since its data differs."""

    def __init__(self, planner: Planner, padding: Padding, parent: "Vouch | None" = None) -> None:
        self._planner, self._padding = planner, padding
        self._specs = planner.engine.signature.inputs
        inherited = parent._trials if parent else {}
        self._trials: dict[str, _Trial] = {name: inherited[name] for name in planner.vouched if name in inherited}
        """For each dimension that has passed with made-up inputs."""
        self._passed: frozenset[_Kind] = frozenset()

    @property
    def untried(self) -> frozenset[str]:
        return self._planner.vouched.difference(self._trials)

    def is_settled(self, call: Call) -> bool:
        """Whether the call may be padded with no further check. This runs nothing."""
        if self.untried & call.plan.grown:
            return False
        return not self._trials or self._kinds(call.arguments) <= self._passed

    def passes_trials(self, call: Call, may_compile: bool) -> bool:
        """Whether the call's data may be padded. If not, `confirm` must follow. A wrong vouch may raise here."""
        untried = self.untried & call.plan.grown
        self.try_made_up(untried, call, may_compile)
        # A stricter comparison only sends more calls to be run exactly, which needs compiles.
        is_same = _agree if may_compile else _compared
        for trial in {trial.plan.exact: trial for trial in self._trials.values()}.values():
            if not is_same(*self._both_ways(trial, self._fitted(call.arguments, trial.plan))):
                return False
        self._passed |= self._kinds(call.arguments)
        return not untried or not may_compile

    def confirm(self, call: Call, may_compile: bool) -> None:
        """Raise if padding changes the results of this very call."""
        if self._planner.vouched & call.plan.grown:
            try:
                trial = self._trial(call.plan, may_compile)
            except NotCompiledError as error:
                raise NotCompiledError(f"{self._claim(call.plan)} for data like this, and {error}") from None
            try:
                self._require_same(trial, call.arguments)
            except CallModuleError:
                # If the trials passed this data, they missed what is wrong, and the next call is checked like a first.
                if self._kinds(call.arguments) <= self._passed:
                    self._trials = {}
                raise

    def try_made_up(self, names: Collection[str], call: Call, may_compile: bool) -> None:
        """Raise if padding changes the results for made-up inputs. Only the call's bound arguments are used."""
        done: dict[Request, _Trial] = {}
        for name in sorted(names):
            if (plan := self._telling_plan(name, call)) is not None:
                if plan.exact not in done:
                    done[plan.exact] = self._trial(plan, may_compile)
                    self._require_same(done[plan.exact], self._made_up(plan, call.arguments))
                self._trials = self._trials | {name: done[plan.exact]}
                self._passed = frozenset()

    def _trial(self, plan: Plan, may_compile: bool) -> _Trial:
        engine = self._planner.engine
        return _Trial(plan, engine.executable(plan.exact, may_compile), engine.executable(plan.padded, may_compile))

    def _both_ways(self, trial: _Trial, arguments: Sequence[Any]) -> tuple[Results, Results]:
        return trial.exact.run(arguments), self._padding.run(trial.padded, Call(trial.plan, arguments))

    def _require_same(self, trial: _Trial, arguments: Sequence[Any]) -> None:
        if not (comparison := _compared(*self._both_ways(trial, arguments))):
            raise CallModuleError(f"{self._claim(trial.plan)} at {dict(trial.plan.sizes)}: {comparison}")

    def _claim(self, plan: Plan) -> str:
        return f"padding the dimension {listed(sorted(self._planner.vouched & plan.grown))} changes the results"

    def _telling_plan(self, name: str, call: Call) -> Plan | None:
        """A plan for the call's bucket of `name` in which a wrong vouch is likely to show. None if nothing is padded.

        About a third of it is padding. Its size is odd, since strides treat odd and even sizes differently. The other
        sizes are above 1, since with one row a wrongly trimmed result looks right.
        """
        planner, plan = self._planner, call.plan
        bound = {at for at, argument in enumerate(call.arguments) if isinstance(argument, Resident)}
        bucket = planner.sizes_of(plan.padded.shapes).get(name, 0)
        ones = [other for other, size in plan.sizes.items() if size == 1 and other != name]
        ones = [other for other in ones if bound.isdisjoint(inputs_with(self._specs, other))]
        for size in sorted(range(1, bucket), key=lambda size: (size == 1, size % 2 == 0, abs(3 * size - 2 * bucket))):
            sizes = {**plan.sizes, name: size}
            for other in ones:
                sizes[other] = 2 if planner.allows(sizes | {other: 2}) else 1
            if planner.allows(sizes):
                with contextlib.suppress(ArgumentError):
                    trial = planner.plan(planner.resized(plan.exact, sizes))
                    padded = planner.resized(trial.padded, {**planner.sizes_of(trial.padded.shapes), name: bucket})
                    planner.engine.check(padded)
                    return planner.padded_to(trial, padded)
        return plan if name in plan.grown else None

    def _made_up(self, plan: Plan, given: Sequence[Any]) -> list[Any]:
        # 0 and 1 are valid ids and valid masks, and each input gets the one that is not its padding.
        whole = [at for at, spec in enumerate(self._specs) if _is_whole(spec.dtype)]
        ranges = {at: (0, 0) if self._padding.values.get(at) == 1 else (1, 1) for at in whole}
        made = samples.random_inputs(self._specs, plan.exact.shapes, 0, ranges)
        return [old if isinstance(old, Resident) else new for old, new in zip(given, made, strict=True)]

    def _fitted(self, arguments: Sequence[Any], plan: Plan) -> list[Any]:
        """A real call's data, stretched or thinned out to the plan's shapes."""
        names = self._planner.vouched & plan.sizes.keys()
        padded = {at for name in names for at in inputs_with(self._specs, name)}
        fitted = []
        for at, (argument, shape) in enumerate(zip(arguments, plan.exact.shapes, strict=True)):
            if not isinstance(argument, Resident) or argument.shape != shape:
                argument = _resampled(np.asarray(argument), shape)
                # Such an integer may be a length or an index, which must stay inside the smaller size.
                if at not in padded and argument.dtype.kind in "iu":
                    last = min(max(min(plan.sizes[name] for name in names) - 1, 1), np.iinfo(argument.dtype).max)
                    argument = np.asarray(argument.clip(-last if argument.dtype.kind == "i" else 0, last))
            fitted.append(argument)
        return fitted

    def _kinds(self, arguments: Sequence[Any]) -> frozenset[_Kind]:
        return frozenset(
            _Kind(at, _magnitude(argument.real.min()), _magnitude(argument.real.max()))
            for at, argument in enumerate(arguments)
            if isinstance(argument, np.ndarray) and argument.size
        )


def _magnitude(number: Any) -> str:
    """Its sign and its power of 4. Zero, NaN and the infinities are each a class of their own."""
    value = float(number)
    return f"{value > 0} {math.frexp(value)[1] // 2}" if value and math.isfinite(value) else str(value)


def _resampled(array: Array, shape: Shape) -> Array:
    """The first and the last of each axis stay, so that a mask keeps a valid position at whichever end it has them."""
    if array.size == 0 or array.ndim != len(shape):
        return np.resize(array, shape)
    picks = [np.linspace(0, old - 1, new).round().astype(int) for old, new in zip(array.shape, shape, strict=True)]
    return np.asarray(array[np.ix_(*picks)])


def _is_whole(dtype: dtypes.DType) -> bool:
    return dtype.kind == "b" or dtypes.is_integer(dtype)


def _compared(exact: Results, padded: Results) -> Comparison:
    pairs = enumerate(zip(exact, padded, strict=True))
    return comparator.joined([comparator.compare_arrays(f"[{index}]", *pair) for index, pair in pairs])


def _agree(exact: Results, padded: Results) -> bool:
    """Each result is measured by its own largest value too, since `compare` takes all small numbers for equal."""
    for expected, actual in zip(exact, padded, strict=True):
        if not _is_whole(expected.dtype):
            share = {4: 0.25, 8: 0.25, 16: 0.04}.get(dtypes.bits(expected.dtype), 1e-3)
            left, right = (side.astype(complex if side.dtype.kind == "c" else float) for side in (expected, actual))
            scale = np.abs(left[np.isfinite(left)]).max(initial=0)
            if not np.allclose(right, left, rtol=0, atol=share * scale, equal_nan=True):
                return False
    return bool(_compared(exact, padded))
