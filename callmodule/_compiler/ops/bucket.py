"""Sizes in one bucket: how much room each needs, and its true value when the module runs."""

from collections.abc import Mapping, Sequence

from callmodule import _ir as ir
from callmodule._core.sizes import Factor, Size, constant
from callmodule._core.spans import Span, Spans
from callmodule._ir import array_ops as ops
from callmodule._ir.sized import INDEX


class Bucket:
    def __init__(self, variables: Mapping[str, Span], true_sizes: Mapping[str, ir.Value], anchor: ir.Op) -> None:
        """True sizes are computed before `anchor`, from where every op can use them."""
        self.span = Spans(variables).of
        self._variables, self._true_sizes, self._anchor = variables, true_sizes, anchor
        self._values: dict[Size, ir.Value] = {}

    def varies(self, size: Size) -> bool:
        least, most = self.span(size)
        return least != most

    def equal(self, left: Size, right: Size) -> bool:
        return left == right or (self.span(left) == self.span(right) and self.span(left - right) == (0, 0))

    def room(self, size: Size) -> int:
        return max(self.span(size).most, self.varies(size))

    def rooms(self, shape: Sequence[Size]) -> list[int]:
        return list(map(self.room, shape))

    def fixed(self, size: Size) -> int:
        """A size that the analysis has kept exact."""
        if self.varies(size):
            raise ir.ModuleError("a size that cannot be masked varies in the bucket")
        return self.span(size).most

    def true(self, size: Size) -> ir.Value:
        """A scalar."""
        if size not in self._values:
            with ir.before(self._anchor):
                self._values[size] = self._sum(size) if self.varies(size) else index(self.fixed(size))
        return self._values[size]

    def _sum(self, size: Size) -> ir.Value:
        if len(size.terms) > 1:
            return ops.fold("add", [self.true(Size([term])) for term in size.terms])
        ((product, coefficient),) = size.terms
        if len(product) == 1 and coefficient == 1:
            return self._factor(product[0])
        factors = [Size([((factor,), 1)]) for factor in product] + [constant(coefficient)] * (coefficient != 1)
        return ops.fold("multiply", list(map(self.true, factors)))

    def _factor(self, factor: Factor) -> ir.Value:
        if factor.is_variable:
            return self._true_sizes[factor.name]
        left, right = map(self.true, factor.operands)
        if factor.name not in ("floordiv", "mod"):
            return ops.apply(
                {"max": "maximum", "min": "minimum", "*": "multiply", "^": "power"}[factor.name], left, right
            )
        rest = ops.apply("remainder", left, right)
        if min(self.span(operand).least for operand in factor.operands) < 0:
            # The remainder of a floor division has the divisor's sign.
            rest = ops.apply("remainder", ops.apply("add", rest, right), right)
        return rest if factor.name == "mod" else ops.apply("divide", ops.apply("subtract", left, rest), right)


def index(number: int) -> ir.Value:
    return ir.scalar(number, INDEX)
