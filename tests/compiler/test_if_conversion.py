"""Random branchy regions, with StableHLO's interpreter on the unconverted module as the oracle."""

import itertools
import random

import numpy as np
import pytest

import callmodule
from callmodule import _ir as ir
from callmodule._compiler.passes.if_conversion import IfConversion
from callmodule._ir import parsing
from callmodule._xla import mlir

S, V, B = "tensor<i32>", "tensor<6xi32>", "tensor<i1>"
PAIR, SHORT = f"tuple<{S}, {S}>", "tensor<2xi32>"
CHOICE = f"""
  %none = stablehlo.constant dense<-99> : {S}
  %lower = stablehlo.compare LT, %ka, %kb : ({S}, {S}) -> {B}
  %tied = stablehlo.compare EQ, %ka, %kb : ({S}, {S}) -> {B}
  %no_a = stablehlo.compare EQ, %a, %none : ({S}, {S}) -> {B}
  %no_b = stablehlo.compare EQ, %b, %none : ({S}, {S}) -> {B}
  %larger = stablehlo.maximum %a, %b : {S}
  %by_key = stablehlo.select %lower, %b, %a : {B}, {S}
  %by_value = stablehlo.or %no_a, %no_b : {B}
  %is_plain = stablehlo.or %by_value, %tied : {B}
  %out = stablehlo.select %is_plain, %larger, %by_key : {B}, {S}"""
"""It picks the operand with the larger key, and -99 is its identity. So any order of a reduction gives the same."""


class Writer:
    def __init__(self, seed):
        self.random, self.names, self.functions = random.Random(seed), (f"%v{n}_" for n in itertools.count()), []

    def value(self, lines, scope, depth):
        """Appends the ops of a random scalar to `lines`, and gives its name."""
        name, (a, b) = next(self.names), self.random.choices(scope, k=2)
        kind = self.random.choice(["plain", "branch", "branch", "call"] if depth else ["plain", "constant"])
        if kind == "constant":
            lines.append(f"{name} = stablehlo.constant dense<{self.random.randint(-2, 4)}> : {S}")
        elif kind == "plain":
            lines.append(
                f"{name} = stablehlo.{self.random.choice(['add', 'subtract', 'xor', 'minimum'])} {a}, {b} : {S}"
            )
        elif kind == "call":
            inner, function = [], f"@f{name[2:]}"
            result = self.value(inner, ["%p", "%q"], depth - 1)
            self.functions.append(
                f"func.func private {function}(%p: {S}, %q: {S}) -> {S} {{\n"
                + "\n".join([*inner, f"return {result} : {S}", "}"])
            )
            lines.append(f"{name} = func.call {function}({a}, {b}) : ({S}, {S}) -> {S}")
        else:
            self.branch(lines, scope, depth - 1, name, a, b)
        return name

    def branch(self, lines, scope, depth, name, a, b):
        form, count = self.random.choice(["two results", "tuple", "vector"]), self.random.randint(0, 4)
        types = {"two results": f"{S}, {S}", "tuple": S, "vector": SHORT}[form]
        regions = []
        for _ in range(count or 2):
            inner, packed = [], next(self.names)
            first, second = (self.value(inner, scope, depth) for _ in range(2))
            if form == "tuple":
                inner.append(f"{packed}t = stablehlo.tuple {first}, {second} : {PAIR}")
                inner.append(f"{packed} = stablehlo.get_tuple_element {packed}t[1] : ({PAIR}) -> {S}")
            elif form == "vector":
                inner.append(f"{packed} = stablehlo.broadcast_in_dim {first}, dims = [] : ({S}) -> {SHORT}")
            returned = f"{first}, {second}" if form == "two results" else packed
            regions.append("\n".join(["{", *inner, f"stablehlo.return {returned} : {types}", "}"]))
        if not count:
            lines.append(f"{name}c = stablehlo.compare LT, {a}, {b} : ({S}, {S}) -> {B}")
        op, operand, type_ = ("case", a, S) if count else ("if", f"{name}c", B)
        lines.append(
            f'{name}r:{1 + (form == "two results")} = "stablehlo.{op}"({operand}) '
            f"({', '.join(regions)}) : ({type_}) -> ({types})"
        )
        lines += {
            "two results": [f"{name} = stablehlo.subtract {name}r#0, {name}r#1 : {S}"],
            "tuple": [f"{name} = stablehlo.negate {name}r : {S}"],
            "vector": [
                f"{name}s = stablehlo.slice {name}r [1:2] : ({SHORT}) -> tensor<1xi32>",
                f"{name} = stablehlo.reshape {name}s : (tensor<1xi32>) -> {S}",
            ],
        }[form]

    def region(self, owner):
        is_order, is_choice = owner in ("sort", "select_and_scatter"), owner.startswith("reduce")
        lines = []
        self.branch(lines, ["%a", "%b"], 2, "%out", "%a", "%b")
        if is_order or is_choice:  # Both operands go through the same function, or it would be no order.
            self.functions.append(
                f"func.func private @key(%a: {S}, %b: {S}) -> {S} {{\n" + "\n".join([*lines, f"return %out : {S}", "}"])
            )
            lines = [f"%k{n} = func.call @key(%{n}, %{n}) : ({S}, {S}) -> {S}" for n in "ab"]
            lines.append(CHOICE if is_choice else f"%out = stablehlo.compare LT, %ka, %kb : ({S}, {S}) -> {B}")
        return "\n".join(
            [f"{{\n^bb0(%a: {S}, %b: {S}):", *lines, f"stablehlo.return %out : {B if is_order else S}", "}"]
        )


