"""Each of NumPy's rules gives what XLA gives, on extreme values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, model_of, normal, run_in_plain_jaxlib
from jax import lax

import callmodule
from callmodule import _ir as ir
from callmodule._core import dtypes
from callmodule._ir import evaluating, parsing

FLOATS = ["f16", "f32", "f64"]
SIGNED = ["i8", "i32", "i64"]
INTEGERS = [*SIGNED, "ui16", "ui64"]
PLAIN = ["i1", *INTEGERS, *FLOATS]
COUNT = 16


def converts(x):
    narrow = ["bf16"] * (x.dtype.name in ("float16", "float32", "int8", "uint8"))
    targets = [name for name in INTEGERS + FLOATS + narrow if (x.dtype, name) != (np.float64, "f16")]
    return [lax.convert_element_type(x, dtypes.from_mlir(name)) for name in targets]


def each(*functions):
    return lambda *operands: [function(*operands) for function in functions]


def rounded(x):
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def moves(x):
    square = x.reshape(COUNT, COUNT)
    spread = lax.broadcast_in_dim(square.reshape(COUNT, 1, COUNT), (2, COUNT, 3, COUNT), (1, 2, 3))
    return [lax.concatenate([lax.rev(square, (0, 1)).T, square], 1), lax.slice(square, (1, 0), (5, 6), (2, 4)), spread]


def sums(x):
    square = lax.clamp(np.float32(0), x, np.float32(1e30)).reshape(COUNT, COUNT)
    return [square.sum(0), square.sum(1), abs(x.reshape(COUNT, COUNT)).max(1), abs(square).max()]


# The element types, the number of operands, what is computed, and the relative error that it may have.
CASES = {
    "arithmetic": (INTEGERS + FLOATS, 2, each(lax.add, lax.sub, lax.mul, lax.div, lax.rem), 0),
    "choices": (PLAIN, 2, each(lax.max, lax.min, lambda x, y: lax.select(x < y, y, x)), 0),
    "clamp": (INTEGERS + FLOATS, 2, lambda x, y: [lax.clamp(x, y, lax.rev(y, [0]))], 0),
    "comparisons": (PLAIN, 2, each(lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge), 0),
    "logic": (["i1", *INTEGERS], 2, each(lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda x, _: ~x), 0),
    "signs": (SIGNED + FLOATS, 1, each(lax.abs, lax.neg, lax.sign), 0),
    "rounding": (FLOATS, 1, each(lax.ceil, lax.floor, rounded), 0),
    "converts": ([*PLAIN, "bf16"], 1, converts, 0),
    "from 4 bits": (["i4", "ui4"], 1, lambda x: [x.astype(kind) for kind in ("u1", "i8", "f4", "f8")], 0),
    "moves": (["i1", "bf16", "f32"], 1, moves, 0),
    "square root": (FLOATS, 1, each(lax.sqrt), 0),
    "its reciprocal": (FLOATS, 1, each(lax.rsqrt), 2),
    "reductions": (["f32"], 1, sums, 4),
}


def extremes(name):
    dtype = dtypes.from_mlir(name)
    if name == "i1":
        return np.resize([False, True], COUNT)
    low, high = dtypes.value_range(dtype)
    if dtypes.is_integer(dtype):
        numbers = [low, low + 1, high, high - 1, high // 2 + 2, 0, 1, 2, 7, -1, -2, -7, 2**24 + 1, 2**32 + 3, 2049]
        return np.resize(np.array([number for number in numbers if low <= number <= high], dtype), COUNT)
    numbers = [low, high, np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2.5, -3.5, 0.7, 127.5, -129, 2.0**31, 2.0**63]
    with np.errstate(over="ignore"):
        return np.array(numbers).astype(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_rule_gives_what_xla_gives(name):
    types, count, function, ulps = CASES[name]
    groups = [[np.repeat(extremes(each), COUNT), np.tile(extremes(each), COUNT)][:count] for each in types]
    arguments = list(itertools.chain(*groups))
    with jax.enable_x64():
        text = jax.jit(lambda groups: [function(*group) for group in groups]).lower(groups).as_text()
    with parsing.opened(text.encode()) as module:
        assert evaluating.can_evaluate(module)
        for result, wanted in zip(
            evaluating.evaluate(module, arguments), run_in_plain_jaxlib(text, *arguments), strict=True
        ):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            if not dtypes.is_float(result.dtype):
                np.testing.assert_array_equal(result, wanted)
                continue
            info = jnp.finfo(result.dtype)
            result, wanted = result.astype(np.float64), wanted.astype(np.float64)
            # XLA may give zero for a subnormal result.
            np.testing.assert_allclose(result, wanted, rtol=ulps * float(info.eps), atol=float(info.tiny))
            np.testing.assert_array_equal(np.signbit(result[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize(
    "function",
    [jnp.sin, jnp.prod, jnp.max, lambda x: x @ x, lax.optimization_barrier, lambda x: -x.astype(jnp.bfloat16)],
)
def test_other_recipes_are_left_to_xla(function):
    with parsing.opened(jax.jit(function).lower(normal(17, 17)).as_text().encode()) as module:
        assert not evaluating.can_evaluate(module)


@pytest.mark.parametrize(
    ("number", "source", "op", "target", "is_folded"),
    [
        ("2147483648.0", "f32", "convert %v", "i32", True),
        ("4294967299", "i64", "convert %v", "i32", True),
        ("256", "i32", "convert %v", "i1", True),
        ("0x7FC00000", "f32", "convert %v", "i1", True),
        ("-0.0", "f32", "sign %v", "f32", True),
        ("1.0e-40", "f32", "ceil %v", "f32", False),
        ("1.0e-20", "f32", "multiply %v, %v", "f32", False),
        ("3.0", "f32", "rsqrt %v", "f32", False),
        ("0", "i32", "divide %v, %v", "i32", False),
        ("-0.0", "f32", "compare LT, %v, %v, TOTALORDER", "i1", False),
    ],
)
def test_only_what_is_the_same_on_every_device_is_known(number, source, op, target, is_folded):
    given, result = f"tensor<{source}>", f"tensor<{target}>"
    line = f"stablehlo.{op} : ({', '.join([given] * op.count('%v'))}) -> {result}"
    text = f"""func.func @main(%x: {given}) -> ({given}, {result}, {result}) {{
      %c = stablehlo.constant dense<{number}> : {given}
      %0 = {line.replace("%v", "%c")}
      %1 = {line.replace("%v", "%x")}
      return %c, %0, %1 : {given}, {result}, {result}
    }}""".encode()
    with parsing.opened(text) as module:
        constant, folded, _ = map(evaluating.known, ir.terminator(ir.body(ir.main(module))).operands)
        constant = constant.copy()
    assert (folded is not None) == is_folded
    assert folded is None or folded.tobytes() == callmodule.load(text)(constant)[2].tobytes()


@pytest.mark.filterwarnings("ignore:the precision .*only rounds")
def test_a_dequantized_weight_with_a_zero_point_gets_a_lower_precision():
    codes, x = np.random.default_rng(0).integers(0, 256, (64, 32), np.uint8), normal(3, 64)

    def function(x):
        return x @ (lax.sub(lax.convert_element_type(jnp.asarray(codes), np.int32), 128).astype(np.float32) * 0.001)

    result, wanted = model_of(function, "b, 64", precision="bfloat16")(x), x @ ((codes - 128.0) * 0.001)
    assert_close(result, wanted, 0.02)
    assert abs(result - wanted).max() > 1e-4
