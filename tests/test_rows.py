"""Row independence, and the buckets that rest on it."""

import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, NEGATE, assert_close, exported, model_of, normal, python, refused
from jax import lax

import callmodule
from callmodule._runtime import compiling

W, TABLE, KERNEL = normal(4, 4) / 2, normal(9, 4), normal(3, 4, 4) / 3


def indices(x, count):
    return (abs(x) * 3).astype("int32") % count


def rows(x):
    return x.shape[0]


# Each keeps the shape [b, 4, 4].
SAFE = {
    "elementwise": lambda x: jnp.where(x > 0, jax.nn.gelu(x, approximate=False), jnp.clip(x, -1, 1) * W),
    "softmax": lambda x: jax.nn.softmax(x, 1) - x.mean((1, 2), keepdims=True),
    "matrix": lambda x: W @ x @ W,
    "attention": lambda x: jnp.tanh(jnp.einsum("bqd,bkd->kbq", x, x)).transpose(1, 2, 0),
    "fold": lambda x: (x.reshape(-1, 2) @ W[:2, :2]).reshape(-1, 16).reshape(x.shape),
    "fold behind an axis": lambda x: (x.swapaxes(0, 1).reshape(2, 2, -1) * 2).reshape(4, -1, 4).swapaxes(0, 1),
    "convolution": lambda x: lax.conv_general_dilated(x, KERNEL, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")),
    "pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2), (1, 1, 1), "SAME"),
    "cumsum": lambda x: jnp.cumsum(x, 2) / 2,
    "sort": lambda x: jnp.sort(x, 1) + jnp.argmax(x, 2)[..., None],
    "top_k": lambda x: jnp.tile(lax.top_k(x, 2)[0], 2),
    "slices": lambda x: (
        jnp.concatenate([x[:, 1:], x[:, ::-1][:, -1:]], 1) + jnp.pad(x[..., ::2], ((0, 0), (0, 0), (1, 1)))
    ),
    "lookup": lambda x: jnp.asarray(TABLE)[indices(x[..., 0], 9)],
    "take along": lambda x: jnp.take_along_axis(x, indices(x, 4), 2),
    "columns": lambda x: x[:, jnp.array([3, 0, 0, 1])],
    "update": lambda x: lax.dynamic_update_slice(x.at[:, 1].set(x[:, 2]), -x[:, :1], (0, 3, 0)),
    "one hot": lambda x: jax.nn.one_hot(indices(x[..., 0], 4), 4) + jnp.tril(x),
    "loop": lambda x: lax.fori_loop(0, 3, lambda i, y: jax.jit(jnp.sin)(y @ W) + i, x),
    "scan": lambda x: lax.scan(
        lambda h, step: (jnp.tanh(h @ W + step),) * 2, jnp.zeros((rows(x), 4)), x.swapaxes(0, 1)
    )[1].swapaxes(0, 1),
    "fft": lambda x: jnp.fft.fft(x, axis=2).real / 2,
    "branch": lambda x: lax.cond(jnp.asarray(W).sum() > 0, jnp.sin, jnp.cos, x),
}
MIXING = {
    "batch mean": lambda x: x - x.mean(0),
    "batch max": lambda x: x + x.min(),
    "size": lambda x: x / rows(x),
    "size through a shape": lambda x: x + jnp.ones(rows(x)).sum(),
    "position": lambda x: x + jnp.arange(rows(x))[:, None, None],
    "reverse": lambda x: x[::-1],
    "roll": lambda x: jnp.roll(x, 1, 0),
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "sort": lambda x: jnp.sort(x, 0),
    "first row": lambda x: x + x[0],
    "last row": lambda x: x + x[-1:],
    "shift": lambda x: jnp.pad(x, ((1, 0), (0, 0), (0, 0)))[:-1],
    "pairs": lambda x: jnp.einsum("aij,cij,ckl->akl", x, x, x) / 9,
    "reshape": lambda x: x.reshape(4, -1, 4).swapaxes(0, 1),
    "fold as the minor axis": lambda x: x.swapaxes(0, 1).reshape(x.shape),
    "tile": lambda x: jnp.concatenate([x, -x]).reshape(-1, 2, 4, 4)[:, 0],
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 1, 1), (1, 1, 1), "SAME"),
    "convolution": lambda x: lax.conv_general_dilated(x, KERNEL, (1,), "SAME", dimension_numbers=("WNC", "WIO", "WNC")),
    "lookup of rows": lambda x: x[indices(x[:, 0, 0], 2)],
    "scatter to rows": lambda x: x.at[indices(x[:, 0, 0], 2)].add(x),
    "one row set": lambda x: x.at[0].set(1),
    "trip count": lambda x: lax.fori_loop(0, rows(x), lambda _, y: y + 1, x),
    "until all are small": lambda x: lax.while_loop(lambda y: abs(y).max() > 0.1, lambda y: y / 2, x),
    "late in a loop": lambda x: lax.fori_loop(0, 3, lambda _, c: (c[1], c[2], c[2][::-1]), (x, x, x))[0],
    "branch on the size": lambda x: lax.cond(jnp.asarray(rows(x)) > 3, jnp.sin, jnp.cos, x),
    "slice at the size": lambda x: x + lax.dynamic_slice_in_dim(jnp.asarray(TABLE), rows(x) - 1, 1),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "size from a vector of sizes": lambda x: x + jnp.array(x.shape)[jnp.array([0])],
}


