"""Choosing the bucket that a call is padded to. This looks at shapes alone."""

import contextlib
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from callmodule._core import dims, signature
from callmodule._core.program import Request, Verdict
from callmodule._core.signature import Shape, Spec
from callmodule._core.sizes import none_broken
from callmodule._runtime.engine import Engine
from callmodule.errors import ArgumentError, CallModuleError, listed

BucketSizes: TypeAlias = Mapping[str, tuple[int, ...]]
"""The buckets of each dimension that is padded. They are empty where they are automatic."""
_AUTO_WARMUP = 64
_AUTO_STEP = 256
"""Automatic buckets double up to this size, and then grow by it."""
_MOST_PLANS = 4096


class Plan(NamedTuple):
    """How one call is padded and its results are trimmed. Its shapes are known to be valid."""

    exact: Request
    padded: Request
    sizes: Mapping[str, int]
    """The true value of each dimension variable."""
    results: tuple[Shape, ...]
    grown: frozenset[str]
    """The dimensions that are padded."""


def inputs_with(specs: Sequence[Spec], name: str) -> list[int]:
    """The positions of the inputs whose shape depends on the dimension `name`."""
    return [at for at, spec in enumerate(specs) if any(name in (dim, *dims.variables(dim)) for dim in spec.shape or ())]


def choose(
    buckets: object, specs: Sequence[Spec], verdicts: Mapping[str, Verdict], filled: Collection[int]
) -> BucketSizes:
    """From the option `buckets`. `filled` has the inputs that the user gave padding for."""
    if isinstance(buckets, str) and buckets == "auto":
        return {name: () for name, verdict in verdicts.items() if verdict.is_proved}
    if not isinstance(buckets, Mapping):
        raise CallModuleError(f'buckets must be "auto" or a dict such as {{"b": [1, 8, 64]}}, not {buckets!r}')
    chosen = {}
    for name, given in buckets.items():
        if name not in verdicts:
            raise CallModuleError(f"the model has no dimension {name!r} to pad; it has: {listed(verdicts)}")
        is_auto = isinstance(given, str) and given == "auto"
        sizes = [] if is_auto or not isinstance(given, Iterable) else list(given)
        if not is_auto and not (sizes and all(isinstance(size, int | np.integer) and size > 0 for size in sizes)):
            raise CallModuleError(f'the buckets of {name} must be "auto" or a list of positive sizes, not {given!r}')
        unfilled = [specs[at].name for at in inputs_with(specs, name) if at not in filled]
        if verdicts[name].is_proved or not unfilled:
            chosen[name] = tuple(sorted(set(map(int, sizes))))
        else:
            why = f"{verdicts[name].obstacle}. To vouch for it, give padding for {listed(unfilled)}"
            warnings.warn(f"the dimension {name} is not padded, since that is not proved safe: {why}", stacklevel=4)
    return chosen


def covers(large: Sequence[Shape], small: Sequence[Shape]) -> bool:
    return all(a >= b for pair in zip(large, small, strict=True) for a, b in zip(*pair, strict=True))


