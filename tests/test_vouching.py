"""Padding a dimension on the user's word."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, model_of, normal, refused

from callmodule import CallModuleError

WRONG = "padding the dimension .* changes the results"


def test_a_maximum_of_negative_integers_is_caught_at_the_first_call():
    model = model_of(jnp.max, ("s", "int32"), buckets={"s": [8]}, padding={0: 0})
    with refused(WRONG):
        model([-3, -2, -5])


@pytest.mark.parametrize("start", ["warm-up", "a harmless call"])
@pytest.mark.parametrize(
    ("function", "dtype", "padding", "values"),
    [
        (np.max, "int32", 0, [-3, -2, -5]),
        (np.max, "int8", -100, [-128, -101, -120]),
        (np.min, "uint8", 9, [30, 20, 50]),
        (np.max, "float32", 0, [-0.3, -0.2, -0.5]),
        (np.min, "float16", 100, [300, 200, 500]),
        (np.argmax, "int32", 0, [-3, -2, -5]),
    ],
)
def test_data_beyond_the_padding_runs_exactly_if_it_must(function, dtype, padding, values, start):
    model = model_of(lambda x: function(x), ("s", dtype), buckets={"s": [8]}, padding={0: padding})
    model.warmup() if start == "warm-up" else model([1, 2, 3])
    compiles = model.stats.compiles
    assert (model([2, 5]), model.stats.compiles) == (function([2, 5]), compiles)
    with pytest.warns(UserWarning, match="not padded.* when arg0 has values"):
        assert model(values) == function(np.array(values, dtype))
    # A call that fills a smaller bucket must not borrow the larger one either.
    model = model_of(lambda x: function(x), ("s", dtype), buckets={"s": [3, 8]}, padding={0: padding})
    model.warmup(s=8)
    assert model(values) == function(np.array(values, dtype))


@pytest.mark.parametrize(
    ("buckets", "first"),
    [({"b": [2], "s": [4]}, (1, 3)), ({"b": [2], "s": [2]}, (1, 1)), ({"b": "auto", "s": [4]}, (1, 1))],
)
@pytest.mark.parametrize("function", [lambda x: (x * 2).reshape(-1), lambda x: x.T.reshape(-1)], ids=["bs", "sb"])
def test_one_row_does_not_hide_a_wrongly_trimmed_result(function, buckets, first):
    model = model_of(function, "b, s", buckets=buckets, padding={0: 0})
    for shape in (first, (2, 1), (1, 2), (2, 3), (3, 2)):
        try:
            assert_close(model(normal(*shape)), function(normal(*shape)))
        except CallModuleError as error:
            assert re.search(WRONG, str(error))


def test_an_even_size_does_not_hide_what_a_stride_does_to_an_odd_one():
    def pooled(x):
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, (3,), (2,), "SAME")

    with refused(WRONG):
        model_of(pooled, "s", buckets={"s": [8]}, padding={0: 0})(normal(4))


def test_what_a_bound_model_learns_stays_with_it():
    model = model_of(lambda x, g: g * x.mean(), "s", "", buckets={"s": [8]}, padding={0: 0})
    assert model.bind({1: 0.0})([1, 1, 1]) == 0
    for other, arguments in ((model, [1.0]), (model.bind({1: 1.0}), [])):
        with refused(WRONG):
            other([1, 1, 1], *arguments)


def test_results_near_zero_do_not_hide_a_wrong_vouch():
    model = model_of(lambda x: x.mean() / 1e9, "s", buckets={"s": [8]}, padding={0: 0})
    model.warmup()
    with pytest.warns(UserWarning, match="not padded"):
        assert model([3, 3, 3]) == pytest.approx(3e-9)


def attend(x, scores):
    return (jax.nn.softmax(x + scores) * x).sum(1)


@pytest.mark.parametrize(
    ("function", "mask", "padding"),
    [
        (lambda x, mask: attend(x, jnp.where(mask > 0, 0, -1e9)), np.int32(1), 0),
        (lambda x, mask: attend(x, jnp.where(mask == 1, 0, -1e9)), np.int32(1), 0),
        (lambda x, mask: attend(x, jnp.where(mask == 0, 0, -1e9)), np.int32(0), 1),
        (lambda x, mask: attend(x, (1 - mask) * -1e9), np.uint8(1), 0),
        (attend, np.float32(0), -1e9),
        (attend, np.float32(0), -np.inf),
    ],
)
def test_a_right_vouch_pads_every_call_with_a_valid_mask(function, mask, padding):
    model = model_of(function, "b, s", ("b, s", mask.dtype), buckets={"s": [16]}, padding={0: 0, 1: padding})
    model.warmup(b=2)
    compiles = model.stats.compiles
    with warnings.catch_warnings(action="error"):
        for length in (1, 2, 7, 16):
            given = normal(2, length), np.full((2, length), mask)
            assert_close(model(*given), function(*given))
    assert model.stats.compiles == compiles
