"""What the kernels take of each exporter's modules, and the forms that must stay with XLA."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, assert_close, exported, kernels_of, merged, model_of, normal, optimized, poisoned

import callmodule

LAYERS = sorted(path for path in (DATA / "layers").iterdir() if path.suffix != ".npz")


def inputs_and_result(path):
    with np.load(path.with_suffix(".npz")) as arrays:
        return [arrays[name] for name in sorted(arrays) if name.startswith("in")], arrays["out0"]


@pytest.mark.parametrize("path", LAYERS, ids=lambda path: path.stem)
def test_each_exporters_layers(path):
    model, (inputs, expected) = callmodule.load(path), inputs_and_result(path)
    assert_close(jax.tree.leaves(model(*inputs))[0], expected, 1e-5)
    counts, text = collections.Counter(kernels_of(model)), optimized(model)
    assert not re.findall(r" (?:dot|convolution)\(", text)
    if "vision" in path.stem:
        assert (counts["pooling"], counts["depthwise"]) == (2, 2)
    else:
        assert counts["attention"] == 1 + (path.stem.startswith("torch") and "decoder" in path.stem)
        assert counts["normalization"] >= 2
        # The decoders end with a softmax that is too short for a kernel.
        assert len(re.findall(r"\[2,7,(?!10])\d+]\S* (?:exponential|erf|tanh|logistic|clamp)\(", text)) == 0


def test_a_row_has_the_same_bits_alone_padded_and_merged():
    path = DATA / "layers" / "flax-encoder-any.jaxexport"
    exact, padded = callmodule.load(path), callmodule.load(path, buckets={"b": [8], "n": [64]})
    (x, mask), _ = inputs_and_result(path)
    calls = [
        (normal(rows, length, x.shape[-1]), np.ones((rows, length), mask.dtype)) for rows, length in [(2, 37), (2, 50)]
    ]
    together = merged(serving := callmodule.load(path, buckets="auto"), calls)
    assert "attention" in kernels_of(serving)
    for (x, mask), (in_a_crowd,) in zip(calls, together, strict=True):
        expected = exact(x, mask)
        with poisoned():
            np.testing.assert_array_equal(padded(x, mask), expected)
        assert "attention" in kernels_of(padded)
        np.testing.assert_array_equal(in_a_crowd, expected)
        np.testing.assert_array_equal(exact(x[1:2], mask[1:2]), expected[1:2])


def softmax(scores, peak=lambda s: s.max(-1, keepdims=True), total=lambda e: e.sum(-1, keepdims=True)):
    weights = jnp.exp(scores - peak(scores))
    return weights / total(weights)


NEARLY_ATTENTION = {
    "over the queries": lambda s: jax.nn.softmax(s, 1),
    "another peak": lambda s: softmax(s, peak=lambda s: (s * 30).max(-1, keepdims=True) + 100),
    "another sum": lambda s: softmax(s, total=lambda e: (e * e).sum(-1, keepdims=True)),
    "one more in the sum": lambda s: softmax(s, total=lambda e: e.sum(-1, keepdims=True) + 1),
    "another row's sum": lambda s: softmax(s, total=lambda e: e.sum(-1)[:, None]),
    "masked afterwards": lambda s: jnp.where(np.tri(20, dtype=bool), softmax(s), 0),
    "masked in its sums": lambda s: jax.nn.softmax(s, where=np.tri(20, k=-1, dtype=bool)),
    "symmetric scores": lambda s: softmax(s + s.swapaxes(1, 2)),
    "transposed scores": lambda s: softmax(s.swapaxes(1, 2)),
    "scores reshaped": lambda s: softmax(s.reshape(20, 2, 20).swapaxes(0, 1)),
}


@pytest.mark.parametrize("name", NEARLY_ATTENTION)
def test_what_is_nearly_attention_keeps_its_meaning(name):
    def function(q, k, v):
        return NEARLY_ATTENTION[name](q @ k.swapaxes(1, 2) / 9) @ v

    inputs = [normal(2, 20, 8, seed=seed) for seed in range(3)]
    assert_close(model_of(function, *["2, 20, 8"] * 3)(*inputs), function(*inputs), 1e-5)


def test_a_value_that_others_use_is_not_fused_away():
    def function(x, w):
        y = x @ w + 1
        z = jnp.tanh(y)
        return y, z * 2, jax.lax.cond(x[0, 0] < 9, lambda: z - y, lambda: z), y - y.mean(1, keepdims=True), y.mean(1)

    inputs = normal(5, 9), normal(9, 20)
    for result, expected in zip(model_of(function, "5, 9", "9, 20")(*inputs), function(*inputs), strict=True):
        assert_close(result, expected)


def test_arithmetic_past_a_programs_limits_is_split():
    def function(x, w, sides):
        y = x @ w
        terms = [jnp.tanh(y * (at + 0.5)) + sides[at] for at in range(60)]
        return sum(a * b for a, b in zip(terms, terms[::-1], strict=True))

    inputs = normal(5, 9) / 9, normal(9, 20), normal(60, 20)
    assert_close(model_of(function, "5, 9", "9, 20", "60, 20")(*inputs), function(*inputs), 1e-3)


def test_signs_of_zero_are_those_of_the_module():
    def function(x, w):
        y = -(x @ w)
        return jnp.stack([y, jnp.maximum(-(x @ (w * 2)), 0), jnp.minimum(x @ (w * 3), -0.0), abs(-(x @ (w * 4)))])

    data, inputs = exported(function, "3, 8", "8, 8"), (np.zeros((3, 8), np.float32), -abs(normal(8, 8)))
    assert np.signbit(callmodule.load(data)(*inputs)).mean((1, 2)).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("exponent", [2, 3, 4])
def test_a_power_whose_exponent_is_computed(exponent):
    def function(x):
        return x / jnp.sqrt((x ** (jnp.float32(exponent + 1) - jnp.ones((), "f4"))).mean(1, keepdims=True))

    x = abs(normal(3, 40))
    assert_close(model_of(function, "3, 40")(x), x / np.sqrt((x**exponent).mean(1, keepdims=True)))


def test_values_that_are_made_after_the_scores_and_need_a_copy():
    def function(q, k, v):
        weights = jax.nn.softmax(q @ k.T)
        return weights @ jnp.sin(v).swapaxes(1, 2).reshape(20, 12)

    model, inputs = model_of(function, "7, 8", "20, 8", "20, 3, 4"), (normal(7, 8), normal(20, 8), normal(20, 3, 4))
    assert_close(model(*inputs), function(*inputs))
    assert kernels_of(model) == ["attention"]


def test_padded_attention_keeps_its_kernel():
    def function(x):
        q, k, v = ((x @ normal(16, 16, seed=seed) / 4).reshape(*x.shape[:2], 2, 8) for seed in range(3))
        return jax.nn.dot_product_attention(q, k, v)

    model, x = model_of(function, "b, s, 16", buckets={"b": [4], "s": [32]}), normal(3, 21, 16)
    with poisoned():
        assert_close(model(x), function(x))
    assert "attention" in kernels_of(model)


@pytest.mark.parametrize("is_added", [False, True])
def test_a_query_does_not_see_what_only_its_neighbours_do(is_added):
    def function(q, k, v, lengths):
        is_seen, scores = jnp.arange(300) < lengths[:, None], q @ k.T
        scores = scores + jnp.where(is_seen, 0, -np.inf) if is_added else jnp.where(is_seen, scores, -np.inf)
        return jax.nn.softmax(scores) @ v

    model = model_of(function, "n, 8", "300, 8", "300, 11", ("n", "int32"))
    q, k, v, lengths = normal(5, 8), normal(300, 8), normal(300, 11), np.int32([3, 300, 270, 20, 271])
    clean = model(q, k, v, lengths)
    assert_close(clean, function(q, k, v, lengths))
    k[271], v[270] = np.nan, np.inf
    together = model(q, k, v, lengths)
    np.testing.assert_array_equal(together[[0, 2, 3]], clean[[0, 2, 3]])
    assert not np.isfinite(together[[1, 4]]).any()
    for at in range(5):
        np.testing.assert_array_equal(model(q[at : at + 1], k, v, lengths[at : at + 1])[0], together[at])
    assert kernels_of(model) == ["attention"]


def mixed_up(x):
    for at in range(24):
        x = (x + x.swapaxes(at % 7, 7)) / 2
    return x


def repeated(count, step, x):
    for _ in range(count):
        x = step(x)
    return x


LONG = {
    "a product read in many orders": lambda x: mixed_up((x @ x.T).reshape([2] * 8)),
    "a norm read in many orders": lambda x: mixed_up((x / x.sum(1, keepdims=True)).reshape([2] * 8)),
    "balancing": lambda x: repeated(20, lambda x: (x / x.sum(1, keepdims=True)).T, x),
    "a long way to a sum": lambda x: x / repeated(400, lambda y: y * 1.001, x).sum(1, keepdims=True),
    "a table moved often": lambda x: repeated(1101, jnp.transpose, jnp.sin(x)) + x,
    "a weight moved often": lambda x: x @ repeated(1101, jnp.transpose, jnp.asarray(normal(16, 16))),
}


@pytest.mark.parametrize("name", LONG)
def test_matching_is_bounded(name):
    x = abs(normal(16, 16))
    assert_close(model_of(LONG[name], "16, 16")(x), LONG[name](x))
