"""The CPU's rewrites keep a model's values. Each test also looks at the compiled code, to see that they were made."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, exported, kernels_of, model_of, normal, optimized, python
from jax import lax

import callmodule

pytestmark = pytest.mark.filterwarnings("ignore:the precision .*only rounds")
PRECISIONS = {"bfloat16": "bf16[", "int8": "u8["}


def weight(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(math.prod(shape[:-1]) ** 0.5)


def spoiled(x):
    x = x.copy()
    x.flat[[0, x.size // 2, -1]] = np.nan, np.inf, -np.inf
    return x


def assert_same(model, function, x, tolerance=1e-4):
    """NaN and infinities must be in the same places."""
    for result, wanted in zip(jax.tree.leaves(model(x)), jax.tree.leaves(jax.jit(function)(x)), strict=True):
        assert_close(result, wanted, tolerance)


def both(function, shape):
    data = exported(function, shape)
    return callmodule.load(data), callmodule.load(data, strict_numerics=True)


def convolve(x, kernel, layout="NHWC", strides=(1, 1), padding="SAME", **options):
    """The kernel has PyTorch's layout if the image does."""
    kernel, order = (kernel.transpose(3, 2, 0, 1), "OIHW") if layout == "NCHW" else (kernel, "HWIO")
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=(layout, order, layout), **options)


def batch_norm(x, layout, seed):
    shape = [size if name == "C" else 1 for name, size in zip(layout, x.shape, strict=True)]
    mean, spread, scale, shift = (normal(*shape, seed=seed + index) for index in range(4))
    return (x - mean) * lax.rsqrt(jnp.add(spread**2, 0.5)) * scale + shift


def network(layout):
    channels, spatial = layout.index("C"), (layout.index("H"), layout.index("W"))
    window, strides = ([size if name in "HW" else 1 for name in layout] for size in (3, 2))

    def function(x):
        x = jax.nn.relu(batch_norm(convolve(x, weight(3, 3, 5, 7), layout), layout, 1))
        x = x + batch_norm(convolve(x, weight(3, 3, 7, 7), layout), layout, 5)
        x = lax.reduce_window(x, -np.inf, lax.max, window, strides, "SAME")
        x = jnp.concatenate([x, convolve(x, weight(2, 3, 7, 9), layout)], channels)
        x = lax.pad(x, 0.5, [(1, 0, 1) if name == "H" else (0, 0, 0) for name in layout])
        x = lax.slice_in_dim(jnp.where(x > 0, x, x / 4), 1, 15, 2, channels)
        return x, x.mean(spatial), x.sum(channels), x.sum(spatial[0])

    return function


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_network_of_convolutions(layout):
    function = network(layout)
    sizes = {"N": "b", "C": "5", "H": "h + 2", "W": "w + 2"}
    tuned, strict = both(function, ", ".join(sizes[name] for name in layout))
    x = normal(*({"N": 3, "C": 5, "H": 13, "W": 11}[name] for name in layout))
    for model in (tuned, strict):
        for given in (x, spoiled(x), x):
            assert_same(model, function, given)
    assert "reduce-window(" not in optimized(tuned)
    assert not re.search(r"\[3,7,13,11\]", optimized(tuned))


