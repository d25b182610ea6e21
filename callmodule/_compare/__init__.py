"""Comparing arrays and trees where their data is."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from callmodule import dtypes, parsing
from callmodule._compare import program
from callmodule._compare.program import Rule
from callmodule._xla.client import Devices
from callmodule.convention import Convention
from callmodule.dtypes import Array, DType
from callmodule.errors import CallModuleError, listed
from callmodule.runtime import devices, preparing
from callmodule.runtime.arguments import adopt
from callmodule.runtime.arrays import DeviceArray
from callmodule.runtime.executable import Executable
from callmodule.runtime.memory_cache import DEFAULT_COUNT, MemoryCache
from callmodule.signature import Shape, describe

_LISTED = 10
_DEFAULT_TOLERANCES = {4: 0.5, 8: 0.25, 16: 0.1, 32: 1e-4, 64: 1e-9}
"""By the bits of a float, or of each part of a complex number."""
comparators = MemoryCache(DEFAULT_COUNT)


class Mismatch(NamedTuple):
    index: tuple[int, ...]  # type: ignore[assignment]
    expected: Any
    actual: Any
    path: str = ""
    """Where the array is in a tree, such as `['logits'][0]`."""


@dataclass(frozen=True)
class Comparison:
    """True if every element is within the limit."""

    max_error: float
    mismatch_count: int
    mismatches: list[Mismatch]
    """The first ten."""
    size: int
    limit: str

    def __bool__(self) -> bool:
        return self.mismatch_count == 0

    def __str__(self) -> str:
        verdict = f"all {self.size:,}" if self else f"{self.mismatch_count:,} of {self.size:,}"
        lines = [
            f"{verdict} elements {'match' if self else 'differ'}; largest error {self.max_error:.3g} ({self.limit})"
        ]
        lines += [f"  {m.path}{list(m.index)}: expected {m.expected!s}, got {m.actual!s}" for m in self.mismatches]
        return "\n".join(lines)

    __repr__ = __str__


def compare(
    expected: Any,
    actual: Any,
    *,
    tolerance: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: int | None = None,
    device: str | None = None,
) -> Comparison:
    """Compare two arrays, or two trees of them, of the same shapes and dtypes. NaN matches NaN; integers are exact.

    Args:
        tolerance: `|a - b| / (max(|a|, |b|) + 1)` must be below it. This is the default rule.
        rtol, atol: instead, `|actual - expected| <= atol + rtol * |expected|`.
        ulps: instead, at most this many units in the last place.
        device: where to compare. By default, where the data is.
    """
    rule, limits = _rule(tolerance, rtol, atol, ulps)
    chosen = None if device is None else devices.choose(device, Convention())
    parts = [_compare_arrays(*pair, rule, limits, chosen) for pair in list(_pairs(expected, actual, ""))]
    return Comparison(
        max((part.max_error for part in parts), default=0.0),
        sum(part.mismatch_count for part in parts),
        [mismatch for part in parts for mismatch in part.mismatches][:_LISTED],
        sum(part.size for part in parts),
        listed(dict.fromkeys(part.limit for part in parts)),
    )


def _rule(tolerance: Any, rtol: Any, atol: Any, ulps: Any) -> tuple[Rule, tuple[float, ...]]:
    if (tolerance is not None) + (rtol is not None or atol is not None) + (ulps is not None) > 1:
        raise CallModuleError("give one of: tolerance, rtol with atol, ulps")
    for limit in (tolerance, rtol, atol, ulps):
        if limit is not None and not (isinstance(limit, int | float | np.number) and 0 <= limit < math.inf):
            raise CallModuleError(f"a limit must be a finite number, 0 or more; got {limit!r}")
    if rtol or atol:
        return "close", (rtol or 0, atol or 0)
    # Only the bits can tell subnormal numbers apart, since XLA's arithmetic flushes them to zero.
    if ulps is not None or 0 in (tolerance, rtol, atol):
        return "ulps", (int(ulps or 0),)
    return "relative", () if tolerance is None else (tolerance,)


def _pairs(expected: Any, actual: Any, path: str) -> Iterator[tuple[str, Array | DeviceArray, Array | DeviceArray]]:
    kinds = [_kind(expected), _kind(actual)]
    where = f" at {path}" if path else ""
    if kinds == ["dict", "dict"] and expected.keys() == actual.keys():
        for key in expected:
            yield from _pairs(expected[key], actual[key], f"{path}[{key!r}]")
    elif set(kinds) <= {"numbers", "array"}:
        left, right = (adopt(value, f"the value{where}") for value in (expected, actual))
        if (left.shape, left.dtype) != (right.shape, right.dtype):
            what = "shapes" if left.shape != right.shape else "dtypes"
            types = f"expected {describe(left.shape, left.dtype)}, got {describe(right.shape, right.dtype)}"
            raise CallModuleError(
                f"the {what} differ{where}: {types}" + f", so {left.shape} and {right.shape}" * (what == "shapes")
            )
        yield path, left, right
    elif set(kinds) <= {"sequence", "numbers"} and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from _pairs(*pair, f"{path}[{index}]")
    elif kinds != ["None", "None"]:
        raise CallModuleError(f"the structures differ{where}: expected {_outline(expected)}, got {_outline(actual)}")


def _kind(value: Any) -> str:
    if isinstance(value, list) and value and all(type(item) is type(value[0]) for item in value):
        return (
            "numbers"
            if isinstance(value[0], int | float | complex)
            or (_kind(value[0]) == "numbers" and len(set(map(len, value))) == 1)
            else "sequence"
        )
    if isinstance(value, tuple | list):
        return "sequence"
    return "dict" if isinstance(value, Mapping) else "None" if value is None else "array"


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {listed(value)}"
    return f"a sequence of {len(value)}" if isinstance(value, tuple | list) else "None" if value is None else "an array"


def _compare_arrays(
    path: str,
    expected: Array | DeviceArray,
    actual: Array | DeviceArray,
    rule: Rule,
    limits: tuple[float, ...],
    chosen: Devices | None,
) -> Comparison:
    shape, dtype = expected.shape, expected.dtype
    dtypes.to_mlir(dtype)
    if dtype.kind == "b" or dtypes.is_integer(dtype):
        rule, limits = "exact", ()
    elif not limits:
        limits = (_DEFAULT_TOLERANCES[dtypes.bits(program.part_type(dtype))],)
    names = {
        "exact": "exact",
        "relative": "tolerance {:g}",
        "close": "rtol {:g}, atol {:g}",
        "ulps": "at most {:g} ULPs",
    }
    limit, size = names[rule].format(*limits), math.prod(shape)
    if size == 0:
        return Comparison(0.0, 0, [], 0, limit)
    homes = [array._devices for array in (actual, expected) if isinstance(array, DeviceArray)]
    home = chosen or (homes[0] if homes else devices.choose("cpu", Convention()))
    comparator = comparators.get((home, shape, dtype, rule), lambda: _build(home, shape, dtype, rule))
    error, count, wrong = comparator.run([expected, actual, *program.limit_values(dtype, rule, limits)], on_device=True)
    mismatches = []
    if mismatch_count := int(np.asarray(count)):
        left, right = np.asarray(expected), np.asarray(actual)
        for flat in np.flatnonzero(np.asarray(wrong))[:_LISTED]:
            index = tuple(map(int, np.unravel_index(flat, shape)))
            mismatches.append(Mismatch(index, left[index], right[index], path))
    return Comparison(float(np.asarray(error)), mismatch_count, mismatches, size, limit)


def _build(home: Devices, shape: Shape, dtype: DType, rule: Rule) -> Executable:
    with parsing.opened(program.text(shape, dtype, rule).encode()) as module:
        return preparing.executable_for(module, home)
