"""Computing ops with NumPy, where XLA cannot be asked or a compile would take longer than the work.

A rule gives XLA's result, with two exceptions that `known` and `exact` decline: NumPy keeps the subnormal numbers that
XLA takes for zero on some devices, and the ops in `_APPROXIMATE` may differ in their last bits.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from callmodule._core import dtypes
from callmodule._core.dtypes import Array
from callmodule._ir.attributes import comparison, integer, integers
from callmodule._ir.constants import array_of as array_of_constant
from callmodule._ir.constants import has_buffer, is_readable
from callmodule._ir.function_edits import main
from callmodule._ir.handles import Module, Op, Value
from callmodule._ir.operations import body, defining, ops, producer, producer_named, reducer_name
from callmodule._ir.placeholders import weight_of
from callmodule._ir.types import dtype_of, element_count

SHORT = 64
_MOST_VISITED, _DEEPEST = 300, 32
_APPROXIMATE = ("stablehlo.reduce", "stablehlo.rsqrt")
_BARRIER = "stablehlo.optimization_barrier"
_PLAIN = {"i1", "f16", "f32", "f64", *(f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_CONVERTED_TO = {
    **dict.fromkeys(_PLAIN, _PLAIN | {"bf16", "i4", "ui4"}),
    # From a type with more digits than float32, XLA and NumPy do not both round once.
    "f16": (_PLAIN - {"f64"}) | {"bf16"},
    "bf16": {"bf16", "f16", "f32", "i8", "ui8"},
}
"""For the element type of a result, those that it can come from."""


def _divide(left: Array, right: Array) -> Any:
    """Integers round towards zero, and XLA sets every bit of a quotient by zero."""
    if left.dtype.kind == "f":
        return left / right
    return np.where(right == 0, ~np.zeros_like(left), (left - np.fmod(left, right)) // right)


def _remainder(left: Array, right: Array) -> Any:
    return np.fmod(left, right) if left.dtype.kind == "f" else np.where(right == 0, left, np.fmod(left, right))


def _maximum(left: Array, right: Array) -> Any:
    """NumPy's maximum of two zeros may have either sign."""
    return np.where(left == right, np.where(np.signbit(left), right, left), np.maximum(left, right))


def _minimum(left: Array, right: Array) -> Any:
    return np.where(left == right, np.where(np.signbit(left), left, right), np.minimum(left, right))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "ceil", "floor", "multiply", "sqrt", "subtract")},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "select": np.where},
    "clamp": lambda low, array, high: _minimum(_maximum(array, low), high),
    "divide": _divide,
    "maximum": _maximum,
    "minimum": _minimum,
    "negate": np.negative,
    "remainder": _remainder,
    "round_nearest_even": np.rint,
    "rsqrt": lambda array: 1 / np.sqrt(array),
    "sign": lambda array: np.where(array == 0, array, np.sign(array)),
}


def _broadcast(op: Op, array: Array) -> Array:
    along, shape = integers(op, "broadcast_dimensions"), op.result.type.shape
    sizes = [array.shape[along.index(axis)] if axis in along else 1 for axis in range(len(shape))]
    return np.broadcast_to(array.transpose(np.argsort(along)).reshape(sizes), shape)


def _convert(op: Op, array: Array) -> Array:
    """Integers wrap around. A float saturates at an integer type's ends, and NaN becomes 0."""
    dtype = dtype_of(op.result.type)
    if dtype.kind not in "iu" or not dtypes.is_float(array.dtype):
        return array.astype(dtype)
    array = array.astype(np.float32) if array.itemsize < 4 else array
    (lowest, highest), result = dtypes.integer_range(dtype), array.astype(dtype)
    result[array <= lowest], result[array >= highest], result[np.isnan(array)] = lowest, highest, 0
    return result


def _reduce(op: Op, array: Array, start: Array) -> Any:
    axes = tuple(integers(op, "dimensions"))
    if reducer_name(op) == "maximum":
        return array.max(axes, initial=float(start))
    # NumPy adds along a leading axis one element after another, which in float32 loses far more than XLA's tree.
    return np.asarray(array.sum(axes, np.float64, initial=float(start)), array.dtype)


def _slice(op: Op, array: Array) -> Array:
    return array[tuple(map(slice, *(integers(op, name) for name in ("start_indices", "limit_indices", "strides"))))]


