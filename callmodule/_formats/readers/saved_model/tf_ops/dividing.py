"""Quotients and remainders."""

from callmodule import _ir as ir
from callmodule._core import dtypes
from callmodule._formats.readers.saved_model.tf_ops.node import Lowering, Node, apply, compare, divide
from callmodule._ir import sized
from callmodule._ir.evaluating import known

_BY_ZERO = "TensorFlow divides no integer by zero"


def _is_integer(value: ir.Value) -> bool:
    return dtypes.is_integer(ir.dtype_of(value.type))


def _checked(divisor: ir.Value) -> ir.Value:
    if not _is_integer(divisor):
        return divisor
    if (numbers := known(divisor)) is None and not divisor.type.rank:
        sized.require_of_sizes(compare("NE", divisor, 0), _BY_ZERO)
    elif numbers is not None and not numbers.all():
        raise ValueError(_BY_ZERO)
    return divisor


def _quotient(node: Node, left: ir.Value, right: ir.Value) -> ir.Value:
    return divide(left, _checked(right))


def _remainder(node: Node, left: ir.Value, right: ir.Value) -> ir.Value:
    return apply("remainder", left, _checked(right))


def _is_rounded_up(left: ir.Value, right: ir.Value, rest: ir.Value) -> ir.Value:
    """Whether rounding the quotient towards zero makes it larger."""
    return apply("and", compare("NE", apply("sign", left), apply("sign", right)), compare("NE", rest, 0))


def _floor_divide(node: Node, left: ir.Value, right: ir.Value) -> ir.Value:
    quotient = _quotient(node, left, right)
    if not _is_integer(left):
        return apply("floor", quotient)
    if ir.dtype_of(left.type).kind == "u" or sized.are_not_negative(left, right):
        return quotient
    is_too_large = _is_rounded_up(left, right, apply("remainder", left, right))
    return apply("select", is_too_large, apply("subtract", quotient, 1), quotient)


def _floor_mod(node: Node, left: ir.Value, right: ir.Value) -> ir.Value:
    rest = _remainder(node, left, right)
    if ir.dtype_of(left.type).kind == "u" or sized.are_not_negative(left, right):
        return rest
    return apply("select", _is_rounded_up(left, right, rest), apply("add", rest, right), rest)


def _truncate_divide(node: Node, left: ir.Value, right: ir.Value) -> ir.Value:
    quotient = _quotient(node, left, right)
    if _is_integer(left):
        return quotient
    return apply("select", compare("LT", quotient, 0), apply("ceil", quotient), apply("floor", quotient))


TABLE: dict[str, Lowering] = {
    **dict.fromkeys(("Div", "RealDiv"), _quotient),
    **dict.fromkeys(("Mod", "TruncateMod"), _remainder),
    "DivNoNan": lambda _, x, y: apply("select", compare("EQ", y, 0), 0, divide(x, y)),
    "FloorDiv": _floor_divide,
    "FloorMod": _floor_mod,
    "TruncateDiv": _truncate_divide,
}
