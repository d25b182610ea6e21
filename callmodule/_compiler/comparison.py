"""The comparison as a StableHLO program. It gives the largest error, the count of mismatches, and their mask."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from callmodule import _ir as ir
from callmodule._core import dtypes
from callmodule._core.dtypes import Array, DType
from callmodule._core.signature import Shape
from callmodule._ir import Value
from callmodule._ir import array_ops as ops

Rule: TypeAlias = Literal["exact", "relative", "close", "ulps"]
_LIMIT_COUNTS = {"exact": 0, "relative": 1, "close": 2, "ulps": 1}


def part_type(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _wide(kind: str, dtype: DType) -> DType:
    """The type of this NumPy kind that the arithmetic on `dtype` is done in."""
    return np.dtype(f"{kind}{max(dtypes.bits(part_type(dtype)), 32) // 8}")


def limit_values(dtype: DType, rule: Rule, limits: Sequence[float]) -> list[Array]:
    """The arguments after the two arrays. They are not constants, so that one compile serves every tolerance."""
    type_ = _limit_type(dtype, rule)
    return [np.array(min(limit, dtypes.value_range(type_)[1]), type_) for limit in limits]


def build(shape: Shape, dtype: DType, rule: Rule) -> ir.Module:
    """The program, in the current context. It takes the expected array, the actual one, and `limit_values`."""
    module, array = ir.new_module(), ir.tensor_type(shape, dtype)
    limit_types = [ir.tensor_type((), _limit_type(dtype, rule))] * _LIMIT_COUNTS[rule]
    main = ir.new_function(module, "main", [array, array, *limit_types])
    expected, actual, *limits = ir.body(main).arguments
    with ir.at_start(main):
        error, wrong = _errors([expected, actual], limits, rule)
        counted = ops.convert(wrong, np.dtype(np.int32 if math.prod(shape) < 2**31 else np.int64))
        zeros = [ir.scalar(0, _dtype(value)) for value in (error, counted)]
        # XLA fuses one reduction of both, but not a reduction of each.
        largest, count = ir.reduce([error, counted], zeros, range(len(shape)), ["maximum", "add"])

        def mask_again() -> Value:
            """Only for a failure. As a second user of the errors, the mask would make XLA store them all."""
            sides = ir.create("stablehlo.optimization_barrier", [expected, actual], [array, array]).results
            return _errors(list(sides), limits, rule)[1]

        mask = ir.branch(ir.compare("GT", count, zeros[1]), wrong.type, mask_again, lambda: ops.full_like(wrong, False))
    ir.finish(main, [largest, count, mask])
    return module


def _limit_type(dtype: DType, rule: Rule) -> DType:
    return _wide("u" if rule == "ulps" else "f", dtype)


def _dtype(value: Value) -> DType:
    return ir.dtype_of(value.type)


def _errors(sides: list[Value], limits: Sequence[Value], rule: Rule) -> tuple[Value, Value]:
    """Each element's error, and whether it is a mismatch."""
    if rule == "exact":
        return _exact(sides)
    dtype, spread = _dtype(sides[0]), [ops.spread(limit, sides[0]) for limit in limits]
    pairs = [sides]
    if dtype.kind == "c":
        pairs = [[ops.apply(name, side, dtype=part_type(dtype)) for side in sides] for name in ("real", "imag")]
    return {"relative": _relative, "close": _close, "ulps": _ulps}[rule](pairs, part_type(dtype), *spread)


def _exact(sides: list[Value]) -> tuple[Value, Value]:
    """The error is the absolute difference, which always fits the unsigned type."""
    dtype = _dtype(sides[0])
    is_signed = dtype.kind != "b" and dtypes.integer_range(dtype)[0] < 0
    left, right = (ops.convert(side, _wide("i" if is_signed else "u", dtype)) for side in sides)
    distance = ops.apply("subtract", ops.apply("maximum", left, right), ops.apply("minimum", left, right))
    unsigned = ops.apply("bitcast_convert", distance, dtype=_wide("u", dtype))
    return ops.convert(unsigned, _wide("f", dtype)), ir.compare("NE", left, right)


def _widened(pair: list[Value]) -> list[Value]:
    return [ops.convert(side, _wide("f", _dtype(side))) for side in pair]


def _special(pair: list[Value], infinite_too: bool) -> tuple[list[Value], Value]:
    """The pair with 0 in place of NaN, and of infinities if asked, and where its sides disagree about those."""
    is_nan = [ir.compare("NE", side, side) for side in pair]
    if infinite_too:
        plain = [ops.apply("is_finite", side, dtype=np.dtype(bool)) for side in pair]
    else:
        plain = [ops.apply("not", flags) for flags in is_nan]
    agree = ops.fold("or", [ops.apply("and", *plain), ops.apply("and", *is_nan), ir.compare("EQ", *pair)])
    numbers = [ops.apply("select", keep, side, 0) for keep, side in zip(plain, pair, strict=True)]
    return numbers, ops.apply("not", agree)


