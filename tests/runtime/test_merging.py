"""Merging calls, without a server."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, merged, model_of, normal
from jax import lax

import callmodule

KERNEL = normal(3, 4, 4)
FUNCTIONS = {
    "attention": lambda x: jax.nn.softmax(x @ x.mT) @ x - x.mean(1, keepdims=True),
    "last position": lambda x: (x[:, -1], x[:, ::-1], jnp.arange(x.shape[1])[::-1], jnp.int32(x.shape[1])),
    "strides": lambda x: lax.conv_general_dilated(x, KERNEL, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")),
    "scan": lambda x: lax.scan(lambda h, step: (jnp.tanh(h + step),) * 2, 0 * x[:, 0], x.swapaxes(0, 1)),
    "folded": lambda x: jnp.sort(x, 1).reshape(-1, 2),
    "LAPACK": lambda x: jnp.linalg.solve(square := x.mT @ x / x.shape[1] + jnp.eye(4), jnp.linalg.cholesky(square)),
    "approximate top": lambda x: lax.approx_max_k(jnp.nan_to_num(x).mean(1), 2),
    "a branch on the length": lambda x: lax.cond(jnp.asarray(x.shape[1]) > 6, jnp.sin, jnp.cos, x),
}


def check(function, calls, *shapes):
    for arguments, results in zip(calls, merged(model_of(function, *shapes, buckets="auto"), calls), strict=True):
        for result, expected in zip(results, jax.tree.leaves(jax.jit(function)(*arguments)), strict=True):
            assert_close(result, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_row_has_its_own_length_and_sees_no_other(name):
    arrays = [normal(1, 5, 4), np.full((1, 8, 4), np.nan, np.float32), normal(3, 6, 4), normal(2, 7, 4)]
    check(FUNCTIONS[name], [[x] for x in arrays], "b, s, 4")


def halved(x):
    return lax.while_loop(lambda y: ~(abs(y).max() < 0.1), lambda y: y / 2, x)


WHOLE = {
    "rows that mix": (lambda x, w: (x - x.mean(0)) @ w / x.shape[0], "b, 4"),
    "an input with no rows": (lambda x, w: x @ w, "b, 4"),
    "fixed shapes": (lambda x, w: (jnp.linalg.inv(w + 9 * jnp.eye(4)), x.sum()), "3, 4"),
    "a size that stays exact": (lambda x, w: lax.approx_max_k(jnp.nan_to_num(x @ w), 1, 0), "b, 4"),
    "a loop in a branch": (lambda x, w: lax.cond(jnp.isnan(x).any(), lambda x: x @ w, halved, x), "b, 4"),
    "three branches": (lambda x, w: lax.switch((w[0, 0] * 3).astype(int), [jnp.sin, halved, jnp.cos], w), "3, 4"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_calls_whose_rows_cannot_be_merged_are_stacked_whole(name):
    function, shape = WHOLE[name]
    varies = shape.startswith("b") and "exact" not in name
    calls = [[normal(3 + seed % 2 * varies, 4, seed=seed), normal(4, 4, seed=seed)] for seed in range(7)]
    calls[2][0][1, 1] = np.nan
    check(function, calls, shape, "4, 4")


def test_the_batch_norm_of_stablehlo_is_padded_and_merged():
    module = b"""func.func @main(%x: tensor<?x2x?xf32>) -> tensor<?x2xf32> {
      %c = stablehlo.constant dense<[1.0, 4.0]> : tensor<2xf32>
      %y = "stablehlo.batch_norm_inference"(%x, %c, %c, %c, %c) {epsilon = 0.0 : f32, feature_index = 1 : i64}
        : (tensor<?x2x?xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<?x2x?xf32>
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %sum = stablehlo.reduce(%y init: %zero) applies stablehlo.add across dimensions = [2]
        : (tensor<?x2x?xf32>, tensor<f32>) -> tensor<?x2xf32>
      return %sum : tensor<?x2xf32>
    }"""
    calls, numbers = [[normal(1, 2, 5)], [normal(3, 2, 7)]], np.float32([[1], [4]])
    for (x,), (result,) in zip(calls, merged(callmodule.load(module, buckets="auto"), calls), strict=True):
        assert_close(result, ((x - numbers) * numbers**0.5 + numbers).sum(2))
