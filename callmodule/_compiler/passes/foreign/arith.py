"""The ops of MLIR's `arith` dialect in StableHLO. Its integers have no sign: each op says how it reads them."""

from collections.abc import Callable

import numpy as np

from callmodule import _ir as ir
from callmodule._core import dtypes
from callmodule._core.dtypes import DType
from callmodule._ir import array_ops as ops
from callmodule._ir import sized
from callmodule._ir.evaluating import known

_BOOL, _BYTE = np.dtype(bool), np.dtype(np.int8)
_PREDICATES = ("EQ", "NE", "LT", "LE", "GT", "GE", "LT", "LE", "GT", "GE")
_FIRST_UNSIGNED_PREDICATE = 6
_ROUNDING = "roundingmode"

Rule = Callable[..., ir.Value]
"""It takes the op, the dtype of its result, and its operands."""


def _signed(*values: ir.Value) -> list[ir.Value]:
    """A true bit is -1, and StableHLO's arithmetic on bits is logic."""
    is_bit = ir.dtype_of(values[0].type) == _BOOL
    return [ops.apply("negate", ops.convert(value, _BYTE)) if is_bit else value for value in values]


def _unsigned(*values: ir.Value) -> list[ir.Value]:
    """Masks follow only signed sizes, so those that cannot be negative stay signed."""
    if sized.are_not_negative(*values):
        return list(values)
    dtype = ir.dtype_of(values[0].type)
    return [ops.convert(v, _BYTE if dtype == _BOOL else dtypes.from_mlir(f"ui{dtypes.bits(dtype)}")) for v in values]


def _as(value: ir.Value, dtype: DType) -> ir.Value:
    """A conversion to one bit keeps the lowest, where StableHLO's would ask whether any is set."""
    if dtype == _BOOL != ir.dtype_of(value.type):
        value = ops.apply("and", ops.convert(value, _BYTE), 1)
    return ops.convert(value, dtype)


def _plain(name: str) -> Rule:
    return lambda op, dtype, *operands: ops.apply(name, *operands)


def _on_integers(name: str, read: Callable[..., list[ir.Value]]) -> Rule:
    return lambda op, dtype, *operands: _as(ops.apply(name, *read(*operands)), dtype)


def rounded_quotient(left: ir.Value, right: ir.Value, is_up: bool) -> ir.Value:
    if known(right) is not None and ops.elements(right) == [1]:
        return left
    rest, dtype = ops.apply("remainder", left, right), ir.dtype_of(left.type)
    if dtypes.integer_range(dtype)[0] < 0:
        rest = ops.apply("multiply", ops.apply("sign", rest), ops.apply("sign", right))
    is_off = ir.compare("GT" if is_up else "LT", rest, ops.full_like(left, 0))
    return ops.apply("add" if is_up else "subtract", ops.apply("divide", left, right), ops.convert(is_off, dtype))


def _rounded(read: Callable[..., list[ir.Value]], is_up: bool) -> Rule:
    def rule(op: ir.Op, dtype: DType, *operands: ir.Value) -> ir.Value:
        left, right = read(*operands)
        return _as(rounded_quotient(left, right, is_up), dtype)

    return rule


def _cast(read: Callable[..., list[ir.Value]]) -> Rule:
    return lambda op, dtype, value: _as(read(value)[0], dtype)


def _compare(op: ir.Op, dtype: DType, *operands: ir.Value) -> ir.Value:
    predicate = ir.integer(op, "predicate")
    read = _unsigned if predicate >= _FIRST_UNSIGNED_PREDICATE else _signed
    return ir.compare(_PREDICATES[predicate], *read(*operands))


def _narrow_float(op: ir.Op, dtype: DType, *operands: ir.Value) -> ir.Value:
    if _ROUNDING in op.attributes and ir.integer(op, _ROUNDING):
        raise ValueError("it can only round to the nearest")
    return ops.convert(operands[0], dtype)


_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply"}
_BY_SIGN = {"div": "divide", "rem": "remainder", "max": "maximum", "min": "minimum"}
RULES: dict[str, Rule] = {
    **{f"{name}f": _plain(own) for name, own in _ARITHMETIC.items()},
    **{f"{name}i": _on_integers(own, _signed) for name, own in _ARITHMETIC.items()},
    **{f"{name}si": _on_integers(own, _signed) for name, own in _BY_SIGN.items()},
    **{f"{name}ui": _on_integers(own, _unsigned) for name, own in _BY_SIGN.items()},
    **{f"{name}i": _plain(name) for name in ("and", "or", "xor")},
    "cmpi": _compare,
    **dict.fromkeys(("extf", "extsi", "fptosi", "index_cast", "sitofp", "trunci"), _cast(_signed)),
    **dict.fromkeys(("extui", "index_castui", "uitofp"), _cast(_unsigned)),
    "ceildivsi": _rounded(_signed, is_up=True),
    "ceildivui": _rounded(_unsigned, is_up=True),
    "divf": _plain("divide"),
    "floordivsi": _rounded(_signed, is_up=False),
    "maximumf": _plain("maximum"),
    "minimumf": _plain("minimum"),
    "negf": _plain("negate"),
    "remf": _plain("remainder"),
    "select": _plain("select"),
    "truncf": _narrow_float,
}
