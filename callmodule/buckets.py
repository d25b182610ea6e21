"""Padding calls up to a few sizes, so that few compiles serve many shapes, and merging calls row by row."""

import contextlib
import copy
import functools
import math
import threading
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from callmodule import dims, signature
from callmodule.dtypes import Array
from callmodule.errors import ArgumentError, CallModuleError, listed
from callmodule.runtime import arrays, background
from callmodule.runtime.arguments import conform
from callmodule.runtime.background import Background
from callmodule.runtime.engine import Engine, Request
from callmodule.runtime.executable import Executable
from callmodule.signature import Shape, Spec
from callmodule.vouching import Results, Vouch, require_same

_AUTO_WARMUP = 64
_MOST_WASTE = 256
"""A bucket more than this many times too large is slower than a compile."""
_AUTO_STEP = 256
"""Automatic buckets double up to this size, and then grow by it."""


class Plan(NamedTuple):
    """How one call's shapes, which are known to be valid, are padded and its results trimmed."""

    exact: Request
    padded: Request
    sizes: Mapping[str, int]
    """The true value of each dimension variable."""
    results: tuple[Shape, ...]
    may_use_vouch: bool = True
    """False for data that a vouch does not hold for."""


class Buckets:
    def __init__(self, engine: Engine, buckets: object, padding: Mapping[Any, Any]) -> None:
        self.engine, self.verdicts = engine, engine.row_verdicts()
        self._specs = engine.description.signature.inputs
        fill = signature.by_position(self._specs, padding)
        self._fill = {at: _padding(value, self._specs[at]) for at, value in fill.items()}
        self.sizes = self._choose(buckets)
        """The buckets of each dimension that is padded. Empty for automatic ones."""
        self.vouch = Vouch(self._specs, self._fill, [name for name in self.sizes if self.verdicts[name].obstacle])
        self._one_compile = threading.Lock()
        self._compiling: dict[Request, Background[None] | None] = {}
        self._plans: dict[Request, Plan] = {}

    def _choose(self, buckets: object) -> dict[str, tuple[int, ...]]:
        if isinstance(buckets, str) and buckets == "auto":
            return {name: () for name, verdict in self.verdicts.items() if not verdict.obstacle}
        if not isinstance(buckets, Mapping):
            raise CallModuleError(f'buckets must be "auto" or a dict such as {{"b": [1, 8, 64]}}, not {buckets!r}')
        chosen = {}
        for name, given in buckets.items():
            if name not in self.verdicts:
                raise CallModuleError(f"the model has no dimension {name!r} to pad; it has: {listed(self.verdicts)}")
            is_auto = isinstance(given, str) and given == "auto"
            sizes = [] if is_auto or not isinstance(given, Iterable) else list(given)
            if not is_auto and not (sizes and all(isinstance(size, int | np.integer) and size > 0 for size in sizes)):
                raise CallModuleError(
                    f'the buckets of {name} must be "auto" or a list of positive sizes, not {given!r}'
                )
            unfilled = [self._specs[at].name for at in self.inputs_with(name) if at not in self._fill]
            if self.verdicts[name].obstacle and unfilled:
                why = f"{self.verdicts[name].obstacle}. To vouch for it, give padding for {listed(unfilled)}"
                warnings.warn(f"the dimension {name} is not padded, since that is not proved safe: {why}", stacklevel=4)
            else:
                chosen[name] = tuple(sorted(set(map(int, sizes))))
        return chosen

    def inputs_with(self, name: str) -> list[int]:
        return [
            at for at, spec in enumerate(self._specs) if any(name in (d, *dims.variables(d)) for d in spec.shape or ())
        ]

    def around(self, bound: Collection[int]) -> "Buckets":
        """For a model whose `bound` inputs cannot be padded."""
        variant = copy.copy(self)
        variant.sizes = {
            name: sizes for name, sizes in self.sizes.items() if not set(self.inputs_with(name)) & set(bound)
        }
        variant._plans, variant.vouch = {}, self.vouch.copy()
        return variant

    def known_plan(self, exact: Request) -> Plan | None:
        return self._plans.get(exact)

    def plan(self, exact: Request) -> Plan:
        """Refuses shapes that the model would refuse unpadded."""
        if (plan := self._plans.get(exact)) is None:
            self.engine.check(exact)
            sizes = self.sizes_of(exact.shapes)
            if len(self._plans) >= 4096:
                self._plans.clear()
            plan = self._plans[exact] = Plan(exact, self._padded(exact, sizes), sizes, self._results(exact, sizes))
        return plan

    def sizes_of(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """Empty if the shapes do not give each variable one positive value, and then nothing is padded."""
        with contextlib.suppress(ArgumentError):
            sizes = signature.solve(self._specs, shapes)
            pairs = [
                pair
                for spec, shape in zip(self._specs, shapes, strict=True)
                for pair in zip(spec.shape or (), shape, strict=False)
            ]
            unnamed = {size for dim, size in pairs if dim == dims.UNKNOWN}
            return sizes | ({dims.UNKNOWN: min(unnamed)} if len(unnamed) == 1 and min(unnamed) > 0 else {})
        return {}

    def _results(self, exact: Request, sizes: Mapping[str, int]) -> tuple[Shape, ...]:
        outputs = self.engine.description.signature.outputs
        # Only refinement can tell whether unnamed sizes fit each other.
        if dims.UNKNOWN in self.verdicts:
            return tuple(self.engine.result_shapes(exact))
        with contextlib.suppress(ArgumentError):
            return tuple(
                spec.shape_for({name: n for name, n in sizes.items() if name != dims.UNKNOWN}) for spec in outputs
            )
        return tuple(self.engine.result_shapes(exact))

    def resized(self, request: Request, sizes: Mapping[str, int]) -> Request:
        def size(dim: dims.Dim, old: int) -> int:
            is_known = dim in sizes or (dim != dims.UNKNOWN and dims.variables(dim) <= sizes.keys())
            return dims.evaluate(dim, sizes) if is_known else old

        pairs = zip(self._specs, request.shapes, strict=True)
        return request._replace(
            shapes=tuple(old if s.shape is None else tuple(map(size, s.shape, old)) for s, old in pairs)
        )

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return all(
            dims.holds(rule, sizes)
            for rule in self.engine.prepared.constraints
            if dims.constrained(rule) <= sizes.keys()
        )

    def bucket(self, name: str, sizes: Mapping[str, int]) -> int:
        """The size that the dimension `name` is padded to."""
        true = sizes[name]
        top = 1 << (true - 1).bit_length() if true <= _AUTO_STEP else true + -true % _AUTO_STEP
        # Where a constraint forbids the round size, the largest one below it serves as well.
        options = [size for size in self.sizes[name] if size >= true] if self.sizes[name] else range(top, true, -1)
        return next((size for size in options if self.holds({**sizes, name: size})), true)

    def _padded(self, exact: Request, sizes: Mapping[str, int]) -> Request:
        chosen = dict(sizes)
        for name in [name for name in self.sizes if name in sizes and not exact.sizes]:
            chosen[name] = self.bucket(name, chosen)
        with contextlib.suppress(ArgumentError):
            padded = self.resized(exact, chosen)
            if padded != exact and padded not in self._plans:
                self.engine.check(padded)
                # Without a proof, the module's types may not allow the padded size.
                if self.vouch.names:
                    self.engine.result_shapes(padded)
            return padded if _covers(padded.shapes, exact.shapes) else exact
        return exact

    def trusted(self, plan: Plan, arguments: Sequence[Any]) -> Plan:
        """The plan, or an exact one if it would pad on a vouch that does not hold for such data."""
        if not (doubt := self.vouch.doubt_about(arguments)):
            return plan
        if self.vouch.names & self._grown(plan):
            warnings.warn(f"this call is not padded, since padding changes the results {doubt}", stacklevel=2)
            plan = plan._replace(padded=plan.exact)
        return plan._replace(may_use_vouch=False)

    def ready_for(self, plan: Plan) -> Executable | None:
        """The executable of the plan's own bucket, or else of the smallest larger one that is in memory."""
        if own := self.engine.memory.peek(plan.padded):
            return own
        usable = []
        exact_names = self.vouch.unchecked if plan.may_use_vouch else self.vouch.names
        padded_names = {name for name in self.sizes if name in plan.sizes and name not in exact_names}
        for request, executable in self.engine.memory.items() if padded_names and not plan.exact.sizes else ():
            sizes = self.sizes_of(request.shapes)
            wider = {**plan.sizes, **{name: sizes[name] for name in padded_names if name in sizes}}
            if self.resized(plan.exact, wider) == request and _covers(request.shapes, plan.exact.shapes):
                usable.append((_elements(request), request, executable))
        usable = [entry for entry in usable if entry[0] <= _MOST_WASTE * _elements(plan.padded)]
        return min(usable, key=lambda entry: entry[:2])[2] if usable else None

    def call(self, plan: Plan, arguments: Sequence[Any], may_compile: bool) -> tuple[Array, ...]:
        if self.needs_check(plan):
            self.check(plan, arguments, may_compile)
        plan = self.trusted(plan, arguments)
        executable = self.ready_for(plan)
        if executable is None or executable is self.engine.memory.peek(plan.padded):
            executable = self.engine.executable(plan.padded, may_compile)
        else:
            self.engine.memory.touch(executable)
            self._compile_later(plan.padded, may_compile)
        return self.run(executable, [(plan, arguments)])[0]

    def _compile_later(self, request: Request, may_compile: bool) -> None:
        def compile_it() -> None:
            # One at a time, and none that would only delay the exit. A shape that fails is not tried again.
            with self._one_compile, contextlib.suppress(CallModuleError):
                if not background.is_exiting():
                    self.engine.executable(request, may_compile)
                    self._compiling.pop(request, None)

        if request not in self._compiling:
            self._compiling[request] = None
            task = Background(compile_it)
            if request in self._compiling:
                self._compiling[request] = task

    def run(
        self, executable: Executable, calls: Sequence[tuple[Plan, Sequence[Any]]], along: str = ""
    ) -> list[tuple[Array, ...]]:
        """Run the calls as one, padded to the executable's shapes. Several are stacked `along` a proved dimension."""
        shapes, (first_plan, first) = executable.input_shapes, calls[0]
        if len(calls) == 1 and shapes == first_plan.exact.shapes:
            return [executable.run(first)]
        starts = np.cumsum([0, *(plan.sizes[along] for plan, _ in calls)]).tolist() if along else [0]
        merged = list(first)
        for at, spec in enumerate(self._specs):
            axis = (spec.shape or ()).index(along) if along in (spec.shape or ()) else None
            if axis is not None or shapes[at] != first[at].shape:
                merged[at] = np.full(shapes[at], self._fill.get(at, 0), spec.dtype)
                for start, (_, arguments) in zip(starts, calls, strict=False):
                    merged[at][_window(arguments[at].shape, axis, start)] = arguments[at]
        results = executable.run(merged)
        axes = self.verdicts[along].output_axes if along else (None,) * len(results)
        total = self.sizes_of(shapes)[along] if along else 1
        return [
            tuple(
                _trimmed(result, shape, axis, start * result.shape[axis] // total if axis is not None else 0)
                for result, shape, axis in zip(results, plan.results, axes, strict=True)
            )
            for start, (plan, _) in zip(starts, calls, strict=False)
        ]

    def needs_check(self, plan: Plan) -> bool:
        """Whether the plan pads a dimension that the user vouched for and that has not been checked yet."""
        return bool(self.vouch.unchecked and self.vouch.unchecked & self._grown(plan))

    def _grown(self, plan: Plan) -> set[str]:
        return {name for name, size in self.sizes_of(plan.padded.shapes).items() if size != plan.sizes.get(name)}

    def check(self, plan: Plan, arguments: Sequence[Any], may_compile: bool = True) -> None:
        """Hold the user's word against a real call, and against made-up ones, since its data may hide the padding."""
        names = self.vouch.unchecked & self._grown(plan)
        require_same(*self._both_ways(plan, may_compile, arguments), _claim(names, plan))
        self._check_made_up(names, plan, arguments, may_compile)

    def _check_made_up(self, names: Collection[str], plan: Plan, given: Sequence[Any], may_compile: bool) -> None:
        trials: dict[Request, tuple[Plan, list[str]]] = {}
        for name in sorted(names):
            if (trial := self._telling(plan, name, given)) is not None:
                trials.setdefault(trial.exact, (trial, []))[1].append(name)
        for trial, _ in trials.values():
            run = functools.partial(self._both_ways, trial, may_compile)
            self.vouch.check(run, trial.exact.shapes, given, _claim(self.vouch.names & self._grown(trial), trial))
        self.vouch.unchecked -= {name for _, checked in trials.values() for name in checked}

    def _both_ways(self, plan: Plan, may_compile: bool, arguments: Sequence[Any]) -> tuple[Results, Results]:
        exact = self.engine.executable(plan.exact, may_compile).run(arguments)
        return exact, self.run(self.engine.executable(plan.padded, may_compile), [(plan, arguments)])[0]

    def _telling(self, plan: Plan, name: str, given: Sequence[Any]) -> Plan | None:
        """A plan for the same bucket of `name` in which a wrong vouch is likely to show. None if it cannot be padded.

        About a third of it is padding. Its size is odd, since strides treat odd and even sizes differently. The other
        sizes are above 1, since with one row a wrongly trimmed result looks right.
        """
        bound = {at for at, argument in enumerate(given) if isinstance(argument, arrays.Resident)}
        bucket = self.sizes_of(plan.padded.shapes).get(name, 0)
        ones = [other for other, size in plan.sizes.items() if size == 1 and not bound & set(self.inputs_with(other))]
        for size in sorted(range(1, bucket), key=lambda size: (size == 1, size % 2 == 0, abs(3 * size - 2 * bucket))):
            sizes = {**plan.sizes, name: size}
            for other in [other for other in ones if other != name]:
                sizes[other] = 2 if self.holds(sizes | {other: 2}) else 1
            if self.holds(sizes):
                with contextlib.suppress(ArgumentError):
                    trial = self.plan(self.resized(plan.exact, sizes))
                    padded = self.resized(trial.padded, {**self.sizes_of(trial.padded.shapes), name: bucket})
                    self.engine.check(padded)
                    return trial._replace(padded=padded)
        return plan if name in self._grown(plan) else None

    def warmup_sizes(self) -> dict[str, Iterable[int]]:
        return {name: sizes or range(1, _AUTO_WARMUP + 1) for name, sizes in self.sizes.items()}

    def allowed(self, combinations: list[dict[str, int]], given: Collection[str]) -> list[dict[str, int]]:
        """One valid combination for each bucket, since `warmup_sizes` knows no constraints."""

        def bucket(sizes: dict[str, int]) -> tuple[int, ...]:
            return tuple(n if name in given or self.sizes[name] else (n - 1).bit_length() for name, n in sizes.items())

        return list({bucket(sizes): sizes for sizes in combinations if self.holds(sizes)}.values()) or combinations

    def warm_up(self, requests: Sequence[Request], examples: Sequence[Sequence[Any]], pin: bool) -> None:
        plans = list(map(self.plan, requests))
        self.engine.compile_all((plan.padded for plan in plans), pin)
        for plan, given in zip(plans, examples, strict=True):
            if not plan.exact.sizes:
                self._check_made_up(self.vouch.unchecked & self.sizes.keys(), plan, given, may_compile=True)


def _claim(names: Collection[str], plan: Plan) -> str:
    return f"padding the dimension {listed(sorted(names))} changes the results at {dict(plan.sizes)}"


def _padding(value: Any, spec: Spec) -> Array:
    # 0 and 1 are the natural way to pad a mask, also a boolean one.
    value = bool(value) if spec.dtype.kind == "b" and value in (0, 1) else value
    return np.asarray(conform(value, Spec(f"the padding of {spec.name}", (), spec.dtype)))


def _elements(request: Request) -> int:
    return sum(map(math.prod, request.shapes))


def _covers(large: Sequence[Shape], small: Sequence[Shape]) -> bool:
    return all(a >= b for pair in zip(large, small, strict=True) for a, b in zip(*pair, strict=True))


def _window(shape: Shape, axis: int | None, start: int) -> tuple[Any, ...]:
    return (*(slice(start, start + size) if index == axis else slice(size) for index, size in enumerate(shape)), ...)


def _trimmed(result: Array, shape: Shape, axis: int | None, start: int) -> Array:
    """A copy, so that nothing of the padding or of another call can be reached through it."""
    trimmed = np.array(result[_window(shape, axis, start)], order="C")
    if trimmed.shape != shape:
        raise CallModuleError(f"padding made a result of shape {result.shape}, which cannot be trimmed to {shape}")
    return trimmed
