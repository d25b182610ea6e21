"""The comparison as a StableHLO program. It gives the largest error, the count of mismatches, and their mask."""

import functools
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
        counted = _op("convert", wrong, to=np.dtype(np.int32 if math.prod(shape) < 2**31 else np.int64))
        zeros = [ir.scalar(0, _dtype(value)) for value in (error, counted)]
        # XLA fuses one reduction of both, but not a reduction of each.
        largest, count = ir.reduce([error, counted], zeros, range(len(shape)), ["maximum", "add"])

        def mask_again() -> Value:
            """Only for a failure. As a second user of the errors, the mask would make XLA store them all."""
            sides = ir.create("stablehlo.optimization_barrier", [expected, actual], [array, array]).results
            return _errors(list(sides), limits, rule)[1]

        mask = ir.branch(ir.compare("GT", count, zeros[1]), wrong.type, mask_again, lambda: _like(wrong, False))
    ir.finish(main, [largest, count, mask])
    return module


def _limit_type(dtype: DType, rule: Rule) -> DType:
    return _wide("u" if rule == "ulps" else "f", dtype)


def _dtype(value: Value) -> DType:
    return ir.dtype_of(value.type)


def _op(name: str, *operands: Value, to: DType | None = None) -> Value:
    """An elementwise op. Its result has the type of its last operand, or that shape and the dtype `to`."""
    last = operands[-1].type
    return ir.emit(name, operands, last if to is None else ir.tensor_type(ir.shape_of(last), to))


def _test(left: Value, direction: str, right: Value) -> Value:
    return ir.compare(direction, left, right)


def _like(value: Value, number: float) -> Value:
    return ir.splat(number, value.type.shape, _dtype(value))


def _fold(name: str, values: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(_op, name), values)


def _errors(sides: list[Value], limits: Sequence[Value], rule: Rule) -> tuple[Value, Value]:
    """Each element's error, and whether it is a mismatch."""
    if rule == "exact":
        return _exact(sides)
    dtype, shape = _dtype(sides[0]), ir.shape_of(sides[0].type)
    spread = [
        ir.emit("broadcast_in_dim", [limit], ir.tensor_type(shape, _dtype(limit)), broadcast_dimensions=ir.axes([]))
        for limit in limits
    ]
    pairs = [sides]
    if dtype.kind == "c":
        pairs = [[_op(name, side, to=part_type(dtype)) for side in sides] for name in ("real", "imag")]
    return {"relative": _relative, "close": _close, "ulps": _ulps}[rule](pairs, part_type(dtype), *spread)


def _exact(sides: list[Value]) -> tuple[Value, Value]:
    """The error is the absolute difference, which always fits the unsigned type."""
    dtype = _dtype(sides[0])
    is_signed = dtype.kind != "b" and dtypes.integer_range(dtype)[0] < 0
    left, right = (_op("convert", side, to=_wide("i" if is_signed else "u", dtype)) for side in sides)
    distance = _op("subtract", _op("maximum", left, right), _op("minimum", left, right))
    unsigned = _op("bitcast_convert", distance, to=_wide("u", dtype))
    return _op("convert", unsigned, to=_wide("f", dtype)), _test(left, "NE", right)


def _widened(pair: list[Value]) -> list[Value]:
    return [_op("convert", side, to=_wide("f", _dtype(side))) for side in pair]


def _special(pair: list[Value], infinite_too: bool) -> tuple[list[Value], Value]:
    """The pair with 0 in place of NaN, and of infinities if asked, and where its sides disagree about those."""
    zero, (left, right) = _like(pair[0], 0), pair
    is_nan = [_test(side, "NE", side) for side in pair]
    if infinite_too:
        plain = [_op("is_finite", side, to=np.dtype(bool)) for side in pair]
    else:
        plain = [_op("not", flags) for flags in is_nan]
    agree = _fold("or", [_op("and", *plain), _op("and", *is_nan), _test(left, "EQ", right)])
    return [_op("select", keep, side, zero) for keep, side in zip(plain, pair, strict=True)], _op("not", agree)


