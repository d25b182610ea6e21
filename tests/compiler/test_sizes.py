"""The algebra of sizes, and folding a module's integers with it."""

import itertools

import numpy as np
import pytest

from callmodule import _ir as ir
from callmodule._compiler.analysis import folding
from callmodule._core import dims, dtypes, sizes
from callmodule._ir import parsing
from callmodule._xla import mlir


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("2*h + h", "h*3"),
        ("(a + b)*(a - b)", "a^2 - b*b"),
        ("mod(b + b, 3)", "mod(2*b, 1 + 2)"),
        ("b - b", "min(0, 4)"),
    ],
)
def test_the_spelling_does_not_matter(one, other):
    assert dims.parse(one) == dims.parse(other) != dims.parse(f"{other} + 1")


def test_a_product_that_would_explode_is_not_multiplied_out():
    size = dims.parse("*".join(f"(a{n} + 1)" for n in range(40)))
    assert size.parts < 20_000
    assert size.evaluate({f"a{n}": 1 for n in range(40)}) == 2**40


BINARY = ["add", "subtract", "multiply", "divide", "remainder", "maximum", "minimum", "and", "or", "xor"]


@pytest.mark.parametrize("element", ["i8", "ui8", "i32", "ui32", "i64"])
@pytest.mark.parametrize("name", [*BINARY, "negate", "not", "convert"])
def test_constants_fold_as_the_reference_interpreter_computes_them(name, element):
    low, high = dtypes.integer_range(dtypes.from_mlir(element))
    left, right = zip(*itertools.product([low, low + 7, 0, 5, high], [low + 3, 1, 7, high]), strict=True)
    given, result = f"tensor<20x{element}>", f"tensor<20x{'i16' if name == 'convert' else element}>"
    operands, types = ("%a, %b", f"{given}, {given}") if name in BINARY else ("%a", given)
    text = f"""func.func @main() -> {result} {{
      %a = stablehlo.constant dense<{list(left)}> : {given}
      %b = stablehlo.constant dense<{list(right)}> : {given}
      %c = "stablehlo.{name}"({operands}) : ({types}) -> {result}
      return %c : {result}
    }}"""
    with parsing.opened(text.encode()) as module:
        known = {}
        for op in ir.ops(ir.body(ir.main(module)))[:-1]:
            known[op.result] = folded = folding.fold_constant(op, known)
        expected = np.array(memoryview(mlir.interpret(module, [])[0])).tolist()
    assert folded == tuple(map(sizes.constant, expected))
