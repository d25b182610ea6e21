"""Sizes as exporters spell them, such as `2*h + 1`: parsing them into the algebra, and solving for their variables."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from callmodule._core import limits, sizes
from callmodule._core.sizes import Constraint, Size
from callmodule.errors import ArgumentError, CallModuleError

Dim: TypeAlias = int | str
"""A size in a signature: a number, an expression, or UNKNOWN."""
UNKNOWN = "?"
"""A size that varies and has no name."""
_NUMBER = r"[0-9](?:_?[0-9])*"


class _Parser:
    """It accepts all that JAX's parser does, and parentheses."""

    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > limits.EXPRESSION_LENGTH:
            raise self.error(f"it is longer than the limit of {limits.EXPRESSION_LENGTH} characters")
        tokens = re.findall(rf"{_NUMBER}|[^\s+\-*^(),]+|\S", text.replace("\\\n", " "))
        self.tokens = ["", *reversed(tokens)]

    def error(self, why: object) -> CallModuleError:
        return CallModuleError(f"cannot read the dimension expression {self.text[:80]!r}: {why}")

    def accept(self, token: str) -> bool:
        found = self.tokens[-1] == token
        if found:
            self.tokens.pop()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected {token or 'the end'!r} but found {self.tokens[-1] or 'the end'!r}")

    def sum(self, depth: int) -> Size:
        terms = [self.signed(depth)]
        while self.tokens[-1] in ("+", "-"):
            terms.append(self.signed(depth))
        return Size(term for size in terms for term in size.terms)

    def signed(self, depth: int) -> Size:
        if self.accept("-"):
            return -self.product(depth)
        self.accept("+")
        return self.product(depth)

    def product(self, depth: int) -> Size:
        if depth > limits.EXPRESSION_DEPTH:
            raise self.error(f"it nests deeper than the limit of {limits.EXPRESSION_DEPTH}")
        factor = self.atom(depth)
        if self.accept("^"):
            exponent = self.atom(depth).number
            if exponent is None or not 0 <= exponent <= limits.EXPONENT:
                raise self.error(f"an exponent must be a number up to {limits.EXPONENT}")
            factor = factor**exponent
        return factor * self.product(depth + 1) if self.accept("*") else factor

    def atom(self, depth: int) -> Size:
        if self.accept("("):
            inner = self.sum(depth + 1)
            self.accept(",")
            self.expect(")")
            return inner
        if self.accept("-"):
            # As in JAX, the sign belongs to a number, so `b + -2^2` is `b + 4`.
            is_number = re.fullmatch(_NUMBER, self.tokens[-1])
            return -(self.atom(depth) if is_number else self.product(depth + 1))
        if re.fullmatch(_NUMBER, self.tokens[-1]):
            return sizes.constant(int(self.tokens.pop()))
        if not self.tokens[-1].isidentifier():
            raise self.error(f"expected a number or a name but found {self.tokens[-1] or 'the end'!r}")
        name = self.tokens.pop()
        if name in (*sizes.FUNCTIONS, "non_negative") and self.accept("("):
            return self.call(name, depth + 1)
        return sizes.variable(name)

    def call(self, name: str, depth: int) -> Size:
        left = self.sum(depth)
        if name == "non_negative":  # How JAX 0.4.22 spells max(x, 0).
            name, right = "max", sizes.ZERO
        else:
            self.expect(",")
            right = self.sum(depth)
        self.expect(")")
        return sizes.applied(name, left, right)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Size:
    parser = _Parser(text)
    try:
        size = parser.sum(0)
    except ArithmeticError as error:
        raise parser.error(error) from None
    parser.accept(",")  # JAX reads each side of a constraint as a shape with one size.
    parser.expect("")
    return size


def constraint(text: str) -> Constraint:
    """From text such as `mod(b, 2) == 0`."""
    parts = re.split(r"(==|>=|<=)", text)
    if len(parts) != 3:
        raise CallModuleError(f"a constraint compares two sizes with ==, >= or <=, unlike {text[:80]!r}")
    left, relation, right = parts
    larger, smaller = (right, left) if relation == "<=" else (left, right)
    return Constraint(parse(larger), parse(smaller), relation == "==", text)


def read(text: str) -> Dim:
    """The size that `text` spells: a number, or the text itself once it is known to parse."""
    number = parse(text).number
    if number is None:
        return text.strip()
    if not 0 <= number <= limits.DIMENSION:
        raise CallModuleError(f"{text[:80]} is not a possible size")
    return number


def variables(dim: Dim) -> frozenset[str]:
    return frozenset() if isinstance(dim, int) or dim == UNKNOWN else parse(dim).variables


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    """The size for these values of the variables. `values["?"]` gives the sizes that have no name."""
    if isinstance(dim, int):
        return dim
    return _evaluate(sizes.variable(dim) if dim == UNKNOWN else parse(dim), dim, values)


def _evaluate(size: Size, text: str, values: Mapping[str, int]) -> int:
    try:
        return size.evaluate(values)
    except KeyError as missing:
        raise ArgumentError(f"no value was given for the dimension {missing}") from None
    except ArithmeticError as error:
        raise ArgumentError(f"the size {text} has no value for {dict(values)}: {error}") from None


class Equation(NamedTuple):
    """An axis of an argument, with the size that the signature gives it and the size that it has."""

    place: str
    dim: str
    actual: int


def solve(equations: Sequence[Equation], least: int = 1) -> dict[str, int]:
    """The values of the variables that the equations decide. A contradiction is an error that names its place."""
    values: dict[str, int] = {}
    pending = list(equations)
    while pending:
        stuck = [equation for equation in pending if not _settle(*equation, values, least)]
        if len(stuck) == len(pending):
            break
        pending = stuck
    return values


def _settle(place: str, dim: str, actual: int, values: dict[str, int], least: int) -> bool:
    """Check the equation, or solve it for its one unknown variable. False if neither can be done yet."""
    unknown = variables(dim) - values.keys()
    if not unknown:
        if (expected := evaluate(dim, values)) != actual:
            raise ArgumentError(f"{place} is {actual}, but its size '{dim}' is {expected} by the other dimensions")
        return True
    name = min(unknown)
    if len(unknown) > 1 or (linear := parse(dim).as_linear(name)) is None:
        return False
    slope, offset = (_evaluate(part, dim, values) for part in linear)
    if slope == 0:
        return False
    value, remainder = divmod(actual - offset, slope)
    if remainder or value < least:
        raise ArgumentError(f"{place} is {actual}, which is not '{dim}' for any whole '{name}' >= {least}")
    values[name] = value
    return True
