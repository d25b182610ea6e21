"""What the row analysis knows of one value, as it follows one dimension variable."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from callmodule import ir

ROWS = "#rows"
"""The symbol for the variable that is followed."""
OPAQUE = "#value"
"""The start of the symbol for a free integer that may hold anything. Any other symbol is the size of an axis."""


class Term(NamedTuple):
    """An integer that is a product: a number, times some symbols.

    With no symbols it is exact. With symbols, a value equals it only up to the wrapping of the value's type.
    """

    factor: int
    symbols: tuple[str, ...] = ()

    def times(self, other: "Term") -> "Term":
        factor = self.factor * other.factor
        return Term(factor, tuple(sorted(self.symbols + other.symbols)) if factor else ())


Element: TypeAlias = Term | None
"""None for an integer that depends on the number of rows in some other way."""


class Free(NamedTuple):
    """Neither its shape nor its values depend on the rows or on their number."""

    is_free: bool = True


class Rows(NamedTuple):
    """Axis `axis` is equal runs of elements, one for each row, and each run depends on its own row alone.

    No other axis depends on the number of rows, and no value depends on that number or on the row's position.
    """

    axis: int
    size: Term


class Sizes(NamedTuple):
    """A few integers that do not depend on what the rows hold, but perhaps on their number. They are flat."""

    elements: tuple[Element, ...]


class Mixed(NamedTuple):
    """Anything else. `why` names the first op at which the proof failed."""

    why: str


Fact: TypeAlias = Free | Rows | Sizes | Mixed
ZERO, ONE = Term(0), Term(1)


class Unproven(Exception):
    """An op's results cannot be shown to keep the rows apart."""


def counts_rows(element: Element) -> bool:
    return element is None or ROWS in element.symbols


def is_free(fact: Fact) -> bool:
    return isinstance(fact, Free) or (isinstance(fact, Sizes) and not any(map(counts_rows, fact.elements)))


def require(condition: object, why: str = "mixes rows") -> None:
    if not condition:
        raise Unproven(why)


def combine(op: ir.Op, operands: Sequence[Element], unknown: Term) -> Element:
    """One element of an elementwise op on sizes. `unknown` is a fresh symbol, for a free result with no formula."""
    name = op.name.removeprefix("stablehlo.")
    first, last = operands[0], operands[-1]
    numbers = [term.factor for term in operands if term is not None and not term.symbols]
    is_constant = len(numbers) == len(operands)
    if name == "select" and first is not None and not first.symbols:
        return operands[1] if first.factor else last
    if name == "convert" and first is not None and (converted := _converted(op, first)) is not None:
        return converted
    if name == "clamp" and first is not None and first == last:
        return first
    if name == "compare" and is_constant:
        return Term(int(getattr(operator, ir.comparison(op).lower())(*numbers)))
    if str(op.result.type.element_type) in ("i32", "i64") and first is not None and last is not None:
        result = _arithmetic(name, first, last, numbers if is_constant else None)
        if result is not None and abs(result.factor) < 2**31:
            return result
    return None if any(map(counts_rows, operands)) else unknown


def _converted(op: ir.Op, term: Term) -> Term | None:
    """None unless the conversion is known to keep the term."""
    source, target = (str(value.type.element_type) for value in (op.operands[0], op.result))
    if target not in ("i32", "i64"):
        return None
    if not term.symbols:
        half = 2 ** (int(target[1:]) - 1)
        return Term((term.factor + half) % (2 * half) - half)
    # Narrowing only wraps. Widening would expose an earlier wrap, unless the value is a real size, which fits.
    is_size = term.factor == 1 and len(term.symbols) == 1 and not term.symbols[0].startswith(OPAQUE)
    return term if source in (target, "i64") or is_size else None


def _arithmetic(name: str, first: Term, last: Term, numbers: list[int] | None) -> Term | None:
    if name == "multiply":
        return first.times(last)
    if name in ("add", "subtract") and (first.symbols == last.symbols or ZERO in (first, last)):
        return ONE.times(
            Term(first.factor + (last.factor if name == "add" else -last.factor), first.symbols or last.symbols)
        )
    if name in ("maximum", "minimum") and (numbers or first == last):
        return max(first, last) if name == "maximum" else min(first, last)
    if name == "clamp" and numbers:
        return Term(min(max(numbers[1], numbers[0]), numbers[2]))
    return None
