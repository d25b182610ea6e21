"""Symbolic sizes such as `2*h + 1`: parsing, evaluating, and solving for their variables."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from callmodule import limits
from callmodule.errors import ArgumentError, CallModuleError

Dim: TypeAlias = int | str
UNKNOWN = "?"
"""A size that varies and has no name."""


class _Apply(NamedTuple):
    function: str
    left: "_Expression"
    right: "_Expression"


class _Sum(NamedTuple):
    terms: tuple["_Expression", ...]


_Expression: TypeAlias = int | str | _Apply | _Sum
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "*": operator.mul,
    "^": operator.pow,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}
_NUMBER = r"[0-9](?:_?[0-9])*"
_RELATIONS = {"==": operator.eq, ">=": operator.ge, "<=": operator.le}


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > limits.EXPRESSION_LENGTH:
            raise self.error(f"it is longer than the limit of {limits.EXPRESSION_LENGTH} characters")
        self.tokens = ["", *reversed(re.findall(rf"{_NUMBER}|[^\s+\-*^(),]+|\S", text.replace("\\\n", " ")))]

    def error(self, why: str) -> CallModuleError:
        return CallModuleError(f"cannot read the dimension expression {self.text[:80]!r}: {why}")

    def accept(self, token: str) -> bool:
        found = self.tokens[-1] == token
        if found:
            self.tokens.pop()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected {token or 'the end'!r} but found {self.tokens[-1] or 'the end'!r}")

    def sum(self, depth: int) -> _Expression:
        terms = [self.signed(depth)]
        while self.tokens[-1] in ("+", "-"):
            terms.append(self.signed(depth))
        return _Sum(tuple(terms))

    def signed(self, depth: int) -> _Expression:
        if self.accept("-"):
            return _Apply("*", -1, self.product(depth))
        self.accept("+")
        return self.product(depth)

    def product(self, depth: int) -> _Expression:
        if depth > limits.EXPRESSION_DEPTH:
            raise self.error(f"it nests deeper than the limit of {limits.EXPRESSION_DEPTH}")
        factor = self.atom(depth)
        if self.accept("^"):
            exponent = self.atom(depth)
            if not isinstance(exponent, int) or not 0 <= exponent <= limits.EXPONENT:
                raise self.error(f"an exponent must be a number up to {limits.EXPONENT}")
            factor = _Apply("^", factor, exponent)
        return _Apply("*", factor, self.product(depth + 1)) if self.accept("*") else factor

    def atom(self, depth: int) -> _Expression:
        if self.accept("("):
            inner = self.sum(depth + 1)
            self.accept(",")
            self.expect(")")
            return inner
        if self.accept("-"):
            # As in JAX, the sign belongs to a number, so `b + -2^2` is `b + 4`.
            if re.fullmatch(_NUMBER, self.tokens[-1]):
                return -int(self.tokens.pop())
            return _Apply("*", -1, self.product(depth + 1))
        token = self.tokens[-1]
        is_number = re.fullmatch(_NUMBER, token)
        if not token.isidentifier() and not is_number:
            raise self.error(f"expected a number or a name but found {token or 'the end'!r}")
        self.tokens.pop()
        if is_number:
            return int(token)
        if token not in (*_FUNCTIONS, "non_negative") or not self.accept("("):
            return token
        left = self.sum(depth + 1)
        if token == "non_negative":  # How JAX 0.4.22 spells max(x, 0).
            self.expect(")")
            return _Apply("max", left, 0)
        self.expect(",")
        right = self.sum(depth + 1)
        self.expect(")")
        return _Apply(token, left, right)


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> _Expression:
    parser = _Parser(text)
    expression = parser.sum(0)
    parser.accept(",")  # JAX reads each side of a constraint as a shape with one size.
    parser.expect("")
    return expression


def _value(expression: _Expression, values: Mapping[str, int]) -> int:
    if isinstance(expression, int):
        return expression
    if isinstance(expression, str):
        return values[expression]
    if isinstance(expression, _Sum):
        return sum(_value(term, values) for term in expression.terms)
    result = _FUNCTIONS[expression.function](_value(expression.left, values), _value(expression.right, values))
    if abs(result) > limits.DIMENSION:
        raise OverflowError("it does not fit 64 bits")
    return result


def _names(expression: _Expression) -> frozenset[str]:
    if isinstance(expression, int):
        return frozenset()
    if isinstance(expression, str):
        return frozenset([expression])
    return frozenset().union(*map(_names, expression.terms if isinstance(expression, _Sum) else expression[1:]))


def _is_linear(expression: _Expression, name: str) -> bool:
    if isinstance(expression, _Sum):
        return all(_is_linear(term, name) for term in expression.terms)
    if not isinstance(expression, _Apply) or name not in _names(expression):
        return True
    sides = [side for side in (expression.left, expression.right) if name in _names(side)]
    return expression.function == "*" and len(sides) == 1 and _is_linear(sides[0], name)


def read(text: str) -> Dim:
    """The size that `text` spells: a number, or the text itself once it is known to parse."""
    if variables(text):
        return text.strip()
    size = evaluate(text, {})
    if not 0 <= size <= limits.DIMENSION:
        raise CallModuleError(f"{text[:80]} is not a possible size")
    return size


def variables(dim: Dim) -> frozenset[str]:
    return frozenset() if isinstance(dim, int) or dim == UNKNOWN else _names(_parse(dim))


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    """The size for these values of the variables. `values["?"]` gives the sizes that have no name."""
    try:
        return dim if isinstance(dim, int) else values[dim] if dim == UNKNOWN else _value(_parse(dim), values)
    except KeyError as missing:
        raise ArgumentError(f"no value was given for the dimension {missing}") from None
    except ArithmeticError as error:
        raise ArgumentError(f"the size {dim} has no value for {dict(values)}: {error}") from None


def holds(constraint: str, values: Mapping[str, int]) -> bool:
    """Whether a constraint such as `mod(b, 2) == 0` is true for these values."""
    left, relation, right = _sides(constraint)
    try:
        return bool(_RELATIONS[relation](evaluate(left, values), evaluate(right, values)))
    except ArgumentError:
        return False


def constrained(constraint: str) -> frozenset[str]:
    left, _, right = _sides(constraint)
    return variables(left) | variables(right)


def numbers(constraint: str) -> set[int]:
    """The magnitudes of the constant parts of a constraint, which is where it may put a bound."""
    left, _, right = _sides(constraint)
    found, pending = set(), [_parse(left), _parse(right)]
    while pending:
        part = pending.pop()
        if not _names(part):
            with contextlib.suppress(ArithmeticError):
                found.add(abs(_value(part, {})))
        elif not isinstance(part, int | str):
            pending += part.terms if isinstance(part, _Sum) else part[1:]
    return found


@functools.lru_cache(maxsize=1024)
def _sides(constraint: str) -> list[str]:
    parts = re.split(r"(==|>=|<=)", constraint)
    if len(parts) != 3:
        raise CallModuleError(f"a constraint compares two sizes with ==, >= or <=, unlike {constraint[:80]!r}")
    return parts


def solve(equations: Sequence[tuple[str, str, int]]) -> dict[str, int]:
    """Values for the variables of (place, expression, actual size) triples, or an error that names the place."""
    values: dict[str, int] = {}
    pending = list(equations)
    while pending:
        stuck = [equation for equation in pending if not _settle(*equation, values)]
        if len(stuck) == len(pending):
            break
        pending = stuck
    return values


def _settle(place: str, dim: str, size: int, values: dict[str, int]) -> bool:
    unknown = variables(dim) - values.keys()
    if not unknown:
        if (expected := evaluate(dim, values)) != size:
            raise ArgumentError(f"{place} is {size}, but its size '{dim}' is {expected} by the other dimensions")
        return True
    name = min(unknown)
    if len(unknown) > 1 or not _is_linear(_parse(dim), name):
        return False
    offset = evaluate(dim, values | {name: 0})
    slope = evaluate(dim, values | {name: 1}) - offset
    if slope == 0:
        return False
    value, remainder = divmod(size - offset, slope)
    if remainder or value < 1:
        raise ArgumentError(f"{place} is {size}, which is not '{dim}' for any whole '{name}' >= 1")
    values[name] = value
    return True