def _scaled(pairs: Sequence[list[Value]]) -> tuple[Value, Value, Value, Value]:
    """A scale that keeps huge values from overflowing, then |expected|, |actual| and their distance, each scaled."""
    largest = _fold("maximum", [_op("abs", side) for pair in pairs for side in pair])
    scale = _op("select", _test(largest, "GT", _like(largest, 1e30)), _like(largest, 0.25), _like(largest, 1))
    left, right = ([_op("multiply", pair[side], scale) for pair in pairs] for side in (0, 1))

    def modulus(parts: Sequence[Value]) -> Value:
        real = _dtype(scale)
        whole = parts[0] if len(parts) == 1 else _op("complex", *parts, to=np.promote_types(real, np.complex64))
        return _op("abs", whole, to=real)

    return scale, modulus(left), modulus(right), modulus([_op("subtract", *p) for p in zip(left, right, strict=True)])


def _unless(clashes: Sequence[Value], error: Value, is_within: Value) -> tuple[Value, Value]:
    """The error and the mask, given where special values clash."""
    clash = _fold("or", clashes)
    return _op("select", clash, _like(error, math.inf), error), _op("or", clash, _op("not", is_within))


def _relative(pairs: list[list[Value]], dtype: DType, *limits: Value) -> tuple[Value, Value]:
    (tolerance,), is_half = limits, dtype == np.float16
    # XLA's buffer comparator has numbers of its own for float16's infinity and NaN.
    top = 65505 if is_half else float(ml_dtypes.finfo(dtype).max)
    finite, clashes = [], []
    for pair in pairs:
        wide = _widened(pair)
        numbers, clash = _special(wide, infinite_too=False)
        numbers = [_op("clamp", _like(side, -top), side, _like(side, top)) for side in numbers]
        if is_half:
            numbers = [_op("select", _test(s, "NE", s), _like(s, 2**20), n) for s, n in zip(wide, numbers, strict=True)]
        finite.append(numbers)
        clashes.append(clash)
    scale, left, right, distance = _scaled(finite)
    error = _op("divide", distance, _op("add", _op("maximum", left, right), scale))
    is_within = _op("or", _test(error, "LT", tolerance), _test(error, "EQ", _like(error, 0)))
    return (error, _op("not", is_within)) if is_half else _unless(clashes, error, is_within)


def _close(pairs: list[list[Value]], dtype: DType, *limits: Value) -> tuple[Value, Value]:
    rtol, atol = limits
    finite, clashes = zip(*(_special(_widened(pair), infinite_too=True) for pair in pairs), strict=True)
    scale, expected, _, distance = _scaled(finite)
    allowed = _op("add", _op("multiply", rtol, expected), _op("multiply", atol, scale))
    return _unless(clashes, _op("divide", distance, scale), _test(distance, "LE", allowed))


def _ulps(pairs: list[list[Value]], dtype: DType, *limits: Value) -> tuple[Value, Value]:
    """Floats of one sign count up as their bits do."""
    (most,), bits = limits, dtypes.bits(dtype)
    has_sign = dtype != ml_dtypes.float8_e8m0fnu
    distances, clashes = [], []
    for pair in pairs:
        wide = _widened(pair)
        raw = [_op("bitcast_convert", side, to=dtypes.from_mlir(f"ui{bits}")) for side in pair]
        codes = [_op("convert", side, to=_dtype(most)) for side in raw]
        mask = _like(most, 2 ** (bits - has_sign) - 1)
        sizes = [_op("and", code, mask) for code in codes]
        apart = _op("subtract", _op("maximum", *sizes), _op("minimum", *sizes))
        distance = _op("select", _test(_op("xor", *codes), "GT", mask), _op("add", *sizes), apart)
        distances.append(_op("select", _test(wide[0], "NE", wide[0]), _like(most, 0), distance))
        clashes.append(_special(wide, infinite_too=True)[1])
    distance = _fold("maximum", distances)
    return _unless(clashes, _op("convert", distance, to=_wide("f", dtype)), _test(distance, "LE", most))
