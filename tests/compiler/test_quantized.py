"""Quantized ops against the specification's `dequantize_op_quantize`, in NumPy."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from helpers import refused

import callmodule

FLOATS = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}


class Kind(NamedTuple):
    storage: str
    scales: tuple
    zeros: tuple = (0,)
    axis: int | None = None
    expressed: str = "f32"

    def __str__(self):
        pairs = ", ".join(f"{s:.17e}:{z}" for s, z in np.broadcast(self.scales, self.zeros))
        rest = f", {pairs}" if self.axis is None else f":{self.axis}, {{{pairs}}}"
        return f"!quant.uniform<{self.storage}:{self.expressed}{rest}>"

    @property
    def dtype(self):
        return np.dtype(("uint" if self.storage[0] == "u" else "int") + self.storage[1:])

    def along(self, numbers, array):
        return np.reshape(numbers, [-1 if axis == self.axis else 1 for axis in range(array.ndim)])

    def dequantize(self, codes):
        real = FLOATS[self.expressed]
        steps = codes.astype(np.int64) - self.along(self.zeros, codes)
        return steps.astype(real) * self.along(self.scales, codes).astype(real)

    def quantize(self, array):
        real, limits = FLOATS[self.expressed], ml_dtypes.iinfo(self.dtype)
        scales, zeros = (self.along(numbers, array).astype(real) for numbers in (self.scales, self.zeros))
        steps = (np.asarray(array, real) / scales + zeros).astype(np.float64)
        return np.rint(steps.clip(limits.min, limits.max)).astype(np.int64)


class Batch:
    """Many ops in one module, which is compiled once."""

    def __init__(self):
        self.random, self.arguments, self.lines, self.expected = np.random.default_rng(0), [], [], []

    def codes(self, kind, *shape):
        limits = ml_dtypes.iinfo(kind.dtype)
        codes = self.random.integers(limits.min, limits.max + 1, shape)
        codes.flat[:2] = [limits.min, limits.max][: codes.size]
        return codes

    def add(self, op, operands, kind, expected):
        """`operands` are pairs of an element type and an array."""
        name, _, rest = op.partition(" ")
        names = [f"%a{len(self.arguments) + index}" for index in range(len(operands))]
        types = [tensor(*pair) for pair in operands]
        self.arguments += [(f"{n}: {t}", array) for n, t, (_, array) in zip(names, types, operands, strict=True)]
        self.lines.append(
            f'"stablehlo.{name}"({", ".join(names)}) {rest} : ({", ".join(types)}) -> {tensor(kind, expected)}'
        )
        self.expected.append((tensor(kind, expected), expected))

    def check(self):
        results = ", ".join(type_ for type_, _ in self.expected)
        text = f"func.func @main({', '.join(each for each, _ in self.arguments)}) -> ({results}) {{\n"
        text += "".join(f"%r{index} = {line}\n" for index, line in enumerate(self.lines))
        text += f"return {', '.join(f'%r{index}' for index in range(len(self.lines)))} : {results}\n}}"
        found = callmodule.load(text.encode()).call_flat(*(array for _, array in self.arguments))
        for line, result, (_, wanted) in zip(self.lines, found, self.expected, strict=True):
            np.testing.assert_array_equal(result.astype(np.float64), wanted.astype(np.float64), line, strict=True)


def tensor(element, array):
    return f"tensor<{''.join(f'{size}x' for size in np.shape(array))}{element}>"


@pytest.fixture
def batch():
    with np.errstate(all="ignore"):
        yield Batch()


@pytest.mark.parametrize("expressed", FLOATS)
def test_conversions_at_ties_and_extremes(batch, expressed):
    real = FLOATS[expressed]
    for storage, zeros in (("i4", (0, -3)), ("i8", (0, 127)), ("u8", (255, 3)), ("i16", (-7, 0)), ("u32", (0, 9))):
        for kind in (Kind(storage, (0.1,), zeros[:1], None, expressed), Kind(storage, (0.3, 7), zeros, 1, expressed)):
            codes = batch.codes(kind, 200, 2)
            batch.add("uniform_dequantize", [(kind, codes)], expressed, kind.dequantize(codes))
            ties = ((np.arange(-200, 200).reshape(200, 2) + 0.5) * np.array(kind.scales, real).astype("f8")).astype(
                real
            )
            ties[:2] = [[np.inf, -np.inf], [ml_dtypes.finfo(real).max, -0.0]]
            batch.add("uniform_quantize", [(expressed, ties)], kind, kind.quantize(ties))
            other = Kind("i8", (0.2,), (1,), None, expressed)
            batch.add("uniform_quantize", [(kind, codes)], other, other.quantize(kind.dequantize(codes)))
    batch.check()


@pytest.mark.parametrize(("storage", "expressed"), [("i8", "f32"), ("u8", "f64"), ("i8", "bf16"), ("u8", "f16")])
def test_elementwise_ops(batch, storage, expressed):
    pairs = ((0.1, 3), (0.05, 100), (0.2, 60))
    left, right, out = (Kind(storage, (scale,), (zero,), None, expressed) for scale, zero in pairs)
    a, b = batch.codes(left, 2000), batch.codes(right, 2000)[::-1]
    b[b == 100] = 0
    x, y, which = left.dequantize(a), right.dequantize(b), a % 2 == 0
    for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum"):
        batch.add(name, [(left, a), (right, b)], out, out.quantize(getattr(np, name)(x, y)))
    for name, function in (("abs", np.abs), ("negate", np.negative), ("floor", np.floor), ("sign", np.sign)):
        batch.add(name, [(left, a)], out, out.quantize(function(x)))
    batch.add(
        "compare {comparison_direction = #stablehlo<comparison_direction LT>}", [(left, a), (right, b)], "i1", x < y
    )
    batch.add("select", [("i1", which), (left, a), (left, b)], left, np.where(which, a, b))
    batch.add("maximum", [(left, a), (left, b)], left, np.maximum(a, b))
    batch.check()


def test_moved_integers_are_not_rounded(batch):
    wide, rows, columns = Kind("i32", (0.1,), (5,)), *(Kind("i32", (0.1, 0.3), (1, 2), axis) for axis in (0, 1))
    codes = batch.codes(wide, 2, 2)
    batch.add("transpose {permutation = array<i64: 1, 0>}", [(rows, codes)], columns, codes.T)
    batch.add("reshape", [(rows, codes)], columns, codes.reshape(1, 2, 2))
    batch.add("reverse {dimensions = array<i64: 0>}", [(wide, codes)], wide, codes[::-1])
    batch.add("concatenate {dimension = 0 : i64}", [(wide, codes)] * 2, wide, np.vstack([codes] * 2))
    batch.add("bitcast_convert", [(wide, codes)], "i32", codes)
    batch.check()


def dot(*axes):
    names = (f"{side}_{role}_dimensions" for role in ("batching", "contracting") for side in ("lhs", "rhs"))
    numbers = ", ".join(f"{name} = {own}" for name, own in zip(names, axes, strict=True))
    return f"dot_general {{dot_dimension_numbers = #stablehlo.dot<{numbers}>}}"


def convolution(numbers, window=""):
    groups = "feature_group_count = 1 : i64, batch_group_count = 1 : i64"
    return f"convolution {{dimension_numbers = #stablehlo.conv<{numbers}>, {groups}{window}}}"


def stretched(x, w):
    """With one zero before, between and after the elements."""
    x = np.insert(x, range(x.shape[1] + 1), 0, axis=1)
    return x[:, :-1] @ w[0] + x[:, 1:] @ w[1]


STRETCH = ", lhs_dilation = array<i64: 2>, padding = dense<1> : tensor<1x2xi64>"
# An op, its operands' shapes, its formula, and an axis of the weight with the result's axis for it.
PRODUCTS = [
    (dot([1, 0], [1, 0], [3], [2]), (2, 2, 3, 4), (2, 2, 4, 2), "abmk,abkn->bamn", 3, 3),
    (dot([1, 0], [0, 2], [2], [1]), (2, 2, 4), (2, 4, 2), "abk,bka->ba", 2, 1),
    (dot([], [], [1], [1]), (2, 4), (2, 4), "mk,nk->mn", 0, 1),
    (dot([], [], [2, 0], [0, 2]), (3, 2, 4), (4, 2, 3), "jmk,knj->mn", 1, 1),
    (convolution("[b,f,0,1]x[o,i,0,1]->[b,f,0,1]"), (2, 3, 4, 4), (2, 3, 1, 1), "bihw,oixy->bohw", 0, 1),
    (convolution("[b,0,f]x[0,i,o]->[b,0,f]", STRETCH), (2, 4, 3), (2, 3, 2), stretched, 2, 2),
]


@pytest.mark.parametrize(("op", "first", "second", "formula", "axis", "result_axis"), PRODUCTS)
def test_products(batch, op, first, second, formula, axis, result_axis):
    product = formula if callable(formula) else lambda x, w: np.einsum(formula, x, w)
    left, whole, each = Kind("i8", (0.5,), (3,)), Kind("i8", (0.25,)), Kind("i8", (0.25, 0.5), axis=axis)
    a, b = batch.codes(left, *first), batch.codes(whole, *second)
    for right, out in (
        (whole, Kind("i32", (0.125,), (-4,))),
        (whole._replace(zeros=(-2 * op.startswith("conv"),)), Kind("i8", (32,), (1,))),
        (whole._replace(zeros=(-2 * op.startswith("conv"),)), Kind("i32", (0.125,))),
        (each, Kind("i32", (0.125, 0.25), (7, -9), result_axis)),
        (each, Kind("i32", (0.125, 0.25), (7, -9), result_axis * op.startswith("conv"))),
    ):
        batch.add(op, [(left, a), (right, b)], out, out.quantize(product(left.dequantize(a), right.dequantize(b))))
    x = left.dequantize(a)
    batch.add(op, [("f32", x), (each, b)], "f32", product(x, each.dequantize(b)))
    batch.check()


def test_a_depthwise_convolution_of_any_length():
    kinds = Kind("i8", (0.5,), (-100,)), Kind("i8", (0.25, 0.5), axis=2), Kind("i32", (0.125, 0.25), axis=2)
    left, right, out = (
        f"tensor<{sizes}x{kind}>" for sizes, kind in zip(("1x?x2", "2x1x2", "1x?x2"), kinds, strict=True)
    )
    op = convolution("[b,0,f]x[0,i,o]->[b,0,f]", ", padding = dense<[[-1, 2]]> : tensor<1x2xi64>")
    text = f"""func.func @main(%x: {left}, %w: {right}) -> {out} {{
      %0 = "stablehlo.convolution"(%x, %w) {op.partition(" ")[2].replace("= 1", "= 2", 1)} : ({left}, {right}) -> {out}
      return %0 : {out}
    }}"""
    x, w = (Batch().codes(kinds[0], *shape) for shape in ((1, 5, 2), (2, 1, 2)))
    real = np.pad(x[:, 1:] + 100, [(0, 0), (0, 2), (0, 0)])
    for options in ({}, {"buckets": "auto"}):
        found = callmodule.load(text.encode(), **options)(x, w)
        assert found.tolist() == (real[:, :-1] * w[0] + real[:, 1:] * w[1]).tolist()


def test_a_long_integer_product_is_exact_and_saturates(batch):
    left, right, out = Kind("i8", (0.1,), (127,)), Kind("i8", (0.3,)), Kind("i32", (0.1 * 0.3,))
    for length in (3001, 70001):
        a, b = np.full((1, length), -128), np.tile([127, -128, 3], (length, 1))
        batch.add(dot([], [], [1], [0]), [(left, a), (right, b)], out, ((a - 127) @ b).clip(-(2**31), 2**31 - 1))
    batch.check()


def test_a_reduction_works_in_the_type_of_its_region(batch):
    narrow, wide = Kind("i8", (0.5,), (3,)), Kind("i32", (2,), (-1,))
    scalar, codes = tensor(wide, 0), batch.codes(narrow, 3, 50)
    body = f"^bb0(%p: {scalar}, %q: {scalar}): %s = stablehlo.add %p, %q : {scalar}\nstablehlo.return %s : {scalar}"
    terms = wide.dequantize(wide.quantize(narrow.dequantize(codes)))
    operands = [(narrow, codes), (narrow, np.array(3))]
    batch.add(f"reduce ({{{body}}}) {{dimensions = array<i64: 1>}}", operands, wide, wide.quantize(terms.sum(1)))
    batch.check()


def test_a_weight_that_the_module_quantizes_keeps_its_ties():
    kind = Kind("i8", (0.1,))
    w = ((np.arange(-128, 128) + 0.5) * np.float32(0.1)).astype("f4")
    text = f"""func.func @main() -> {tensor(kind, w)} {{
      %w = stablehlo.constant dense<"0x{w.tobytes().hex()}"> : tensor<256xf32>
      %0 = stablehlo.uniform_quantize %w : (tensor<256xf32>) -> {tensor(kind, w)}
      return %0 : {tensor(kind, w)}
    }}"""
    assert callmodule.load(text.encode())().tolist() == kind.quantize(w).tolist()


def test_other_quantized_types_are_refused():
    type_ = "tensor<2x!quant.uniform<i8:f32:{0:1}, {0.5, 0.25}>>"
    with refused("for a tensor or an axis"):
        callmodule.load(f"func.func @main(%x: {type_}) -> {type_} {{ return %x : {type_} }}".encode())([1, 2])
