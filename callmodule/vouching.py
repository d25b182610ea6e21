"""Holding a user's word that a dimension can be padded against made-up calls, run both padded and exact."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from callmodule import dtypes, samples
from callmodule._compare import compare
from callmodule.dtypes import Array
from callmodule.errors import CallModuleError
from callmodule.runtime.arrays import Resident
from callmodule.signature import Shape, Spec

Results: TypeAlias = Sequence[Array]
BothWays: TypeAlias = Callable[[Sequence[Any]], tuple[Results, Results]]
"""Gives the exact and the padded results of a call."""


class _Doubt(NamedTuple):
    """Padding changed the results when one input was beyond a bound. That may only be data that never occurs."""

    position: int
    is_above: bool
    bound: Array

    def applies_to(self, arguments: Sequence[Any]) -> bool:
        values = np.asarray(arguments[self.position])
        return bool(np.any(values > self.bound if self.is_above else values < self.bound))


class Vouch:
    """What is known of the dimensions that a user vouched for, for one model."""

    def __init__(self, specs: Sequence[Spec], padding: Mapping[int, Array], names: Collection[str]) -> None:
        self.unchecked = frozenset(names)
        self.names = frozenset(names)
        self._specs, self._padding = specs, padding
        self._doubts: tuple[_Doubt, ...] = ()
        self._is_always_doubted = False

    def copy(self) -> "Vouch":
        """For a model with more inputs bound. What it learns holds for those values alone, so it is not shared."""
        return copy.copy(self)

    def doubt_about(self, arguments: Sequence[Any]) -> str:
        """Empty if the call's data is of a kind for which padding has held."""
        for doubt in self._doubts:
            if doubt.applies_to(arguments):
                side = "above" if doubt.is_above else "below"
                return f"when {self._specs[doubt.position].name} has values {side} {doubt.bound}"
        return "that are close to zero" if self._is_always_doubted else ""

    def check(self, run: BothWays, shapes: Sequence[Shape], arguments: Sequence[Any], claim: str) -> None:
        """Raise if padding changes the results for ordinary inputs, and note the unusual ones for which it does.

        `shapes` are the made-up call's. Of `arguments`, only the bound ones are used.
        """
        ordinary = self._ordinary(shapes, arguments)
        exact, padded = run(ordinary)
        require_same(exact, padded, claim)
        self._is_always_doubted |= not _agree(exact, padded)
        for position in self._padding:
            if not isinstance(ordinary[position], Resident):
                for doubt, values in self._unusual(position, shapes[position]):
                    if not _agree(*run([*ordinary[:position], values, *ordinary[position + 1 :]])):
                        self._doubts += (doubt,)

    def _ordinary(self, shapes: Sequence[Shape], arguments: Sequence[Any]) -> list[Any]:
        whole = [at for at, spec in enumerate(self._specs) if _is_whole(spec)]
        ranges = {at: (self._ordinary_integer(at),) * 2 for at in whole}
        made = samples.random_inputs(self._specs, shapes, 0, ranges)
        return [given if isinstance(given, Resident) else array for given, array in zip(arguments, made, strict=True)]

    def _ordinary_integer(self, position: int) -> int:
        """0 and 1 are valid ids and valid masks, and each input gets the one that is not its padding."""
        return 0 if self._padding.get(position) == 1 else 1

    def _unusual(self, position: int, shape: Shape) -> list[tuple[_Doubt, Array]]:
        """Varied values on each side of the padding, which a maximum or a minimum would confuse with it."""
        spec, padding = self._specs[position], self._padding[position]
        if spec.dtype.kind in "bc" or not np.isfinite(padding):
            return []
        number = int(padding) if _is_whole(spec) else float(padding)
        usual = [number, self._ordinary_integer(position)] if _is_whole(spec) else [number]
        lowest, highest = dtypes.value_range(spec.dtype)
        start, end = 2 * min(number, 0), 2 * max(number, 0)
        found = []
        for is_above, low, high in ((False, start - 7, start - 1), (True, end + 1, end + 7)):
            bound = max(usual) if is_above else min(usual)
            if bound != (highest if is_above else lowest):
                ranges = {0: (min(max(low, lowest), highest), max(min(high, highest), lowest))}
                (values,) = samples.random_inputs([spec], [shape], 0, ranges)
                found.append((_Doubt(position, is_above, np.array(bound).astype(spec.dtype)), values))
        return found


def require_same(exact: Results, padded: Results, claim: str) -> None:
    if not (comparison := compare(exact, padded)):
        raise CallModuleError(f"{claim}: {comparison}")


def _is_whole(spec: Spec) -> bool:
    return spec.dtype.kind == "b" or dtypes.is_integer(spec.dtype)


def _agree(exact: Results, padded: Results) -> bool:
    """Each result is measured by its own largest value, since `compare` takes all small numbers for equal."""
    for expected, actual in zip(exact, padded, strict=True):
        if expected.dtype.kind == "b" or dtypes.is_integer(expected.dtype):
            is_same = np.array_equal(expected, actual)
        else:
            share = {4: 0.25, 8: 0.25, 16: 0.04}.get(dtypes.bits(expected.dtype), 1e-3)
            left, right = (
                side.astype(np.complex128 if side.dtype.kind == "c" else float) for side in (expected, actual)
            )
            scale = np.abs(left[np.isfinite(left)]).max(initial=0)
            is_same = np.allclose(right, left, rtol=0, atol=share * scale, equal_nan=True)
        if not is_same:
            return False
    return True
