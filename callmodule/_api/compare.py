"""`compare`: its options, and pairing up the arrays of two trees."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from callmodule._compiler.comparison import Rule
from callmodule._core.convention import Convention
from callmodule._core.dtypes import Array
from callmodule._core.signature import describe
from callmodule._runtime import comparator, devices
from callmodule._runtime.arguments import adopt
from callmodule._runtime.arrays import DeviceArray
from callmodule._runtime.comparator import Comparison
from callmodule.errors import CallModuleError, listed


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
    parts = [comparator.compare_arrays(*pair, rule, limits, chosen) for pair in list(_pairs(expected, actual, ""))]
    return comparator.joined(parts)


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
    if _is_list_of_numbers(value):
        return "numbers"
    if isinstance(value, tuple | list):
        return "sequence"
    return "dict" if isinstance(value, Mapping) else "None" if value is None else "array"


def _is_list_of_numbers(value: Any) -> bool:
    """Whether it is a list that reads as one array: of numbers of one type, or of such lists of one length."""
    if not isinstance(value, list) or not value or len(set(map(type, value))) > 1:
        return False
    return isinstance(value[0], int | float | complex) or (
        _is_list_of_numbers(value[0]) and len(set(map(len, value))) == 1
    )


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {listed(value)}"
    return f"a sequence of {len(value)}" if isinstance(value, tuple | list) else "None" if value is None else "an array"
