"""Running the weights' recipe with NumPy. Compiling it would take longer than running it does."""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from callmodule import _ir as ir
from callmodule._core.dtypes import Array

_TYPES = {"f32", "i8", "bf16"}
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "add": np.add,
    "divide": np.divide,
    "multiply": np.multiply,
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


def _slice(op: ir.Op, array: Array) -> Array:
    bounds = (ir.integers(op, name) for name in ("start_indices", "limit_indices", "strides"))
    return array[tuple(map(slice, *bounds))]


_OTHERS: dict[str, Callable[..., Array]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda op, *arrays: np.concatenate(arrays, ir.integer(op, "dimension")),
    "constant": ir.array_of,
    "convert": _convert,
    "dot_general": lambda op, left, right: np.einsum("ik,kj->ij", left, right),
    "reduce": lambda op, array, start: array.max(tuple(ir.integers(op, "dimensions")), initial=start),
    "reshape": lambda op, array: array.reshape(op.result.type.shape),
    "reverse": lambda op, array: np.flip(array, tuple(ir.integers(op, "dimensions"))),
    "slice": _slice,
    "transpose": lambda op, array: array.transpose(ir.integers(op, "permutation")),
}


def can_evaluate(module: ir.Module) -> bool:
    return all(map(_is_known, ir.ops(ir.body(ir.main(module)))[:-1]))


def _is_known(op: ir.Op) -> bool:
    name, types = op.name.removeprefix("stablehlo."), {str(v.type.element_type) for v in (*op.operands, *op.results)}
    if name == "dot_general":
        is_matrices = [value.type.rank for value in op.operands] == [2, 2] and ir.dot_numbers(op) == ([], [], [1], [0])
        return (
            types == {"f32"} and is_matrices and op.operands[0].type.shape[1] <= 16 and "algorithm" not in op.attributes
        )
    if name in ("constant", "reduce", *_ARITHMETIC):
        return types == {"f32"} and (name != "reduce" or ir.reducer_name(op) == "maximum")
    return name in _OTHERS and types <= _TYPES


def evaluate(module: ir.Module, arguments: Sequence[Array]) -> list[Array]:
    """The results of a module that `can_evaluate`. They may be views of the arguments or of the module."""
    block = ir.body(ir.main(module))
    *body, end = ir.ops(block)
    values = dict(zip(block.arguments, arguments, strict=True))
    uses = collections.Counter(value for op in (*body, end) for value in op.operands)
    for op in body:
        name, operands = op.name.removeprefix("stablehlo."), [values[value] for value in op.operands]
        with np.errstate(all="ignore"):
            values[op.result] = np.asarray(
                _ARITHMETIC[name](*operands) if name in _ARITHMETIC else _OTHERS[name](op, *operands)
            )
        for value in op.operands:
            uses[value] -= 1
            if not uses[value]:
                del values[value]
    return [values[value] for value in end.operands]
