"""Running the weights' recipe with NumPy. Compiling it would take longer than running it does."""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from callmodule import _ir as ir
from callmodule._core import dtypes
from callmodule._core.dtypes import Array

_CONVERTED = {"f32", "f16", "i8", "bf16"}
_DEEPEST = 32
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "add": np.add,
    "divide": np.divide,
    "multiply": np.multiply,
    "negate": np.negative,
    "round_nearest_even": np.rint,
    "rsqrt": lambda array: 1 / np.sqrt(array),
    "sqrt": np.sqrt,
    "subtract": np.subtract,
}


def _broadcast(op: ir.Op, array: Array) -> Array:
    along, shape = ir.integers(op, "broadcast_dimensions"), op.result.type.shape
    sizes = [array.shape[along.index(axis)] if axis in along else 1 for axis in range(len(shape))]
    return np.broadcast_to(array.transpose(np.argsort(along)).reshape(sizes), shape)


def _convert(op: ir.Op, array: Array) -> Array:
    dtype = ir.dtype_of(op.result.type)
    if dtype == np.int8 and array.dtype != np.int8:  # XLA saturates, and makes NaN 0.
        array = np.nan_to_num(array.astype(np.float32, copy=False).clip(-128, 127), copy=False)
    return array.astype(dtype)


def _reduce(op: ir.Op, array: Array, start: Array) -> Array:
    axes = tuple(ir.integers(op, "dimensions"))
    if ir.reducer_name(op) == "maximum":
        return np.asarray(array.max(axes, initial=float(start)))
    # NumPy adds along a leading axis one element after another, which in float32 loses far more than XLA's tree.
    return np.asarray(array.sum(axes, np.float64, initial=float(start)), array.dtype)


def _slice(op: ir.Op, array: Array) -> Array:
    bounds = (ir.integers(op, name) for name in ("start_indices", "limit_indices", "strides"))
    return array[tuple(map(slice, *bounds))]


_OTHERS: dict[str, Callable[..., Array]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda op, *arrays: np.concatenate(arrays, ir.integer(op, "dimension")),
    "constant": ir.array_of,
    "convert": _convert,
    "reduce": _reduce,
    "reshape": lambda op, array: array.reshape(op.result.type.shape),
    "reverse": lambda op, array: np.flip(array, tuple(ir.integers(op, "dimensions"))),
    "slice": _slice,
    "transpose": lambda op, array: array.transpose(ir.integers(op, "permutation")),
}


def can_evaluate(module: ir.Module) -> bool:
    return all(map(_is_known, ir.ops(ir.body(ir.main(module)))[:-1]))


def _is_known(op: ir.Op) -> bool:
    name, types = op.name.removeprefix("stablehlo."), {str(v.type.element_type) for v in (*op.operands, *op.results)}
    if not types <= dtypes.NAMES.keys():
        return False
    if name == "constant":
        return ir.is_readable(op)
    if name == "convert":
        return types <= _CONVERTED
    if name == "reduce":
        # NumPy's maximum of two zeros may have either sign.
        is_of_magnitudes = ir.reducer_name(op) == "maximum" and ir.producer_named(op.operands[0], "abs") is not None
        return types == {"f32"} and (is_of_magnitudes or ir.reducer_name(op) == "add")
    return types == {"f32"} if name in _ARITHMETIC else name in _OTHERS


def _apply(op: ir.Op, operands: Sequence[Array]) -> Array:
    name = op.name.removeprefix("stablehlo.")
    with np.errstate(all="ignore"):
        return np.asarray(_ARITHMETIC[name](*operands) if name in _ARITHMETIC else _OTHERS[name](op, *operands))


def array_of(value: ir.Value, known: dict[ir.Value, Array | None], depth: int = 0) -> Array | None:
    """What a fixed value holds, if NumPy can compute it. This adds to `known`."""
    if value not in known:
        op, known[value] = ir.defining(value), None
        if (weight := ir.weight_of(op)) is not None:
            known[value] = np.asarray(weight)
        elif depth < _DEEPEST and _is_known(op):
            operands = [array for v in op.operands if (array := array_of(v, known, depth + 1)) is not None]
            known[value] = _apply(op, operands) if len(operands) == len(op.operands) else None
    return known[value]


def evaluate(module: ir.Module, arguments: Sequence[Array]) -> list[Array]:
    """The results of a module that `can_evaluate`. They may be views of the arguments or of the module."""
    block = ir.body(ir.main(module))
    *body, end = ir.ops(block)
    values = dict(zip(block.arguments, arguments, strict=True))
    uses = collections.Counter(value for op in (*body, end) for value in op.operands)
    for op in body:
        values[op.result] = _apply(op, [values[value] for value in op.operands])
        for value in op.operands:
            uses[value] -= 1
            if not uses[value]:
                del values[value]
    return [values[value] for value in end.operands]
