"""Choosing the bucket that a call is padded to. This looks at shapes alone."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from callmodule._core import dims, signature
from callmodule._core.program import Masking, Request
from callmodule._core.signature import Shape, dimension_of
from callmodule._core.sizes import none_broken
from callmodule._runtime.dispatch.choosing import BucketSizes
from callmodule._runtime.dispatch.recent import Recent
from callmodule._runtime.engine import Engine
from callmodule.errors import ArgumentError

_AUTO_WARMUP = 64
_AUTO_STEP = 256
"""Automatic buckets double up to this size, and then grow by it."""
_LEAST_FINE_LENGTH = 8
"""The least step between the fine buckets of a dimension that is not a batch. Smaller ones would merge too rarely."""


class Plan(NamedTuple):
    """How one call is padded and its results are trimmed. Its shapes are known to be valid."""

    exact: Request
    padded: Request
    fine: Request
    """A bucket between the two, which is compiled only once it would have paid off."""
    sizes: Mapping[str, int]
    """The true value of each dimension variable. Empty if the call cannot be padded."""
    results: tuple[Shape, ...]


def _automatic_step(size: int) -> int:
    return min(1 << (size - 1).bit_length(), _AUTO_STEP)


def automatic_bucket(size: int) -> int:
    """If no constraint forbids it."""
    return size + -size % _automatic_step(size)


class Planner:
    def __init__(self, engine: Engine, buckets: BucketSizes, bound: Collection[int]) -> None:
        """The variables of the `bound` inputs are not padded."""
        self.engine, self.masking = engine, engine.masking()
        self._specs = self.masking.inputs
        exact = {*self.masking.obstacles, *signature.variables(self._specs[at] for at in bound)}
        free = [name for name in signature.variables(self._specs) if name not in exact]
        self.padded = [name for name in free if dimension_of(name) in buckets]
        """The variables that are padded."""
        self.buckets = {dimension_of(name): buckets[dimension_of(name)] for name in self.padded}
        self.plans = Recent[Request, Plan]()
        self._failed: set[Request] = set()

    def plan(self, exact: Request) -> Plan:
        """This refuses the shapes that the model would refuse unpadded."""
        if (plan := self.plans.get(exact)) is None:
            sizes = self.sizes_of(exact)
            if (results := self.results_for(sizes)) is None or 0 in sizes.values():
                self.engine.check(exact)
            if results is None:
                plan = Plan(exact, exact, exact, {}, self._exact_results(exact))
            else:
                plan = Plan(exact, exact, exact, sizes, results)
                if (padded := self._bucket_for(plan, is_fine=False)) != exact:
                    plan = plan._replace(padded=padded, fine=self._bucket_for(plan, is_fine=True))
            self.plans[exact] = plan
        return plan

    def give_up(self, padded: Request) -> None:
        """From now on, the calls of a bucket that cannot be compiled run exactly."""
        self._failed.add(padded)
        self.plans.clear()

    def has_failed(self, padded: Request) -> bool:
        return padded in self._failed

    def sizes_of(self, request: Request) -> dict[str, int]:
        """The value of each variable. It is empty if the shapes contradict each other."""
        try:
            return signature.solve(self._specs, request.shapes)
        except ArgumentError:
            return {}

    def masking_for(self, sizes: Mapping[str, int]) -> Masking:
        """A module may do something else where an input is empty."""
        return self.engine.masking(tuple(sorted(name for name, size in sizes.items() if not size)))

    def _need_masks(self, sizes: Mapping[str, int]) -> set[str]:
        """Independent rows need no mask, unless a kernel could fail on their padding."""
        masking = self.masking_for(sizes)
        return {name for name in self.padded if name in masking.mixing or masking.has_kernels}

    def results_for(self, sizes: Mapping[str, int]) -> tuple[Shape, ...] | None:
        """The shapes of the results. None unless the shape analysis shows that the module is valid for these sizes."""
        if self.masking.results is None or len(sizes) < len(signature.variables(self._specs)):
            return None
        masking = self.masking_for(sizes)
        with contextlib.suppress(ArithmeticError):
            if masking.results is not None and all(condition.holds(sizes) for condition in masking.conditions):
                return tuple(tuple(size.evaluate(sizes) for size in shape) for shape in masking.results)
        return None

    def resized(self, request: Request, sizes: Mapping[str, int]) -> Request:
        return request._replace(shapes=tuple(spec.shape_for(sizes) for spec in self._specs))

    def allows(self, sizes: Mapping[str, int]) -> bool:
        return none_broken(self.engine.constraints, sizes)

    def can_run(self, request: Request, plan: Plan) -> bool:
        """Whether the request's executable gives the call's results."""
        if not plan.sizes or request._replace(shapes=plan.exact.shapes, masked=()) != plan.exact:
            return request == plan.exact
        sizes, true = self.sizes_of(request), plan.sizes
        if sizes.keys() != true.keys() or not all(true[name] for name in request.masked):
            return False
        grown = [name for name in sizes if sizes[name] != true[name]]
        if not all(name in (*self.padded, *request.masked) and 0 < true[name] < sizes[name] for name in grown):
            return False
        # The module takes the padding of a variable with no mask for real rows.
        unmasked = {name: sizes[name] for name in grown if name not in request.masked}
        return not unmasked or (
            self._need_masks(true).isdisjoint(unmasked) and self.results_for({**true, **unmasked}) is not None
        )

    def bucket(self, name: str, sizes: Mapping[str, int], is_fine: bool = False) -> int:
        """The size that the variable `name` is padded to."""
        true = sizes[name]
        if given := self.buckets[dimension_of(name)]:
            options: Iterable[int] = [size for size in given if size >= true]
        else:
            step = _automatic_step(true)
            if is_fine:
                step = min(max(step // 8, _LEAST_FINE_LENGTH if name in self.masking.mixing else 1), step)
            # Where a constraint forbids the round size, the largest one below it serves as well.
            options = range(true + -true % step, true, -1)
        # Constraints hold for the true sizes of masked variables, so their buckets need not suit each other.
        others = {} if self._need_masks(sizes) else sizes
        return next((size for size in options if self.allows({**others, name: size})), true)

    def warmup_sizes(self) -> dict[str, Iterable[int]]:
        return {name: sizes or self._automatic_sizes(name) for name, sizes in self.buckets.items()}

    def _automatic_sizes(self, name: str) -> Iterable[int]:
        """The greatest valid size in each bucket, or every size if that depends on the other variables."""
        sizes = range(1, _AUTO_WARMUP + 1)
        if any(name in rule.variables and len(rule.variables) > 1 for rule in self.engine.constraints):
            return sizes
        return list({(size - 1).bit_length(): size for size in sizes if self.allows({name: size})}.values()) or sizes

    def one_for_each_bucket(self, combinations: list[dict[str, int]], given: Collection[str]) -> list[dict[str, int]]:
        """The valid combinations of `warmup_sizes`, without those that share a bucket. The `given` sizes all stay."""

        def bucket(sizes: dict[str, int]) -> tuple[int, ...]:
            return tuple(
                n if name in given or self.buckets[name] else (n - 1).bit_length() for name, n in sizes.items()
            )

        return list({bucket(sizes): sizes for sizes in combinations if self.allows(sizes)}.values()) or combinations

    def _exact_results(self, exact: Request) -> tuple[Shape, ...]:
        inputs, outputs = self.engine.signature[:2]
        # Only refinement can tell whether unnamed sizes fit each other.
        if dims.UNKNOWN not in signature.dimensions(inputs):
            with contextlib.suppress(ArgumentError):
                return tuple(spec.shape_for(signature.solve(inputs, exact.shapes)) for spec in outputs)
        return self.engine.result_shapes(exact)

    def _bucket_for(self, plan: Plan, is_fine: bool) -> Request:
        chosen, obstacles = dict(plan.sizes), self.masking_for(plan.sizes).obstacles
        names = tuple(name for name in self.padded if chosen[name] and name not in obstacles)
        for name in names:
            chosen[name] = self.bucket(name, chosen, is_fine)
        with contextlib.suppress(ArgumentError):
            padded = self.resized(plan.exact, chosen)._replace(
                masked=() if self._need_masks(plan.sizes).isdisjoint(names) else names
            )
            if not self.has_failed(padded) and self.can_run(padded, plan):
                return padded
        return plan.exact
