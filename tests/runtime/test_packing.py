"""Weights are stored as their kernels want them, and packed once within a budget."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, exported, model_of, normal, python, refused

import callmodule
from callmodule._runtime import packing
from callmodule._xla import client, releases

W = normal(256, 256) / 16
CODES = np.random.default_rng(0).integers(-9, 9, (96, 200), np.int8)


def optimized(model):
    """The optimized HLO of the newest executable."""
    return model._runner.engine.memory.items()[-1][1].loaded.hlo_modules()[0].to_string()


def is_packed(model):
    return "is_constant" in optimized(model)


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
    assert ops_on_weights(model) in ({"dot"}, {"convolution"})


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_narrow_weight_is_not_widened(precision):
    model = model_of(lambda x: x @ jnp.asarray(W).T, "b, 256", precision=precision)
    assert_close(model(normal(9, 256)), normal(9, 256) @ W.T, 0.05)
    assert "dot" in ops_on_weights(model)
    assert "f32[256,256]" not in optimized(model)


def test_only_our_own_weights_are_packed():
    """XLA would not see a change to a marked buffer."""
    model, theirs = model_of(lambda x, w: x @ W @ w, "b, 256", "256, 256"), client.aligned_copies([W])[0]
    for _ in range(3):
        theirs += 1 / 256
        assert_close(model(normal(4, 256), theirs), normal(4, 256) @ W @ theirs)
    assert re.findall(r"parameter\((\d)\).*is_constant", optimized(model).partition("ENTRY")[2]) == ["2"]


def test_a_freed_address_does_not_bring_back_its_packed_weight(tmp_path):
    weights, x = [normal(256, 256, seed=seed) for seed in range(3)], normal(4, 256)
    for index, weight in enumerate(weights):
        (tmp_path / str(index)).write_bytes(exported(lambda x, w=weight: x @ w, "b, 256"))
        np.save(tmp_path / f"{index}.npy", x @ weight)
    np.save(tmp_path / "x.npy", x)
    code = """if True:
        import sys, numpy as np, callmodule
        x, errors, lasting = np.load("x.npy"), [], callmodule.load("0", cache_dir="cache")
        for turn in range(30):
            lasting(x)
            model = callmodule.load(str(turn % 3), cache_dir="cache")
            errors += [abs(model(x) - np.load(f"{turn % 3}.npy")).max() for _ in range(2)]
            del model
        print(max(errors) < 1e-3, "jax" in sys.modules)"""
    assert python(code, cwd=tmp_path) == "True False"


@pytest.fixture
def room_for_one(monkeypatch):
    gc.collect()
    monkeypatch.setenv("CALLMODULE_PACK_SIZE", str(sum(held.size for held in packing._all) + W.nbytes))


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_model_past_the_budget_runs_unpacked_until_there_is_room(room_for_one, tmp_path, is_cached):
    def called():
        model = model_of(lambda x: x @ W, "b, 256", cache_dir=is_cached and tmp_path)
        assert_close(model(normal(4, 256)), normal(4, 256) @ W)
        return model

    first, second = called(), called()
    assert (is_packed(first), is_packed(second)) == (True, False)
    del first, second
    gc.collect()
    assert is_packed(called())


def test_further_shapes_count_only_where_they_have_their_own_copy(room_for_one):
    model = model_of(lambda x: x @ W, "b, 256", cache_dir=False)
    for rows in (4, 5):
        assert_close(model(normal(rows, 256)), normal(rows, 256) @ W)
    assert is_packed(model) == releases.SHARES_PACKED_WEIGHTS


def test_a_bad_budget_is_refused(monkeypatch):
    monkeypatch.setenv("CALLMODULE_PACK_SIZE", "1G")
    with refused("CALLMODULE_PACK_SIZE must be a number of bytes"):
        model_of(lambda x: x @ W, "b, 256")


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_specialize_is_not_tuned(platform):
    function, shape = LAYOUTS["2-D"]
    model = callmodule.load(exported(function, str(shape).strip("()"), platforms=("cpu", "cuda")))
    text = model.specialize([shape], platform=platform, format="text", split_weights=True).module.decode()
    assert "[b, f, 0, 1]x[o, i, 0, 1]" in text
    assert "is_constant" not in text


LOOPS = {
    "counted": (lambda x: jax.lax.fori_loop(2, 5, lambda i, x: x @ W + i, x), True),
    "scan": (lambda x: jax.lax.scan(lambda x, s: (x @ W * s, x), x, np.float32([1, 2, 3]), reverse=True)[1], True),
    "swapping": (lambda x: jax.lax.fori_loop(0, 3, lambda _, p: (p[1], p[0] @ W), (x, -x))[1], True),
    "long": (lambda x: jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ W), x), False),
    "steps of 2": (lambda x: jax.lax.while_loop(lambda p: p[0] < 4, lambda p: (p[0] + 2, p[1] @ W), (0, x))[1], False),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_short_loop_is_unrolled_for_its_weights_to_be_packed(name):
    function, is_unrolled = LOOPS[name]
    model, x = model_of(function, "b, 256"), normal(5, 256)
    x[1, 0], x[3, 7] = np.nan, np.inf
    for _ in range(2):
        assert_close(model(x), function(x))
    assert (is_packed(model), " while(" in optimized(model)) == (is_unrolled, not is_unrolled)
