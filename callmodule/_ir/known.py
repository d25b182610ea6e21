"""Short arrays that are constants, or arithmetic on constants. That covers more than XLA's refinement folds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from callmodule._core import dtypes
from callmodule._core.dtypes import Array, DType
from callmodule._ir.attributes import comparison, integer, integers
from callmodule._ir.constants import array_of, has_buffer, is_dense, printed
from callmodule._ir.handles import Op, Value
from callmodule._ir.operations import defining, producer
from callmodule._ir.types import dtype_of, element_count

SHORT = 64
_MOST_VISITED = 300
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "ceil", "floor", "maximum", "minimum", "multiply")},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "select": np.where},
    **{
        "negate": np.negative,
        "remainder": np.fmod,
        "round_nearest_even": np.rint,
        "sign": lambda array: np.where(array == 0, array, np.sign(array)),
        "sqrt": np.sqrt,
        "subtract": np.subtract,
    },
    **dict.fromkeys(("broadcast_in_dim", "convert", "optimization_barrier", "reshape"), np.asarray),
    "divide": lambda left, right: left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right,
}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def known(value: Value, seen: dict[Value, Array | None] | None = None) -> Array | None:
    seen = {} if seen is None else seen
    if value not in seen:
        seen[value] = None
        seen[value] = _computed(value, seen) if len(seen) < _MOST_VISITED else None
    return seen[value]


def can_fold(value: Value) -> bool:
    """Whether this can be known once its operands are."""
    op, count = producer(value), element_count(value.type)
    if op is None or len(op.results) != 1 or count is None or count > SHORT:
        return False
    dtype, name = dtypes.find(str(value.type.element_type)), op.name.removeprefix("stablehlo.")
    has_rule = name in ("compare", "concatenate", "constant", "slice", *_ELEMENTWISE)
    return has_rule and dtype is not None and has_buffer(dtype) and dtype.kind != "c"


def _computed(value: Value, seen: dict[Value, Array | None]) -> Array | None:
    if not can_fold(value):
        return None
    op, dtype = defining(value), dtype_of(value.type)
    if (name := op.name.removeprefix("stablehlo.")) == "constant":
        return np.empty(value.type.shape, dtype) if 0 in value.type.shape else array_of(op) if is_dense(op) else None
    operands = [array for operand in op.operands if (array := known(operand, seen)) is not None]
    if len(operands) < len(op.operands) or any(map(_has_subnormals, operands)):
        return None
    with np.errstate(all="ignore"):
        result = _applied(op, name, operands)
        if result is None or not _converts_alike(result := np.asarray(result), dtype):
            return None
        result = np.resize(result.astype(dtype), value.type.shape)
    return None if _has_subnormals(result) else result


def _applied(op: Op, name: str, operands: Sequence[Array]) -> Any:
    """None where NumPy and XLA could differ."""
    if name == "concatenate":
        return np.concatenate(operands, integer(op, "dimension"))
    if name == "slice":
        return operands[0][tuple(map(slice, *(integers(op, n) for n in ("start_indices", "limit_indices", "strides"))))]
    if name == "compare":
        return None if "TOTALORDER" in printed(op) else _COMPARISONS[comparison(op)](*operands)
    if name in ("divide", "remainder") and not operands[1].all():
        return None
    return None if name == "broadcast_in_dim" and operands[0].size != 1 else _ELEMENTWISE[name](*operands)


def _converts_alike(array: Array, dtype: DType) -> bool:
    """Integers wrap around in both. A float that is too large for an integer saturates only in XLA."""
    if array.dtype.kind != "f" or dtype.kind not in "iu":
        return True
    lowest, highest = dtypes.integer_range(dtype)
    return all(lowest <= number <= highest for number in array.ravel().tolist())


def _has_subnormals(array: Array) -> bool:
    """XLA takes them for zero on some devices."""
    return array.dtype.kind == "f" and bool(((array != 0) & (abs(array) < np.finfo(array.dtype).tiny)).any())
