"""The algebra of sizes: polynomials over dimension variables, in a normal form, and constraints between them.

Two sizes that are spelled differently, such as `2*h + h` and `h*3`, are equal here. `dims.py` has the spelling.
"""

import collections
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from callmodule._core import limits

FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}
OPERATIONS = FUNCTIONS | {"*": operator.mul, "^": operator.pow}
"""With the products and powers that are not multiplied out."""
_MOST_EXPANDED = 1024
"""A product with more parts than this is not multiplied out, since repeating that takes exponential room."""


class Factor(NamedTuple):
    """A variable, or a function of other sizes that the algebra does not look into."""

    is_variable: bool
    name: str
    operands: tuple["Size", ...] = ()


Product: TypeAlias = tuple[Factor, ...]


class Size:
    """A sum of products of factors, each with a whole coefficient. It is immutable."""

    __slots__ = ("parts", "terms", "variables")

    def __init__(self, terms: Iterable[tuple[Product, int]]) -> None:
        coefficients: collections.Counter[Product] = collections.Counter()
        for product, coefficient in terms:
            coefficients[tuple(sorted(product))] += coefficient
        self.terms = tuple(sorted(term for term in coefficients.items() if term[1]))
        factors = [factor for product, _ in self.terms for factor in product]
        operands = [operand for factor in factors for operand in factor.operands]
        own = frozenset(factor.name for factor in factors if factor.is_variable)
        self.variables: frozenset[str] = own.union(*(operand.variables for operand in operands))
        self.parts: int = len(self.terms) + len(factors) + sum(operand.parts for operand in operands)
        """A measure of how large the expression is."""

    @property
    def number(self) -> int | None:
        """The value, if the size is a plain number."""
        if any(product for product, _ in self.terms):
            return None
        return self.terms[0][1] if self.terms else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __lt__(self, other: "Size") -> bool:
        """An arbitrary order, for the normal form. It says nothing of the values."""
        return self.terms < other.terms

    def __add__(self, other: "Size") -> "Size":
        return Size(self.terms + other.terms)

    def __neg__(self) -> "Size":
        return Size((product, -coefficient) for product, coefficient in self.terms)

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __mul__(self, other: "Size") -> "Size":
        if self.parts * other.parts > _MOST_EXPANDED:
            return applied("*", self, other)
        return Size((left + right, _fitting(a * b)) for left, a in self.terms for right, b in other.terms)

    def __pow__(self, exponent: int) -> "Size":
        if self.parts > 2:
            return applied("^", self, constant(exponent))
        return math.prod([self] * exponent, start=ONE)

    def evaluate(self, values: Mapping[str, int]) -> int:
        """Raises KeyError for a variable with no value, and ArithmeticError for an overflow or a division by 0."""
        total = 0
        for product, coefficient in self.terms:
            for factor in product:
                coefficient = _fitting(coefficient * _evaluate(factor, values))
            total += coefficient
        return total

    def as_linear(self, name: str) -> tuple["Size", "Size"] | None:
        """The slope and the offset, neither of which has the variable `name`. None if the size is not linear in it."""
        slope, offset, factor = [], [], Factor(True, name)
        for product, coefficient in self.terms:
            if factor in product:
                at = product.index(factor)
                slope.append((product[:at] + product[at + 1 :], coefficient))
            else:
                offset.append((product, coefficient))
        parts = Size(slope), Size(offset)
        return None if any(name in part.variables for part in parts) else parts

    def coefficients(self) -> set[int]:
        """Each coefficient and constant term, also inside functions."""
        inner = (size.coefficients() for product, _ in self.terms for factor in product for size in factor.operands)
        return {coefficient for _, coefficient in self.terms}.union(*inner)


def constant(number: int) -> Size:
    return Size([((), number)])


def variable(name: str) -> Size:
    return Size([((Factor(True, name),), 1)])


def applied(function: str, *operands: Size) -> Size:
    """A function of sizes. One that is not among FUNCTIONS is opaque: it equals itself, and cannot be evaluated."""
    if function in ("max", "min") and operands[0] == operands[1]:
        return operands[0]
    size = Size([((Factor(False, function, operands),), 1)])
    is_known = function in FUNCTIONS and all(operand.number is not None for operand in operands)
    return constant(size.evaluate({})) if is_known else size


def _evaluate(factor: Factor, values: Mapping[str, int]) -> int:
    if factor.is_variable:
        return values[factor.name]
    return OPERATIONS[factor.name](*(operand.evaluate(values) for operand in factor.operands))


def _fitting(number: int) -> int:
    if abs(number) > limits.DIMENSION:
        raise OverflowError("it does not fit 64 bits")
    return number


ZERO, ONE = constant(0), constant(1)


class Constraint(NamedTuple):
    """`larger >= smaller`, or `larger == smaller`."""

    larger: Size
    smaller: Size
    is_equality: bool
    text: str
    """As its author wrote it, for messages."""

    @property
    def variables(self) -> frozenset[str]:
        return self.larger.variables | self.smaller.variables

    def holds(self, values: Mapping[str, int]) -> bool:
        """False too if a side has no value."""
        try:
            difference = self.larger.evaluate(values) - self.smaller.evaluate(values)
        except (KeyError, ArithmeticError):
            return False
        return difference == 0 if self.is_equality else difference >= 0

    def __str__(self) -> str:
        return self.text


def none_broken(constraints: Iterable[Constraint], values: Mapping[str, int]) -> bool:
    """Whether all the constraints hold whose variables have values."""
    return all(rule.holds(values) for rule in constraints if rule.variables <= values.keys())