def _scaled(pairs: Sequence[list[Value]]) -> tuple[Value, Value, Value, Value]:
    """A scale that keeps huge values from overflowing, then |expected|, |actual| and their distance, each scaled."""
    largest = ops.fold("maximum", [ops.apply("abs", side) for pair in pairs for side in pair])
    is_huge = ir.compare("GT", largest, ops.full_like(largest, 1e30))
    scale = ops.apply("select", is_huge, 0.25, ops.full_like(largest, 1))
    left, right = ([ops.apply("multiply", pair[side], scale) for pair in pairs] for side in (0, 1))
    distance = [ops.apply("subtract", *parts) for parts in zip(left, right, strict=True)]
    return scale, _modulus(left), _modulus(right), _modulus(distance)


def _modulus(parts: Sequence[Value]) -> Value:
    real = _dtype(parts[0])
    whole = parts[0] if len(parts) == 1 else ops.apply("complex", *parts, dtype=np.promote_types(real, np.complex64))
    return ops.apply("abs", whole, dtype=real)


def _unless(clashes: Sequence[Value], error: Value, is_within: Value) -> tuple[Value, Value]:
    """The error and the mask, given where special values clash."""
    clash = ops.fold("or", clashes)
    return ops.apply("select", clash, math.inf, error), ops.apply("or", clash, ops.apply("not", is_within))


def _relative(pairs: list[list[Value]], dtype: DType, *limits: Value) -> tuple[Value, Value]:
    (tolerance,), is_half = limits, dtype == np.float16
    # XLA's buffer comparator has numbers of its own for float16's infinity and NaN.
    top = 65505 if is_half else float(ml_dtypes.finfo(dtype).max)
    finite, clashes = [], []
    for pair in pairs:
        wide = _widened(pair)
        numbers, clash = _special(wide, infinite_too=False)
        numbers = [ops.apply("clamp", -top, side, top) for side in numbers]
        if is_half:
            numbers = [
                ops.apply("select", ir.compare("NE", s, s), 2**20, n) for s, n in zip(wide, numbers, strict=True)
            ]
        finite.append(numbers)
        clashes.append(clash)
    scale, left, right, distance = _scaled(finite)
    error = ops.apply("divide", distance, ops.apply("add", ops.apply("maximum", left, right), scale))
    is_within = ops.apply("or", ir.compare("LT", error, tolerance), ir.compare("EQ", error, ops.full_like(error, 0)))
    return (error, ops.apply("not", is_within)) if is_half else _unless(clashes, error, is_within)


def _close(pairs: list[list[Value]], dtype: DType, *limits: Value) -> tuple[Value, Value]:
    rtol, atol = limits
    finite, clashes = zip(*(_special(_widened(pair), infinite_too=True) for pair in pairs), strict=True)
    scale, expected, _, distance = _scaled(finite)
    allowed = ops.apply("add", ops.apply("multiply", rtol, expected), ops.apply("multiply", atol, scale))
    return _unless(clashes, ops.apply("divide", distance, scale), ir.compare("LE", distance, allowed))


def _ulps(pairs: list[list[Value]], dtype: DType, *limits: Value) -> tuple[Value, Value]:
    """Floats of one sign count up as their bits do."""
    (most,), bits = limits, dtypes.bits(dtype)
    has_sign = dtype != ml_dtypes.float8_e8m0fnu
    distances, clashes = [], []
    for pair in pairs:
        wide = _widened(pair)
        raw = [ops.apply("bitcast_convert", side, dtype=dtypes.from_mlir(f"ui{bits}")) for side in pair]
        codes = [ops.convert(side, _dtype(most)) for side in raw]
        mask = ops.full_like(most, 2 ** (bits - has_sign) - 1)
        sizes = [ops.apply("and", code, mask) for code in codes]
        apart = ops.apply("subtract", ops.apply("maximum", *sizes), ops.apply("minimum", *sizes))
        signs_differ = ir.compare("GT", ops.apply("xor", *codes), mask)
        distance = ops.apply("select", signs_differ, ops.apply("add", *sizes), apart)
        distances.append(ops.apply("select", ir.compare("NE", wide[0], wide[0]), 0, distance))
        clashes.append(_special(wide, infinite_too=True)[1])
    distance = ops.fold("maximum", distances)
    return _unless(clashes, ops.convert(distance, _wide("f", dtype)), ir.compare("LE", distance, most))