_OTHERS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "compare": lambda op, left, right: getattr(operator, comparison(op).lower())(left, right),
    "concatenate": lambda op, *arrays: np.concatenate(arrays, integer(op, "dimension")),
    "constant": array_of_constant,
    "convert": _convert,
    "optimization_barrier": lambda op, array: array,
    "reduce": _reduce,
    "reshape": lambda op, array: array.reshape(op.result.type.shape),
    "reverse": lambda op, array: np.flip(array, tuple(integers(op, "dimensions"))),
    "slice": _slice,
    "transpose": lambda op, array: array.transpose(integers(op, "permutation")),
}


def _has_rule(op: Op) -> bool:
    name = op.name.removeprefix("stablehlo.")
    if (name not in _ARITHMETIC and name not in _OTHERS) or len(op.results) != 1:
        return False
    types = [str(getattr(value.type, "element_type", None)) for value in (*op.operands, op.result)]
    if name == "constant":
        return is_readable(op)
    if name == "convert":
        return types[0] in _CONVERTED_TO.get(types[1], ())
    if name == "reduce":
        is_of_magnitudes = reducer_name(op) == "maximum" and producer_named(op.operands[0], "abs") is not None
        return {*types} == {"f32"} and (is_of_magnitudes or reducer_name(op) == "add")
    if name == "compare":
        return {*types} <= _PLAIN and not any("TOTALORDER" in str(op.attributes[each]) for each in op.attributes)
    return {*types} <= (_PLAIN if name in _ARITHMETIC else dtypes.NAMES.keys())


def _applied(op: Op, operands: Sequence[Array]) -> Array:
    name = op.name.removeprefix("stablehlo.")
    with np.errstate(all="ignore"):
        return np.asarray(_ARITHMETIC[name](*operands) if name in _ARITHMETIC else _OTHERS[name](op, *operands))


def can_fold(value: Value) -> bool:
    """Whether this can be `known` once its operands are."""
    op, count = producer(value), element_count(value.type)
    if op is None or count is None or count > SHORT or op.name in _APPROXIMATE or not _has_rule(op):
        return False
    return has_buffer(dtype_of(value.type))


def exact(op: Op, operands: Sequence[Array]) -> Array | None:
    """The result of an op that `can_fold`, if it is the same on every device. No division by zero is folded."""
    if op.name in ("stablehlo.divide", "stablehlo.remainder") and not operands[1].all():
        return None
    result = _applied(op, operands)
    return None if operands and any(map(_has_subnormals, (*operands, result))) else result


def _has_subnormals(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(((array != 0) & (abs(array) < np.finfo(array.dtype).tiny)).any())


def known(value: Value, seen: dict[Value, Array | None] | None = None) -> Array | None:
    """A short array that is arithmetic on constants. That covers more than XLA's refinement folds."""
    seen = {} if seen is None else seen
    if value not in seen:
        seen[value] = None
        if len(seen) < _MOST_VISITED and can_fold(value):
            op = defining(value)
            operands = [array for operand in op.operands if (array := known(operand, seen)) is not None]
            seen[value] = exact(op, operands) if len(operands) == len(op.operands) else None
    return seen[value]


def _is_of_a_recipe(op: Op) -> bool:
    """A barrier says that its operand is to be computed where it stands."""
    return op.name != _BARRIER and _has_rule(op)


def array_of(value: Value, seen: dict[Value, Array | None], depth: int = 0) -> Array | None:
    """What a fixed value of any size holds, if NumPy can compute it. This adds to `seen`."""
    if value not in seen:
        op, seen[value] = defining(value), None
        if (weight := weight_of(op)) is not None:
            seen[value] = np.asarray(weight)
        elif depth < _DEEPEST and _is_of_a_recipe(op):
            operands = [array for v in op.operands if (array := array_of(v, seen, depth + 1)) is not None]
            seen[value] = _applied(op, operands) if len(operands) == len(op.operands) else None
    return seen[value]


def can_evaluate(module: Module) -> bool:
    return all(map(_is_of_a_recipe, ops(body(main(module)))[:-1]))


def evaluate(module: Module, arguments: Sequence[Array]) -> list[Array]:
    """The results of a module that `can_evaluate`. They may be views of the arguments or of the module."""
    block = body(main(module))
    *steps, end = ops(block)
    values = dict(zip(block.arguments, arguments, strict=True))
    uses = collections.Counter(value for op in (*steps, end) for value in op.operands)
    for op in steps:
        values[op.result] = _applied(op, [values[value] for value in op.operands])
        for value in op.operands:
            uses[value] -= 1
            if not uses[value]:
                del values[value]
    return [values[value] for value in end.operands]
