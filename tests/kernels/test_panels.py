"""Weights are stored once, as their kernels read them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, exported, kernels_of, model_of, normal, optimized, weights_of

import callmodule
from callmodule._xla import client

W = normal(256, 256) / 16
CODES = np.random.default_rng(0).integers(-9, 9, (96, 200), np.int8)


def ops_on_weights(model):
    """The ops that take a weight, looking through bitcasts and into fusions. The model has one input."""
    text = optimized(model)
    computations = dict(re.findall(r"^(?:ENTRY )?%(\S+) .*?\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE))

    def follow(computation, positions):
        weights, found = set(), set()
        for name, op, operands, rest in re.findall(r"%(\S+) = .*? ([a-z-]+)\((.*?)\)(.*)", computations[computation]):
            taken = {at for at, operand in enumerate(re.findall(r"%([\w.-]+)", operands)) if operand in weights}
            if int(operands) in positions if op == "parameter" else taken and op == "bitcast":
                weights.add(name)
            elif taken:
                found |= follow(re.search(r"calls=%([\w.-]+)", rest)[1], taken) if op == "fusion" else {op}
        return found

    return follow(re.search(r"ENTRY %(\S+)", text)[1], range(1, 99))


def convolution(image, kernel, stride=1, padding="SAME", **options):
    strides = [stride] * (len(image) - 2)
    return lambda x: jax.lax.conv_general_dilated(x, normal(*kernel) / 9, strides, padding, **options), image


def product(formula, value, weight):
    return lambda x: jnp.einsum(formula, x, normal(*weight) / 9), value


LAYOUTS = {
    "1-D": convolution((2, 16, 51), (24, 16, 5), 2),
    "1-D in groups": convolution((2, 16, 51), (32, 4, 3), feature_group_count=4),
    "2-D with a stride": convolution((1, 16, 13, 11), (24, 16, 3, 3), 2),
    "2-D in groups": convolution((1, 32, 13, 11), (32, 4, 3, 3), feature_group_count=8),
    "dilated": convolution((1, 16, 13, 11), (24, 16, 3, 3), rhs_dilation=(2, 2)),
    "3-D in groups": convolution((1, 8, 5, 9, 7), (16, 4, 3, 3, 3), 2, feature_group_count=2),
    "transposed": (
        lambda x: jax.lax.conv_transpose(x, normal(3, 3, 16, 8), (2, 2), "SAME", transpose_kernel=True),
        (1, 9, 7, 8),
    ),
    "2-D": convolution((1, 32, 13, 11), (32, 32, 3, 3)),
    "narrow": convolution((1, 256, 5, 7), (128, 256, 3, 3), 2),
    "linear": product("bk,nk->bn", (7, 200), (96, 200)),
    "one row": product("bk,nk->bn", (1, 300), (300, 300)),
    "into heads": product("bsd,hdk->bshk", (2, 9, 96), (4, 96, 24)),
    "out of heads": product("bshk,dkh->bsd", (2, 9, 4, 24), (96, 24, 4)),
    "experts": product("ebk,nek->ebn", (4, 7, 200), (96, 4, 200)),
    "weight first": (lambda x: jnp.einsum("kn,kb->nb", normal(200, 96), x), (200, 7)),
    "quantized": (lambda x: x @ (jnp.asarray(CODES).astype("f4") * normal(96, 1)).T / 99, (7, 200)),
    "float16": (lambda x: x @ jnp.asarray(CODES.astype("f2") / 8).astype("f4").T, (7, 200)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_weight_goes_straight_into_its_kernel(name):
    function, shape = LAYOUTS[name]
    model = model_of(function, str(shape).strip("()"))
    for seed in range(2):
        assert_close(model(normal(*shape, seed=seed)), function(normal(*shape, seed=seed)), 2e-4)
    assert ops_on_weights(model) == {"convolution" if name.startswith("3-D") else "custom-call"}


def test_a_passed_weight_is_read_anew_in_each_call():
    model, theirs = model_of(lambda x, w: x @ W @ w, "b, 256", "256, 256"), client.aligned_copies([W])[0]
    for _ in range(3):
        theirs += 1 / 256
        assert_close(model(normal(4, 256), theirs), normal(4, 256) @ W @ theirs)


SHARED = {
    "twice": lambda x: jnp.tanh(x @ W) @ W,
    "both ways": lambda x: jnp.tanh(x @ W) @ jnp.transpose(W),
    "tied to an embedding": lambda x: jnp.asarray(W)[x.argmax(1)] @ jnp.transpose(W),
    "added too": lambda x: x @ W + jnp.asarray(W)[x.argmax()] + (x[:1] * W).sum(0),
    "in halves": lambda x: x @ jnp.asarray(W)[:, :128] * (x @ jnp.asarray(W)[:, 128:]),
}


def test_a_tied_embedding_is_looked_up_in_its_panels():
    def function(ids):
        return jnp.take(table, ids, axis=0, mode="clip") @ jnp.transpose(table)

    table, ids = normal(50, 40), np.int32([[0, 15, 16], [49, 50, -3]])
    model = model_of(function, ("b, s", "int32"), buckets="auto")
    assert_close(model(ids), table[ids.clip(0, 49)] @ table.T)
    assert weights_of(model) == [((4, 40, 16), "float32")]


@pytest.mark.parametrize("name", SHARED)
def test_a_shared_weight_is_stored_once(name):
    model, x = model_of(SHARED[name], "b, 256"), normal(5, 256)
    assert_close(model(x), SHARED[name](x))
    assert sum(np.prod(shape) for shape, _ in weights_of(model)) == W.size
    assert set(kernels_of(model)) == {"product"}


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_specialize_is_not_tuned(platform):
    function, shape = LAYOUTS["2-D"]
    model = callmodule.load(exported(function, str(shape).strip("()"), platforms=("cpu", "cuda")))
    text = model.specialize([shape], platform=platform, format="text", split_weights=True).module.decode()
    assert "[b, f, 0, 1]x[o, i, 0, 1]" in text
    assert "callmodule" not in text


@pytest.mark.parametrize(("rows", "kernels"), [(1, []), (500, ["product"])])
def test_a_small_loop_stays_whole(rows, kernels):
    def function(xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ W[:16, :16] + x), 0), xs[0], xs)[0]

    model, xs = model_of(function, "9, b, 16"), normal(9, rows, 16)
    assert_close(model(xs), function(xs))
    assert (kernels_of(model), weights_of(model)) == (kernels, [((16, 16), "float32")])


def test_many_small_matrices_are_not_padded_to_panels():
    model = model_of(lambda x: jnp.einsum("bi,bij->bj", x, normal(90, 3, 2)), "90, 3")
    assert_close(model(normal(90, 3)), np.einsum("bi,bij->bj", normal(90, 3), normal(90, 3, 2)))
    assert (kernels_of(model), sum(np.prod(shape) for shape, _ in weights_of(model))) == ([], 540)


LOOPS = {
    "once": lambda x: jax.lax.fori_loop(4, 5, lambda i, x: x @ W + i, x),
    "counted": lambda x: jax.lax.fori_loop(2, 5, lambda i, x: x @ W + i, x),
    "steps of 2": lambda x: jax.lax.while_loop(lambda p: p[0] < 4, lambda p: (p[0] + 2, p[1] @ W), (0, x))[1],
    "over a stack": lambda x: jax.lax.scan(lambda x, w: (x @ w, 0), x, np.stack([W, W.T, -W]), reverse=True)[0],
    "past a stack's ends": lambda x: jax.lax.fori_loop(
        -4, 4, lambda i, x: x @ jax.lax.dynamic_index_in_dim(np.stack([W, W.T]), i, 0, False), x
    ),
    "branch": lambda x: jax.lax.cond(x[0, 0] < 99, lambda: x @ W, lambda: x),
}


@pytest.mark.parametrize("name", LOOPS)
def test_weights_in_loops_and_branches_are_in_panels(name):
    model, x = model_of(LOOPS[name], "b, 256"), normal(5, 256)
    x[1, 0], x[3, 7] = np.nan, np.inf
    for _ in range(2):
        assert_close(model(x), LOOPS[name](x))
    assert [shape[-3:] for shape, _ in weights_of(model)] == [(16, 256, 16)]
    assert (kernels_of(model), " while(" in optimized(model)) == (["product"], name not in ("once", "branch"))
    assert not re.search(r"f32\[(1,)?(256,256|16,256,16)\]\S* (fusion|copy)", optimized(model))
