"""The rule for default results, against NumPy: whole numbers stay exact, and no value reaches a result that does not
depend on it. Each layer is one that the CPU's passes, or rewrites like them, would change.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import exported, model_of, normal
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

import callmodule

FILLS = (-9999, 1e20, 9.96921e36, np.nan, np.inf, -np.inf)


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(np.float32)


def windows(x, taps, fill=0):
    edges = [(0, 0), *[(taps // 2, taps // 2)] * 2, (0, 0)]
    return sliding_window_view(np.pad(x, edges, constant_values=fill), (taps, taps), (1, 2))


def convolve(x, kernel, groups=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=groups)


def convolution(size, taps, channels):
    kernel = whole(taps, taps, channels, channels)
    return (
        lambda x: convolve(x, kernel) / 4,
        lambda x: np.einsum("nhwcij,ijco->nhwo", windows(x, taps), kernel) / 4,
        (2, size, size, channels),
    )


def pooling(reducer, start, plain):
    return (
        lambda x: lax.reduce_window(x, start, reducer, (1, 3, 3, 1), (1, 1, 1, 1), "SAME"),
        lambda x: plain(windows(x, 3, start), (-2, -1)),
        (2, 9, 9, 5),
    )


def alike(function, *shape):
    return function, function, shape


DEPTHWISE, SQUARE, WIDE = whole(3, 3, 1, 32), whole(32, 32), whole(256, 256)
LAYERS = {
    "3 x 3 convolution": convolution(13, 3, 32),
    "convolution of a narrow image": convolution(5, 3, 176),
    "convolution of an image smaller than its kernel": convolution(2, 5, 8),
    "depthwise convolution": (
        lambda x: convolve(x, DEPTHWISE, 32),
        lambda x: np.einsum("nhwcij,ijc->nhwc", windows(x, 3), DEPTHWISE[:, :, 0]),
        (2, 7, 7, 32),
    ),
    "maximum pooling": pooling(lax.max, -np.inf, np.max),
    "sum pooling": pooling(lax.add, 0.0, np.sum),
    "merged products": alike(lambda x: (x @ SQUARE, x @ SQUARE[::-1].copy()), 5, 32),
    "scaled product": alike(lambda x: (x @ SQUARE * np.float32(0.1) == 0) + x @ SQUARE.T, 40, 32),
    "one row": alike(lambda x: x @ WIDE, 1, 256),
    "short loop": (
        lambda x: lax.fori_loop(0, 2, lambda _, x: x @ SQUARE / 64, x),
        lambda x: x @ SQUARE / 64 @ SQUARE / 64,
        (5, 32),
    ),
}


@pytest.mark.parametrize("buckets", [None, "auto"])
@pytest.mark.parametrize("name", LAYERS)
def test_whole_numbers_are_exact_and_a_fill_value_stays_in_its_window(name, buckets):
    layer, plain, shape = LAYERS[name]
    model = model_of(layer, ", ".join(["b", *"hw"[: len(shape) - 2], str(shape[-1])]), buckets=buckets)
    clean, holed = whole(*shape), whole(*shape)
    holed.flat[clean.size // 3] = np.nan
    exact, is_reached = np.array(plain(clean)), np.isnan(plain(holed))
    np.testing.assert_array_equal(model(clean), exact)
    np.testing.assert_array_equal(model(0 * clean), plain(0 * clean))
    for fill in FILLS:
        x = np.where(np.isnan(holed), np.float32(fill), clean)
        result = np.array(model(x))
        np.testing.assert_array_equal(result[~is_reached], exact[~is_reached])
        with np.errstate(all="ignore"):
            wanted, finite = np.array(plain(x.astype(np.float64))), abs(fill) if np.isfinite(fill) else 0
        np.testing.assert_allclose(result[is_reached], wanted[is_reached], rtol=1e-5, atol=1e-6 * finite)


def test_a_scale_applies_to_the_sum():
    counts, x = (whole(256, 128) > 0).astype(np.float32), (whole(64, 256) > 0).astype(np.float32)
    thirds, shares = model_of(lambda x: (jnp.floor(x @ counts / 3), x[::-1] @ counts / 100 >= 0.5), "b, 256")(x)
    np.testing.assert_array_equal(thirds, x @ counts // 3)
    np.testing.assert_array_equal(shares, x[::-1] @ counts >= 50)


def test_the_tail_of_a_gelu_keeps_its_relative_accuracy():
    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    wanted = [number * math.erfc(-number / 2**0.5) / 2 for number in x.tolist()]
    model = model_of(lambda x: jax.nn.gelu(x, approximate=False), "n")
    np.testing.assert_allclose(model(x), wanted, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("size", "taps", "channels"), [(2, 5, 32), (2, 3, 176), (9, 3, 32)])
def test_an_infinite_weight_makes_nan_only_where_it_does_in_jax(size, taps, channels):
    kernel, x = normal(taps, taps, channels, channels), abs(normal(1, size, size, channels))
    kernel[0, 0, 0, 0] = np.inf
    data, wanted = exported(convolve, f"1, h, w, {channels}", str(kernel.shape)), jax.jit(convolve)(x, kernel)
    model, padded = callmodule.load(data), callmodule.load(data, weights={"arg1": kernel}, buckets="auto")
    if "algsimp" in model._runner.engine.devices.workaround.disabled_passes:
        # That pass is what skips the padding. Without it, the weight meets zeros as the specification says.
        with np.errstate(all="ignore"):
            wanted = np.einsum("nhwcij,ijco->nhwo", windows(x, taps), kernel)
    for result in (model(x, kernel), model.bind({1: kernel})(x), padded(x)):
        np.testing.assert_allclose(result, wanted, atol=1e-3)


def test_a_sum_of_negative_zeros_is_zero():
    def function(x):
        sums = lax.reduce_window(-x, 0.0, lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")
        return sums, convolve(x, -1 - abs(DEPTHWISE), 32)

    assert not any(np.signbit(result).any() for result in model_of(function, "b, 4, 4, 32")(np.zeros((1, 4, 4, 32))))


def test_the_steps_of_a_loop_are_not_merged():
    def function(x):
        def step(index, pair):
            return pair[0] @ SQUARE, pair[1] * np.float32(1e25)

        return lax.fori_loop(0, 2, step, (x, x))[::-1]

    x = np.full((2, 32), 1e-30, np.float32)
    np.testing.assert_allclose(model_of(function, "b, 32")(x)[0], 1e20, rtol=1e-6)


def test_a_sum_over_a_weight_is_as_exact_as_xlas():
    years = np.random.default_rng(0).integers(2015, 2025, (200_000, 4)).astype(np.float32)
    model = model_of(lambda years, x: x + years.sum(0) / 200_000, "200000, 4", "4", weights={"arg0": years})
    np.testing.assert_allclose(model(np.zeros(4)), years.mean(0, np.float64), rtol=3e-7)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_depthwise_convolution_keeps_its_channels_apart_in_64_bits(dtype):
    x, kernel = whole(1, 5, 5, 3).astype(dtype), whole(3, 3, 1, 6).astype(dtype)
    with jax.enable_x64():
        model = model_of(lambda x: convolve(x, kernel, 3), ("1, 5, 5, 3", dtype))
    wanted = np.einsum("nhwcij,ijc->nhwc", windows(x.repeat(2, -1), 3), kernel[:, :, 0])
    x[0, 2, 2, 0] = np.nan
    np.testing.assert_array_equal(model(x)[..., 2:], wanted[..., 2:])
