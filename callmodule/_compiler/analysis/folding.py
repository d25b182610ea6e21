"""Following a module's arithmetic on small integer tensors, in the algebra of sizes.

Each element is a `Size`. A number is exact. Any other size equals its element only up to the wrapping of the element's
type. What has no formula becomes an opaque size, which still tells which variables it depends on.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from callmodule import _ir as ir
from callmodule._core import dtypes, sizes
from callmodule._core.sizes import Size
from callmodule._ir import evaluating

Elements: TypeAlias = tuple[Size, ...]
"""A tensor's elements, flat."""
Formula: TypeAlias = Callable[[ir.Op, str, Sequence[Size]], Size | None]
"""It gives one element of an elementwise op's result, or None."""
_opaque_names = itertools.count()


_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "subtract": operator.sub,
}


def opaque(operands: Sequence[Size] = ()) -> Size:
    """A new size that equals no other, and depends on what `operands` depend on."""
    names = sorted({name for operand in operands for name in operand.variables})
    return sizes.applied(f"#{next(_opaque_names)}", *map(sizes.variable, names))


def is_short(value: ir.Value) -> bool:
    count = ir.element_count(value.type)
    return count is not None and count <= evaluating.SHORT


def is_followed(op: ir.Op) -> bool:
    """Whether the op gives one short tensor of integers or booleans."""
    if len(op.results) != 1 or not is_short(op.result):
        return False
    dtype = dtypes.find(str(op.result.type.element_type))
    return dtype is not None and (dtype.kind == "b" or dtypes.is_integer(dtype))


def fold(op: ir.Op, operands: Sequence[Elements], formula: Formula | None = None) -> Elements | None:
    """The result of an op that `is_followed`, given its operands' elements. None for an op that has no rule here.

    `formula` is asked first for an element that is not a plain number.
    """
    name, count = op.name.removeprefix("stablehlo."), ir.element_count(op.result.type) or 0
    if name == "constant":
        numbers = ir.small_integers(op.result)
        return None if numbers is None else tuple(map(sizes.constant, numbers))
    if name == "reshape" or (name == "concatenate" and ir.integer(op, "dimension") == 0):
        return tuple(itertools.chain(*operands))
    if name in ("slice", "gather") and op.operands[0].type.rank == 1:
        return _picked(op, operands)
    if name == "broadcast_in_dim" and len(operands[0]) == 1:
        return operands[0] * count
    if name in ir.ELEMENTWISE and name != "map":
        columns = zip(*(part if len(part) == count else part * count for part in operands), strict=True)
        return tuple(_element(op, name, column, formula) for column in columns)
    return None


def fold_constant(op: ir.Op, known: Mapping[ir.Value, Elements]) -> Elements | None:
    """The op's result, if its operands are among the `known` constants and it folds to plain numbers."""
    if not all(value in known for value in op.operands) or not is_followed(op):
        return None
    result = fold(op, [known[value] for value in op.operands])
    return result if result is not None and all(size.number is not None for size in result) else None


def _picked(op: ir.Op, operands: Sequence[Elements]) -> Elements | None:
    """Some of the elements of a vector, as when JAX looks up the bounds of an index in a shape."""
    vector = operands[0]
    if op.name == "stablehlo.slice":
        start, limit, stride = (ir.integers(op, name)[0] for name in ("start_indices", "limit_indices", "strides"))
        return vector[start:limit:stride]
    places = [size.number for size in operands[1] if size.number is not None and 0 <= size.number < len(vector)]
    is_plain = ir.integers(op, "slice_sizes") == [1] and not ir.gather_numbers(op).operand_batching_dims
    is_known = len(places) == len(operands[1]) == ir.element_count(op.result.type)
    return tuple(vector[place] for place in places) if is_plain and is_known else None


def _element(op: ir.Op, name: str, operands: Sequence[Size], formula: Formula | None) -> Size:
    if name == "select" and operands[0].number is not None:
        return operands[1] if operands[0].number else operands[2]
    numbers = [size.number for size in operands if size.number is not None]
    try:
        if len(numbers) == len(operands):
            result = _on_numbers(op, numbers)
        else:
            result = (formula(op, name, operands) if formula else None) or _on_sizes(op, name, operands)
    except ArithmeticError:
        result = None
    return opaque(operands) if result is None else result


def _on_numbers(op: ir.Op, numbers: Sequence[int]) -> Size | None:
    if not evaluating.can_fold(op.result):
        return None
    arrays = [np.array(number, ir.dtype_of(value.type)) for number, value in zip(numbers, op.operands, strict=True)]
    return None if (result := evaluating.exact(op, arrays)) is None else sizes.constant(int(result))


def _on_sizes(op: ir.Op, name: str, operands: Sequence[Size]) -> Size | None:
    first, last = operands[0], operands[-1]
    if name in ("clamp", "maximum", "minimum") and first == last:
        return first
    # A real size could wrap around in a narrower type.
    if (target := str(op.result.type.element_type)) not in ("i32", "i64"):
        return None
    if name == "convert":
        # Narrowing only wraps. Widening would expose an earlier wrap, unless the value is a variable, which fits.
        is_variable = any(first == sizes.variable(variable) for variable in first.variables)
        return first if str(op.operands[0].type.element_type) in (target, "i64") or is_variable else None
    result = _ON_SIZES[name](first, last) if name in _ON_SIZES else None
    is_modest = result is not None and result.parts <= 64 and all(abs(n) < 2**31 for n in result.coefficients())
    return result if is_modest else None