def obstacle(model):
    return model._runner.engine.row_verdicts()["b"].obstacle


@pytest.mark.parametrize("name", SAFE)
def test_ordinary_ops_are_accepted(name):
    assert obstacle(model_of(SAFE[name], "b, 4, 4")) == ""


@pytest.mark.parametrize("name", MIXING)
def test_mixing_ops_are_named(name):
    assert "stablehlo." in obstacle(model_of(MIXING[name], "b, 4, 4"))


@pytest.mark.parametrize("seed", range(60))
def test_padding_and_merging_never_change_a_result(seed):
    generator = random.Random(seed)
    steps = generator.choices(list(SAFE.values()), k=3)
    if is_planted := seed % 2:
        steps.insert(generator.randint(0, 3), list(MIXING.values())[seed // 2 % len(MIXING)])

    def function(x):
        for step in steps:
            x = x + step(x)
        return x

    data, x = exported(function, "b, 4, 4"), normal(5, 4, 4, seed=seed)
    padded = callmodule.load(data, buckets="auto")
    assert bool(obstacle(padded)) == is_planted
    whole = jax.jit(function)(x)
    assert_close(padded(x), whole, 1e-3)
    if not is_planted:
        assert_close(padded(x[2:]), whole[2:], 1e-3)


def scaled_by_rows_if(condition):
    """`x * b` if the lines make `%a` and `%c` differ, and otherwise `x`. `%n` is the number of rows."""
    return f"""func.func @main(%x: tensor<?xi32>, %free: tensor<i64>) -> tensor<?xi32> {{
      %n = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xi32>) -> tensor<i32>
      {condition}
      %zero = stablehlo.constant dense<0> : tensor<i64>
      %one = stablehlo.constant dense<1> : tensor<i32>
      %apart = stablehlo.subtract %a, %c : tensor<i64>
      %differ = stablehlo.compare NE, %apart, %zero : (tensor<i64>, tensor<i64>) -> tensor<i1>
      %gain = stablehlo.select %differ, %n, %one : tensor<i1>, tensor<i32>
      %shape = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>
      %gains = stablehlo.dynamic_broadcast_in_dim %gain, %shape, dims = []
        : (tensor<i32>, tensor<1xi32>) -> tensor<?xi32>
      %result = stablehlo.multiply %x, %gains : tensor<?xi32>
      return %result : tensor<?xi32>
    }}""".encode()


WRAPPING = {
    "an unsigned constant": """%unsigned = stablehlo.constant dense<2147483648> : tensor<ui32>
      %signed = stablehlo.convert %unsigned : (tensor<ui32>) -> tensor<i32>
      %a = stablehlo.convert %signed : (tensor<i32>) -> tensor<i64>
      %c = stablehlo.constant dense<2147483648> : tensor<i64>""",
    "a constant": """%c = stablehlo.constant dense<4294967297> : tensor<i64>
      %narrow = stablehlo.convert %c : (tensor<i64>) -> tensor<i32>
      %a = stablehlo.convert %narrow : (tensor<i32>) -> tensor<i64>""",
    "an input": """%unit = stablehlo.constant dense<1> : tensor<i64>
      %c = stablehlo.multiply %free, %unit : tensor<i64>
      %narrow = stablehlo.convert %c : (tensor<i64>) -> tensor<i32>
      %a = stablehlo.convert %narrow : (tensor<i32>) -> tensor<i64>""",
    "a product of the size": """%large = stablehlo.constant dense<1073741824> : tensor<i32>
      %narrow = stablehlo.multiply %n, %large : tensor<i32>
      %a = stablehlo.convert %narrow : (tensor<i32>) -> tensor<i64>
      %wide = stablehlo.convert %n : (tensor<i32>) -> tensor<i64>
      %factor = stablehlo.constant dense<1073741824> : tensor<i64>
      %c = stablehlo.multiply %wide, %factor : tensor<i64>""",
}


@pytest.mark.parametrize("name", WRAPPING)
def test_the_proof_does_not_take_a_wrapping_convert_for_the_identity(name):
    model = callmodule.load(scaled_by_rows_if(WRAPPING[name]), buckets="auto")
    assert model([1, 1, 1], 2**40).tolist() == [3, 3, 3]


def test_sizes_in_64_bits_are_still_followed():
    with jax.enable_x64():
        assert obstacle(model_of(lambda x: SAFE["fold"](SAFE["take along"](x)), "b, 4, 4")) == ""


@pytest.mark.parametrize("options", [{"buckets": "auto"}, {"buckets": {"?": [4]}, "padding": {0: 0}}], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        "%0 = stablehlo.negate %x : (tensor<?xf32>) -> tensor<3xf32>\n return %0 : tensor<3xf32>",
        """%0 = stablehlo.negate %x : (tensor<?xf32>) -> tensor<3xf32>
        %1 = stablehlo.convert %0 : (tensor<3xf32>) -> tensor<?xf32>
        return %1 : tensor<?xf32>""",
    ],
    ids=["as the result", "on the way"],
)
def test_a_type_that_fixes_the_size_is_not_padded(body, options):
    module = f"func.func @main(%x: tensor<?xf32>) -> {body.rpartition(': ')[2]} {{ {body} }}"
    assert callmodule.load(module.encode(), **options)([1, 2, 3]).tolist() == [-1, -2, -3]


def test_unknown_kernels_and_mixed_inputs_are_rejected():
    assert "@lapack_spotrf_ffi is not known" in obstacle(model_of(jnp.linalg.cholesky, "b, 4, 4"))
    assert "not one row for each b" in obstacle(model_of(jnp.sin, "b, b"))
    assert "not one row for each b" in obstacle(model_of(jnp.sin, "2*b"))


@pytest.mark.parametrize("name", ["jax-0.4.30-attention", "jax-0.5.3-conv"])
def test_real_networks_are_accepted(name):
    assert obstacle(callmodule.load(DATA / "cases" / name / "model.jaxexport")) == ""


def settle(model):
    model._runner.mode.buckets.later.wait()


def test_batches_1_to_64_take_7_compiles():
    model = model_of(lambda x, w: (x @ w, x.reshape(-1), x.T, w * 2), "b, 4", "4, 4", buckets="auto")
    for size in random.Random(0).sample(range(1, 65), 64):
        x = normal(size, 4)
        for result, expected in zip(model(x, W), (x @ W, x.ravel(), x.T, W * 2), strict=True):
            assert_close(result, expected)
    settle(model)
    assert model.stats.compiles == 7


def test_buckets_respect_constraints_and_refuse_what_the_model_would():
    model = model_of(jnp.sin, "b", constraints=["b >= 3", "b <= 12", "mod(b, 3) == 0"], buckets="auto")
    model.warmup()
    assert sorted(request.shapes for request, _ in model._runner.engine.memory.items()) == [((3,),), ((6,),), ((12,),)]
    assert_close(model(normal(9)), np.sin(normal(9)))
    for size in (2, 5, 15):
        with refused("constraint"):
            model(normal(size))
    assert model.stats.compiles == 3


def test_explicit_buckets_and_unnamed_sizes():
    model = callmodule.load(NEGATE, buckets={"?": [4, 16]})
    model.warmup()
    assert [len(model(normal(size))) for size in (1, 4, 5, 0, 17)] == [1, 4, 5, 0, 17]
    assert model.stats.compiles == 4
    for buckets in ({"b": [1]}, {"?": []}, {"?": [0]}, "all"):
        with refused("dimension|buckets"):
            callmodule.load(NEGATE, buckets=buckets)


def masked_mean(x, mask):
    return (x * mask).sum(1) / mask.sum(1), x * 2


def test_a_dimension_that_is_not_proved_stays_exact_unless_vouched_for():
    data = exported(masked_mean, "b, s", ("b, s", "bool"))
    with pytest.warns(UserWarning, match="s is not padded.*stablehlo.reduce.*padding for arg0, arg1"):
        exact = callmodule.load(data, buckets={"s": [8]})
    vouched = callmodule.load(data, buckets={"b": "auto", "s": [8]}, padding={0: 7, "arg1": 0}, cache_dir=False)
    vouched.warmup(b=3)
    for model, compiles in ((exact, 3), (vouched, 2)):
        for length in (2, 3, 7):
            x, mask = normal(3, length), np.ones((3, length), bool)
            for result, expected in zip(model(x, mask), masked_mean(x, mask), strict=True):
                assert_close(result, expected)
        assert model.stats.compiles == compiles


@pytest.mark.parametrize(
    ("function", "dtype", "padding"),
    [
        (jnp.mean, "float32", 0),
        (lambda ids: jnp.asarray(TABLE)[ids].mean(1), "int32", 1),
        (lambda x: x.cumsum(1).ravel(), "float32", 0),
    ],
    ids=["unmasked", "padded with the id 1", "folded into another axis"],
)
def test_a_wrong_vouch_is_caught_at_warm_up_or_at_the_first_padded_call(function, dtype, padding):
    for use in (lambda model: model.warmup(b=1), lambda model: model(np.full((1, 3), padding, dtype))):
        model = model_of(function, ("b, s", dtype), buckets={"s": [8]}, padding={0: padding})
        for _ in range(2):
            with refused("padding the dimension s changes the results"):
                use(model)


def test_a_bound_input_is_never_padded():
    model = model_of(jnp.add, "b", "b", buckets="auto").bind({0: normal(3)})
    assert_close(model(normal(3)), 2 * normal(3))


def test_a_larger_bucket_serves_while_its_own_compiles(monkeypatch):
    model, release, compile_for = model_of(jnp.sin, "b", buckets="auto"), threading.Event(), compiling.compile_for
    model.warmup(b=16)
    monkeypatch.setattr(compiling, "compile_for", lambda *arguments: release.wait(60) and compile_for(*arguments))
    assert_close(model(normal(3)), np.sin(normal(3)))
    assert model.stats.compiles == 1
    release.set()
    settle(model)
    assert sorted(request.shapes for request, _ in model._runner.engine.memory.items()) == [((4,),), ((16,),)]


def test_calls_go_on_after_the_main_thread_has_returned():
    code = """if True:
        import sys, threading, numpy as np, callmodule
        model = callmodule.load(sys.argv[1].encode(), buckets="auto")
        model(np.ones(8))
        def later():
            threading.main_thread().join()
            model.warmup({"?": 32})
            print(model(np.ones(3)))
        threading.Thread(target=later).start()"""
    assert python(code, NEGATE.decode()) == "[-1. -1. -1.]"
