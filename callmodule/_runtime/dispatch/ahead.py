"""Choosing what to compile ahead of time: exact sizes, and every bucket up to a size."""

import itertools
import math
from collections.abc import Mapping, Sequence

from callmodule._core import limits, signature
from callmodule._core.program import Request
from callmodule._core.sizes import none_broken
from callmodule._runtime.dispatch import choosing
from callmodule._runtime.dispatch.planning import automatic_bucket
from callmodule._runtime.runner import Runner
from callmodule.errors import ArgumentError, listed

_EACH_ALONE = 4
"""The smallest sizes are the ones that cannot always be padded, as when a slice would be empty."""


def plan(runner: Runner, exact: Mapping[str, Sequence[int]], most: Mapping[str, int]) -> tuple[Runner, list[Request]]:
    """The runner as the bundle is to pad, and the requests for every combination of the sizes."""
    variables = [name for name in signature.dimensions(runner.inputs) if name not in runner.known_sizes()]
    if unknown := sorted({*exact, *most}.difference(variables)):
        raise ArgumentError(f"the model has no dimension {listed(unknown)}; it has: {listed(variables)}")
    if missing := [name for name in variables if name not in exact and name not in most]:
        raise ArgumentError(
            f"no size was given for {listed(missing)}; use --dim {missing[0]}=1,8 or --max {missing[0]}=128"
        )
    if most:
        runner = runner.with_mode(buckets=_buckets(runner, exact, most))
    requests, errors = dict[Request, None](), []
    for sizes in _combinations(runner, exact, most):
        try:
            request = runner.engine.request(runner.examples_for(sizes))
            requests[runner.dispatcher.planner.plan(request).padded if most else request] = None
        except ArgumentError as error:
            errors.append(error)
    # A range may hold sizes that the model refuses, such as an image that is smaller than a kernel.
    if errors and not (most and requests):
        raise errors[0]
    return runner, list(requests)


def _buckets(runner: Runner, exact: Mapping[str, Sequence[int]], most: Mapping[str, int]) -> choosing.BucketSizes:
    masking, old = runner.engine.masking(), runner.mode.buckets
    obstacles = choosing.reasons(masking, masking.obstacles)
    for name in filter(obstacles.get, most):
        raise ArgumentError(f"{name} cannot be padded: {obstacles[name]}. Name its sizes with --dim")
    listed_too = {
        name: tuple(sorted({*old.get(name, ()), *sizes} - {0}))
        for name, sizes in exact.items()
        if old.get(name) != () and max(sizes) > 0
    }
    return {**old, **listed_too, **dict.fromkeys(most, ())}


def _combinations(runner: Runner, exact: Mapping[str, Sequence[int]], most: Mapping[str, int]) -> list[dict[str, int]]:
    """One for each combination of buckets."""
    rules, known = runner.engine.constraints, runner.known_sizes()
    choices = dict(exact)
    for name, largest in most.items():
        _refuse_past(largest, limits.BUNDLE_SIZE_COMBINATIONS, f"sizes of {name}")
        sizes = [size for size in range(1, largest + 1) if none_broken(rules, {**known, name: size})]
        is_coupled = any(name in rule.variables and len(rule.variables) > 1 for rule in rules)
        choices[name] = (sizes if is_coupled else list({_kind(size): size for size in sizes}.values())) or [largest]
    _refuse_past(math.prod(map(len, choices.values())), limits.BUNDLE_SIZE_COMBINATIONS, "combinations of sizes")
    every = [dict(zip(choices, sizes, strict=True)) for sizes in itertools.product(*choices.values())]
    allowed = [sizes for sizes in every if none_broken(rules, known | sizes)] if most else every
    found = {tuple(_kind(n) if name in most else n for name, n in sizes.items()): sizes for sizes in allowed}
    buckets = {
        tuple(automatic_bucket(n) if name in most else n for name, n in sizes.items()) for sizes in found.values()
    }
    _refuse_past(len(buckets), limits.BUNDLE_EXECUTABLES, "executables")
    return list(found.values()) or every[-1:]


def _kind(size: int) -> int:
    return size if size <= _EACH_ALONE else automatic_bucket(size)


def _refuse_past(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ArgumentError(f"that makes {count:,} {what}; the limit is {limit:,}. Name fewer sizes, with --dim")
