"""The `arith`, `shape` and `tensor` dialects against their definitions, in Python's integers and NumPy."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from helpers import refused

import callmodule

INTEGERS = {1: np.bool_, 4: ml_dtypes.int4, 8: np.int8, 32: np.int32, 64: np.int64}
FLOATS = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}


def run(arguments, lines, *arrays):
    """A line is an op that ends with its result's type, or an op and that type. It gives the tensors of numbers."""
    types = [line.split()[-1] if isinstance(line, str) else line[1] for line in lines]
    body = [f"%r{index} = {line if isinstance(line, str) else line[0]}" for index, line in enumerate(lines)]
    kept = {f"%r{at}": type_ for at, type_ in enumerate(types) if type_.startswith("tensor") and "index" not in type_}
    results = ", ".join(kept.values())
    text = "\n".join(
        [f"func.func @main({arguments}) -> ({results}) {{", *body, f"return {', '.join(kept)} : {results} }}"]
    )
    return callmodule.load(text.encode()).call_flat(*arrays)


def unsigned(number, bits):
    return number % 2**bits


def signed(number, bits):
    return unsigned(number + 2 ** (bits - 1), bits) - 2 ** (bits - 1)


def truncated(left, right):
    return abs(left) // abs(right) * (-1 if left * right < 0 else 1)


def samples(bits):
    drawn = np.random.default_rng(bits).integers(-(2**63), 2**63, 4).tolist()
    ends = [2 ** (bits - 1) + step for step in (-1, 0, 1)]
    return sorted({signed(number, bits) for number in (*range(-3, 4), 6, -6, *ends, *drawn)})


def array(numbers, bits):
    return np.array(numbers, np.int64).astype(INTEGERS[bits])


def as_signed(result, bits):
    return [signed(number, bits) for number in result.astype(np.int64).tolist()]


BY_SIGN = {"div": truncated, "rem": lambda a, b: a - b * truncated(a, b), "ceildiv": lambda a, b: -(-a // b)}
BY_SIGN |= {"max": max, "min": min}
BINARY = {
    **{f"{name}i": (signed, getattr(operator, f"__{name}__")) for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{f"{name}{read.__name__[0]}i": (read, own) for name, own in BY_SIGN.items() for read in (signed, unsigned)},
    "floordivsi": (signed, operator.floordiv),
}
ORDERS = {f"{read.__name__[0]}{name}": (read, name) for read in (signed, unsigned) for name in ("lt", "le", "gt", "ge")}
ORDERS |= {name: (signed, name) for name in ("eq", "ne")}


@pytest.mark.parametrize("bits", INTEGERS)
def test_integer_arithmetic(bits):
    pairs = list(itertools.product(samples(bits), repeat=2))
    type_, truths = f"tensor<{len(pairs)}xi{bits}>", f"tensor<{len(pairs)}xi1>"
    lines = [f"arith.{name} %a, %b : {type_}" for name in BINARY]
    lines += [(f"arith.cmpi {name}, %a, %b : {type_}", truths) for name in ORDERS]
    results = iter(run(f"%a: {type_}, %b: {type_}", lines, *(array(side, bits) for side in zip(*pairs, strict=True))))
    for name, (read, function) in BINARY.items():
        for (a, b), found in zip(pairs, as_signed(next(results), bits), strict=True):
            is_undefined = b == 0 or (read is signed and (a, b) == (-(2 ** (bits - 1)), -1))
            if not (is_undefined and ("div" in name or "rem" in name)):
                assert found == signed(function(read(a, bits), read(b, bits)), bits), (name, a, b)
    for name, (read, order) in ORDERS.items():
        assert next(results).tolist() == [getattr(operator, order)(read(a, bits), read(b, bits)) for a, b in pairs], (
            name
        )


@pytest.mark.parametrize("bits", INTEGERS)
def test_integer_casts(bits):
    numbers = samples(bits)
    own, index, double = (f"tensor<{len(numbers)}x{element}>" for element in (f"i{bits}", "index", "f64"))
    casts = [("trunci", signed, width) for width in INTEGERS if width < bits]
    casts += [(*way, width) for way in (("extsi", signed), ("extui", unsigned)) for width in INTEGERS if width > bits]
    lines = [f"arith.{name} %a : {own} to tensor<{len(numbers)}xi{width}>" for name, _, width in casts]
    lines += [f"arith.{name} %a : {own} to {double}" for name in ("sitofp", "uitofp")]
    lines += [f"arith.fptosi %f : {double} to {own}", f"arith.index_cast %r0 : {index} to {own}"]
    text = f"%a: {own}, %f: {double}, %i: {index.replace('index', 'i64')}"
    lines.insert(0, (f"arith.index_cast %i : {index.replace('index', 'i64')} to {index}", index))
    fractions = [np.copysign(abs(number) % 100 + 0.75, number) if bits > 8 else number * 1.001 for number in numbers]
    wide = np.random.default_rng(0).integers(-(2**63), 2**63, len(numbers))
    *resized, from_signed, from_unsigned, whole, cut = run(text, lines, array(numbers, bits), fractions, wide)
    for (name, read, width), found in zip(casts, resized, strict=True):
        assert as_signed(found, width) == [signed(read(number, bits), width) for number in numbers], (name, width)
    for read, found in ((signed, from_signed), (unsigned, from_unsigned)):
        assert found.tobytes() == np.array([float(read(number, bits)) for number in numbers]).tobytes()
    assert as_signed(whole, bits) == list(map(int, fractions))
    assert as_signed(cut, bits) == [signed(number, bits) for number in wide.tolist()]


@pytest.mark.parametrize("element", FLOATS)
def test_float_arithmetic(element):
    dtype = FLOATS[element]
    numbers = [0.0, -0.0, 1, -2.5, 7, 0.1, np.inf, -np.inf, np.nan, ml_dtypes.finfo(dtype).max / 64]
    a, b = np.array(list(itertools.product(numbers, repeat=2))).astype(dtype).T
    functions = {"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide, "remf": np.fmod}
    # These two put -0 before 0, which NumPy does not.
    functions["maximumf"] = lambda a, b: np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))
    functions["minimumf"] = lambda a, b: np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))
    type_ = f"tensor<{len(a)}x{element}>"
    results = run(f"%a: {type_}, %b: {type_}", [f"arith.{name} %a, %b : {type_}" for name in functions], a, b)
    for (name, function), found in zip(functions.items(), results, strict=True):
        with np.errstate(all="ignore"):
            wanted = function(a.astype("f8"), b.astype("f8")).astype(dtype)
        assert list(map(repr, found.astype("f8"))) == list(map(repr, wanted.astype("f8"))), name