def program(owner, seed):
    writer = Writer(seed)
    plus = f"{{\n^bb0(%a: {S}, %b: {S}):\n%s = stablehlo.add %a, %b : {S}\nstablehlo.return %s : {S}\n}}"
    scatter = "#stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>"
    window = "window_dimensions = array<i64: 3>, padding = dense<1> : tensor<1x2xi64>"
    operands, types, attributes = {
        "map": ("%x, %y", f"{V}, {V}", "dimensions = array<i64: 0>"),
        "reduce": ("%pairs, %least", f"tensor<2x6xi32>, {S}", "dimensions = array<i64: 0>"),
        "reduce_window": ("%x, %least", f"{V}, {S}", window),
        "scatter": ("%x, %iota, %y", f"{V}, {V}, {V}", f"scatter_dimension_numbers = {scatter}"),
        "select_and_scatter": ("%x, %short, %zero", f"{V}, tensor<5xi32>, {S}", "window_dimensions = array<i64: 2>"),
        "sort": ("%x", V, "dimension = 0 : i64, is_stable = true"),
    }[owner]
    regions = writer.region(owner) + (f", {plus}" if owner == "select_and_scatter" else "")
    return f"""func.func @main(%x: {V}, %y: {V}) -> {V} {{
      %zero = stablehlo.constant dense<0> : {S}
      %iota = stablehlo.iota dim = 0 : {V}
      %least = stablehlo.constant dense<-99> : {S}
      %both = stablehlo.concatenate %x, %y, dim = 0 : ({V}, {V}) -> tensor<12xi32>
      %pairs = stablehlo.reshape %both : (tensor<12xi32>) -> tensor<2x6xi32>
      %short = stablehlo.slice %y [0:5] : ({V}) -> tensor<5xi32>
      %result = "stablehlo.{owner}"({operands}) ({regions}) {{{attributes}}} : ({types}) -> {V}
      return %result : {V}
    }}
    {" ".join(writer.functions)}""".encode()


def interpret(module, arguments):
    return list(mlir.interpret(module, list(map(ir.dense, arguments)))[0])


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["map", "reduce", "reduce_window", "scatter", "select_and_scatter", "sort"])
@pytest.mark.parametrize("seed", range(12))
def test_results_are_kept(owner, seed):
    text, arguments = program(owner, seed), list(np.random.default_rng(seed).integers(-2, 6, (2, 6), np.int32))
    with parsing.opened(text) as module:
        expected = interpret(module, arguments)
        IfConversion(strict=True).run(module)
        parsing.verify(module)
        assert not ir.walk(ir.main(module), *ir.BRANCHES)
        assert interpret(module, arguments) == expected
    assert callmodule.load(text)(*arguments).tolist() == expected


def test_an_hlo_conditional_of_tuples_in_a_map():
    """StableHLO's branches cannot give tuples, but HLO's can."""
    branches = [
        f"b{n} {{ v = s32[] parameter(0)\n k = s32[] constant({n})\n ROOT t = (s32[], s32[]) tuple(v, k) }}"
        for n in (5, 6, 7)
    ]
    model = callmodule.load(
        f"""HloModule m
    {" ".join(branches)}
    pick {{
      e = s32[] parameter(0)
      t = (s32[], s32[]) conditional(e, e, e, e), branch_computations={{b5, b6, b7}}
      ROOT k = s32[] get-tuple-element(t), index=1
    }}
    ENTRY main {{
      x = s32[4] parameter(0)
      ROOT y = s32[4] map(x), dimensions={{0}}, to_apply=pick
    }}""".encode()
    )
    assert model([1, 0, 2, -1]).tolist() == [6, 5, 7, 7]