@pytest.mark.parametrize(
    "options",
    [
        {"strides": (2, 3), "padding": [(2, 0), (-1, 1)]},
        {"lhs_dilation": (2, 1), "rhs_dilation": (1, 2), "padding": [(1, 1), (2, 2)]},
        {"feature_group_count": 2},
        {"batch_group_count": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_any_convolution_has_its_channels_last(options):
    def function(x):
        kernel = weight(3, 3, 8 // options.get("feature_group_count", 1), 10)
        return batch_norm(convolve(x, kernel, "NCHW", **options), "NCHW", 1)

    model = model_of(function, "2, 8, 7, 9")
    assert_same(model, function, normal(2, 8, 7, 9))


@pytest.mark.parametrize(("reducer", "start"), [(lax.max, -np.inf), (lax.min, np.inf), (lax.add, 0.0), (lax.max, 0.5)])
@pytest.mark.parametrize(
    ("window", "strides", "padding", "dilation"),
    [
        ((1, 3, 3, 1), (1, 2, 2, 1), "SAME", None),
        ((1, 2, 3, 1), (1, 3, 1, 1), [(0, 0), (2, 1), (0, 2), (0, 0)], (1, 2, 3, 1)),
        ((2, 2, 3, 2), (1, 3, 1, 2), [(0, 0), (3, 1), (0, 2), (1, 0)], (1, 2, 3, 1)),
    ],
)
def test_pooling(reducer, start, window, strides, padding, dilation):
    def function(x):
        return lax.reduce_window(x, start, reducer, window, strides, padding, window_dilation=dilation)

    x = spoiled(normal(2, 9, 11, 5))
    for model in (models := both(function, "2, 9, 11, 5")):
        assert_same(model, function, x)
    is_taken = start in (-np.inf, 0) and window[0] == 1
    assert list(map(kernels_of, models)) == [["pooling"] * is_taken, []]


def attention(x):
    query, key, value = (x @ weight(17, width, seed=seed) for seed, width in enumerate((19, 19, 23)))
    return jax.nn.softmax(query @ jnp.swapaxes(key, -1, -2) / 4) @ value


def late_weights(x):
    first = x @ weight(17, 19)
    second = x @ jnp.concatenate([jnp.transpose(weight(21, 17)) * 2, weight(17, 21, seed=1)], 1)
    return first, first * second[..., :19], second


def two_layers(x):
    y, z = x @ weight(17, 30), x @ weight(17, 31)
    return y @ weight(30, 11), z, y @ weight(30, 12) * normal(12), y


@pytest.mark.parametrize("function", [attention, late_weights, two_layers])
def test_products_of_one_value(function):
    tuned, strict = both(function, "b, n, 17")
    for x in (normal(3, 5, 17), spoiled(normal(3, 5, 17))):
        for model in (tuned, strict):
            assert_same(model, function, x)
    assert (" dot(" in optimized(tuned), kernels_of(strict)) == (False, [])


@pytest.mark.parametrize("precision", [None, *PRECISIONS])
def test_products_in_loops_and_branches(precision):
    def function(x):
        def step(_, y):
            y = jnp.tanh(x @ weight(17, 17, seed=1) * normal(17) + y @ weight(17, 17, seed=2))
            return lax.cond(x[0, 0] > 0, lambda: y @ weight(17, 17, seed=3), lambda: x @ weight(17, 17, seed=4) + y)

        return lax.fori_loop(0, 3, step, x @ weight(17, 17)) + x @ weight(17, 17, seed=5)

    model = model_of(function, "b, 17", precision=precision)
    for x in (normal(3, 17), normal(70, 17), -normal(70, 17)):
        assert_same(model, function, x, 0.1 if precision else 1e-4)
    assert kernels_of(model) == ["product"] * 6


@pytest.mark.parametrize("precision", [None, *PRECISIONS])
def test_tuned_products_are_padded_to_buckets(precision):
    data, x = exported(two_layers, "b, 17"), normal(3, 17)
    model = callmodule.load(data, precision=precision, buckets={"b": [8]})
    assert_same(model, two_layers, x, 0.1 if precision else 1e-4)
    assert "f32[8,31]" in optimized(model)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("width", [33, 1024])
def test_rows_are_independent_in_a_lower_precision(precision, width):
    matrix, x = weight(width, 19), normal(70, width)
    matrix[:, 2] = 0
    model = model_of(lambda x: x @ matrix, f"b, {width}", precision=precision)
    result = model(x)
    assert 1e-4 < np.abs(result - x @ matrix).max() < (0.07 if (precision, width) == ("int8", 33) else 0.06)
    assert PRECISIONS[precision] in optimized(model)
    x[0], x[1], x[2, 0], x[3, -1], x[4, 17], x[5, 3] = 0, x[1] * 2**60, np.nan, np.nan, np.nan, np.inf
    changed = model(x)
    assert not changed[0].any()
    assert_close(changed[1] / 2**60, result[1])
    assert np.isnan(changed[2:5]).all()
    assert not np.isfinite(changed[5]).any()
    np.testing.assert_array_equal(changed[6:], result[6:])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_masks_and_high_precisions_stay_in_float32(precision):
    masks = [np.finfo(np.float32).min, -np.inf, np.nan, -1e9, -1e4, -100]
    matrices, x = [weight(33, 19, seed=seed) for seed in range(len(masks))], abs(normal(3, 33))
    for matrix, mask in zip(matrices, masks, strict=True):
        matrix[4, 2] = mask
    matrices.append(np.where(np.eye(33, 19), weight(33, 19), np.float32(-9984)))

    def function(x):
        computed = jnp.where(jnp.tri(33, 19, dtype=bool), weight(33, 19), -1e9)
        masked = [x / (9 + at) @ matrix for at, matrix in enumerate([*matrices, computed])]
        return x @ weight(33, 21), *masked, *(jnp.dot(x, weight(33, 23), precision=p) for p in ("high", "highest"))

    for strict in (False, True):
        model = model_of(function, "3, 33", precision=precision, strict_numerics=strict)
        (lowered, *results), (rough, *wanted) = model(x), function(x)
        assert 1e-4 < np.abs(lowered - rough).max() < 0.05
        for result, expected in zip(results, wanted, strict=True):
            assert_close(result, expected, 1e-5)


TABLE = weight(17, 17)
PRODUCTS = {
    "attention": attention,
    "result on the right": lambda x: x @ (x @ weight(17, 17)) / 4,
    "transposed result on the right": lambda x: x @ (x @ weight(17, 17)).T / 4,
    "stacked result on the right": lambda x: jnp.tensordot(x, jnp.tensordot(x, weight(17, 3, 7), 1), 1) / 16,
    "transposed operand": lambda x: x.T @ TABLE,
    "tied": lambda x: (x @ TABLE + jnp.asarray(TABLE)[x.argmax(1)]) @ jnp.transpose(TABLE),
    "tied by axes": lambda x: jnp.einsum("bi,oi->bo", x @ TABLE, TABLE),
    "two summed axes": lambda x: jnp.einsum("ij,joi->o", x, normal(17, 5, 17) / 17),
    "all axes summed": lambda x: jnp.einsum("ij,ji->", x, TABLE / 4),
    "summed axis first": lambda x: jnp.einsum("ib,io->bo", x, TABLE),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_in_a_lower_precision(name, precision):
    model = model_of(PRODUCTS[name], "17, 17", precision=precision)
    assert_same(model, PRODUCTS[name], normal(17, 17), 0.05)
    assert PRECISIONS[precision] in optimized(model)


@pytest.mark.parametrize("function", [jnp.sin, lambda x: x @ x, lambda x: x @ np.float32(normal(17, 2))])
def test_a_precision_that_applies_to_nothing_warns_and_changes_nothing(function):
    with pytest.warns(UserWarning, match="the precision int8"):
        model = model_of(function, "17, 17", precision="int8")
    assert_same(model, function, normal(17, 17))


@pytest.mark.parametrize("precision", [None, *PRECISIONS])
def test_an_empty_batch(precision):
    def function(x):
        x = batch_norm(convolve(x, weight(3, 3, 32, 32), "NCHW"), "NCHW", 1)
        x = convolve(x, weight(3, 3, 1, 32), "NCHW", feature_group_count=32)
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").sum((2, 3))
        return jax.nn.gelu(x @ weight(32, 9), approximate=False) + x @ weight(32, 9, seed=1)

    assert model_of(function, "0, 32, 5, 5", precision=precision)(normal(0, 32, 5, 5)).shape == (0, 9)


def test_tuning_needs_no_jax(tmp_path):
    def function(x):
        x = jax.nn.gelu(batch_norm(convolve(x, weight(3, 3, 32, 32), "NCHW"), "NCHW", 1), approximate=False)
        return attention(x.reshape(x.shape[0], 32, 51)[..., :17])

    x = normal(2, 32, 3, 17)
    (tmp_path / "model").write_bytes(exported(function, "b, 32, 3, 17"))
    np.save(tmp_path / "x.npy", x)
    code = """
import sys, callmodule, numpy as np
model = callmodule.load("model")
np.save("y.npy", model(np.load("x.npy")))
text = model._runner.engine.memory.items()[-1][1].loaded.hlo_modules()[0].to_string()
print("jax" in sys.modules, "callmodule.convolution" in text, "callmodule.attention" in text)
"""
    assert python(code, cwd=tmp_path) == "False True True"
    assert_close(np.load(tmp_path / "y.npy"), function(x), 1e-3)


def test_a_single_row_keeps_the_algorithm_of_its_product():
    def function(x):
        return jnp.dot(x, weight(256, 256), precision="BF16_BF16_F32")

    assert_same(model_of(function, "b, 256"), function, normal(1, 256), 1e-5)


def test_int8_takes_huge_finite_rows():
    x, small = abs(normal(3, 256)) * np.float32(1e37), weight(256, 32) * np.float32(1e-6)
    assert_close(model_of(lambda x: x @ small, "b, 256", precision="int8")(x) / 1e31, x @ small / 1e31, 0.05)