def test_another_rounding_mode_is_refused():
    with refused("only round to the nearest"):
        run("%a: tensor<f32>", ["arith.truncf %a toward_zero : tensor<f32> to tensor<f16>"], 1.0)


def test_sizes_at_their_extremes():
    lines = [
        ("shape.shape_of %x : tensor<?xf32> -> tensor<1xindex>", "tensor<1xindex>"),
        ("shape.shape_of %y : tensor<?xf32> -> tensor<1xindex>", "tensor<1xindex>"),
        "shape.broadcast %r0, %r1 : tensor<1xindex>, tensor<1xindex> -> tensor<1xindex>",
        "shape.const_shape [65536, 65536] : tensor<2xindex>",
        "shape.num_elements %r3 : tensor<2xindex> -> index",
        "arith.constant -7 : index",
        "arith.constant 2 : index",
        "shape.div %r5, %r6 : index, index -> index",
        "stablehlo.get_dimension_size %y, dim = 0 : (tensor<?xf32>) -> tensor<i32>",
        "arith.constant dense<2147483647> : tensor<i32>",
        "arith.addi %r8, %r9 : tensor<i32>",
        "arith.extui %r10 : tensor<i32> to tensor<i64>",
        "arith.index_cast %r2 : tensor<1xindex> to tensor<1xi64>",
        "tensor.from_elements %r4, %r7 : tensor<2xindex>",
        "arith.index_cast %r13 : tensor<2xindex> to tensor<2xi64>",
    ]
    results = run("%x: tensor<?xf32>, %y: tensor<?xf32>", lines, np.ones(0), np.ones(1))
    assert [result.tolist() for result in results[-3:]] == [2**31, [0], [2**32, -4]]


def test_tensor_ops():
    x, rows = np.random.default_rng(0).integers(-99, 99, (5, 6)).astype("i4"), "tensor<?x6xi32>"
    lines = [
        "arith.constant 0 : index",
        "arith.constant 2 : index",
        (f"tensor.dim %x, %r0 : {rows}", "index"),
        f"tensor.extract_slice %x[%r1, 1] [%r1, 3] [2, 2] : {rows} to tensor<?x3xi32>",
        f"tensor.extract_slice %x[0, %r1] [%r2, 1] [1, 1] : {rows} to tensor<?xi32>",
        f"tensor.expand_shape %x [[0], [1, 2]] output_shape [%r2, 2, 3] : {rows} into tensor<?x2x3xi32>",
        "tensor.collapse_shape %r5 [[0, 1], [2]] : tensor<?x2x3xi32> into tensor<?x3xi32>",
        "tensor.concat dim(0) %r3, %r6 : (tensor<?x3xi32>, tensor<?x3xi32>) -> tensor<?x3xi32>",
        (f"tensor.extract %x[%r1, %r0] : {rows}", "i32"),
        "tensor.splat %r8[%r2] : tensor<2x?xi32>",
    ]
    expected = [x[2::2, 1::2], x[:, 2], x.reshape(5, 2, 3), x.reshape(10, 3)]
    expected += [np.vstack([expected[0], expected[3]]), np.full((2, 5), x[2, 0])]
    assert [found.tolist() for found in run(f"%x: {rows}", lines, x)] == [each.tolist() for each in expected]