class Planner:
    def __init__(self, engine: Engine, verdicts: Mapping[str, Verdict], buckets: BucketSizes) -> None:
        self.engine, self.verdicts, self.buckets = engine, verdicts, buckets
        self.vouched = frozenset(name for name in buckets if not verdicts[name].is_proved)
        """The dimensions that are padded on the user's word."""
        self._specs = engine.signature.inputs
        self._plans: dict[Request, Plan] = {}

    def known_plan(self, exact: Request) -> Plan | None:
        return self._plans.get(exact)

    def plan(self, exact: Request) -> Plan:
        """This refuses the shapes that the model would refuse unpadded."""
        if (plan := self._plans.get(exact)) is None:
            self.engine.check(exact)
            sizes = self.sizes_of(exact.shapes)
            unpadded = Plan(exact, exact, sizes, self._results(exact, sizes), frozenset())
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[exact] = self.padded_to(unpadded, self._padded(exact, sizes))
        return plan

    def padded_to(self, plan: Plan, padded: Request) -> Plan:
        grown = frozenset(name for name, size in self.sizes_of(padded.shapes).items() if size != plan.sizes.get(name))
        return plan._replace(padded=padded, grown=grown)

    def sizes_of(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """The value of each variable. It is empty if the shapes contradict each other, and then nothing is padded."""
        try:
            sizes = signature.solve(self._specs, shapes)
        except ArgumentError:
            return {}
        unnamed = {
            size
            for spec, shape in zip(self._specs, shapes, strict=True)
            for dim, size in zip(spec.shape or (), shape, strict=False)
            if dim == dims.UNKNOWN
        }
        return sizes | ({dims.UNKNOWN: min(unnamed)} if len(unnamed) == 1 and min(unnamed) > 0 else {})

    def resized(self, request: Request, sizes: Mapping[str, int]) -> Request:
        """The request with these values for its variables. A size that they do not decide stays."""

        def size(dim: dims.Dim, old: int) -> int:
            is_known = dim in sizes or (dim != dims.UNKNOWN and dims.variables(dim) <= sizes.keys())
            return dims.evaluate(dim, sizes) if is_known else old

        pairs = zip(self._specs, request.shapes, strict=True)
        shapes = [old if spec.shape is None else tuple(map(size, spec.shape, old)) for spec, old in pairs]
        return request._replace(shapes=tuple(shapes))

    def allows(self, sizes: Mapping[str, int]) -> bool:
        return none_broken(self.engine.constraints, sizes)

    def bucket(self, name: str, sizes: Mapping[str, int]) -> int:
        """The size that the dimension `name` is padded to."""
        true = sizes[name]
        if self.buckets[name]:
            options: Iterable[int] = [size for size in self.buckets[name] if size >= true]
        else:
            top = 1 << (true - 1).bit_length() if true <= _AUTO_STEP else true + -true % _AUTO_STEP
            # Where a constraint forbids the round size, the largest one below it serves as well.
            options = range(top, true, -1)
        return next((size for size in options if self.allows({**sizes, name: size})), true)

    def warmup_sizes(self) -> dict[str, Iterable[int]]:
        return {name: sizes or range(1, _AUTO_WARMUP + 1) for name, sizes in self.buckets.items()}

    def one_for_each_bucket(self, combinations: list[dict[str, int]], given: Collection[str]) -> list[dict[str, int]]:
        """The valid combinations of `warmup_sizes`, without those that share a bucket. The `given` sizes all stay."""

        def bucket(sizes: dict[str, int]) -> tuple[int, ...]:
            return tuple(
                n if name in given or self.buckets[name] else (n - 1).bit_length() for name, n in sizes.items()
            )

        return list({bucket(sizes): sizes for sizes in combinations if self.allows(sizes)}.values()) or combinations

    def _results(self, exact: Request, sizes: Mapping[str, int]) -> tuple[Shape, ...]:
        # Only refinement can tell whether unnamed sizes fit each other.
        if dims.UNKNOWN not in self.verdicts:
            with contextlib.suppress(ArgumentError):
                return tuple(spec.shape_for(sizes) for spec in self.engine.signature.outputs)
        return self.engine.result_shapes(exact)

    def _padded(self, exact: Request, sizes: Mapping[str, int]) -> Request:
        if exact.size_values:
            return exact
        chosen = dict(sizes)
        for name in [name for name in self.buckets if name in sizes]:
            chosen[name] = self.bucket(name, chosen)
        try:
            padded = self.resized(exact, chosen)
            if padded != exact and padded not in self._plans:
                self.engine.check(padded)
                # Without a proof, the module's types may not allow the padded size.
                if self.vouched:
                    self.engine.result_shapes(padded)
        except ArgumentError:
            return exact
        return padded if covers(padded.shapes, exact.shapes) else exact
