"""Which dimensions have independent rows."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, assert_close, exported, merged, model_of, normal
from jax import lax
from jax.core import min_dim
from jax.scipy.linalg import solve_triangular

import callmodule
from callmodule._runtime.dispatch import choosing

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


def obstacle(model, name="b"):
    return choosing.reasons(masking := model._runner.engine.masking(), masking.mixing)[name]


@pytest.mark.parametrize("name", SAFE)
def test_ordinary_ops_are_accepted(name):
    assert obstacle(model_of(SAFE[name], "b, 4, 4")) == ""


@pytest.mark.parametrize("name", MIXING)
def test_mixing_ops_are_named(name):
    assert "stablehlo." in obstacle(model_of(MIXING[name], "b, 4, 4"))


@pytest.mark.slow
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


@pytest.mark.parametrize("options", [{"buckets": "auto"}, {"buckets": {"?": [4]}}], ids=str)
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


OTHER_KERNEL = "cpu_csr_sparse_dense_ffi"
"""Any that loads will do, since it is never run."""


def with_kernel(name, attributes="", result="%n, %four, %four"):
    return f"""func.func @main(%x: tensor<?x4x4xf32>) -> tensor<?x4x4xf32> {{
      %size = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?x4x4xf32>) -> tensor<i32>
      %n = stablehlo.reshape %size : (tensor<i32>) -> tensor<1xi32>
      %four = stablehlo.constant dense<4> : tensor<1xi32>
      %shape = stablehlo.concatenate {result}, dim = 0 : (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<3xi32>
      %y = stablehlo.custom_call @{name}(%x, %shape)
        {{{attributes} indices_of_shape_operands = dense<1> : tensor<1xi64>}}
        : (tensor<?x4x4xf32>, tensor<3xi32>) -> tensor<?x4x4xf32>
      return %y : tensor<?x4x4xf32>
    }}""".encode()


def test_a_kernel_is_trusted_only_along_its_batch_axes():
    def is_proved(*arguments, **options):
        return not obstacle(callmodule.load(with_kernel(*arguments, **options)), "?")

    def declaring(count):
        return f'mhlo.frontend_attributes = {{num_batch_dims = "{count}"}},'

    def laid_out(order):
        layout = f"dense<{order}> : tensor<3xindex>"
        return f"operand_layouts = [{layout}, dense<0> : tensor<1xindex>], result_layouts = [{layout}],"

    assert is_proved(OTHER_KERNEL, declaring(1))
    assert not is_proved(OTHER_KERNEL, declaring(0))
    assert not is_proved(OTHER_KERNEL, declaring(1), result="%n, %n, %four")
    assert is_proved("lapack_sorgqr_ffi", laid_out([1, 2, 0]))
    assert not is_proved("lapack_sorgqr_ffi", laid_out([0, 1, 2]))


def test_unknown_kernels_and_mixed_inputs_are_rejected():
    assert f"@{OTHER_KERNEL} mixes rows" in obstacle(callmodule.load(with_kernel(OTHER_KERNEL)), "?")
    assert "not have one row for each" in obstacle(model_of(jnp.sin, "b, b"))
    assert "not have one row for each" in obstacle(model_of(jnp.sin, "2*b"))


@pytest.mark.parametrize("name", ["jax-0.4.30-attention", "jax-0.5.3-conv"])
def test_real_networks_are_accepted(name):
    assert obstacle(callmodule.load(DATA / "cases" / name / "model.jaxexport")) == ""


def definite(x):
    return x @ x.mT + 4 * np.eye(4, dtype="float32")


def own(x):
    return jnp.arange(rows(x))


def picks(x):
    """Some are negative, and some are out of bounds."""
    return (x[:, 0, 0] * 4).astype("int32")


def time_major(x):
    return x.swapaxes(0, 1).reshape(-1, x.shape[2])


def batch_major(folded, x):
    return folded.reshape(x.shape[1], rows(x), -1).swapaxes(0, 1)


def pooled(x, window):
    return jax.grad(lambda y: (lax.reduce_window(y, -jnp.inf, lax.max, window, (1, 1, 2), "SAME") ** 2).sum())(x)


def row(x, i):
    return lax.dynamic_slice_in_dim(x, i, 1)


def put(y, new, i):
    return lax.dynamic_update_slice_in_dim(y, new, i, 0)


def over_rows(x, step, start=0, stop=None):
    return lax.fori_loop(start, rows(x) if stop is None else stop, step, -x)


LOWER = np.linalg.cholesky(definite(W))
# These take [b, 4, 4], or the shape that is given with them.
ACCEPTED = {
    "cholesky and solve": lambda x: (jnp.linalg.cholesky(definite(x)), jnp.linalg.solve(definite(x), x)),
    "inverse and determinant": lambda x: (jnp.linalg.inv(definite(x)), jnp.linalg.det(x), *jnp.linalg.slogdet(x)),
    "qr and eigh": lambda x: (*jnp.linalg.qr(x), *jnp.linalg.eigh(x)),
    "svd": lambda x: tuple(jnp.linalg.svd(x - x.mean(1, keepdims=True) + W)),
    "svd of what padding would make infinite": lambda x: jnp.linalg.svdvals(1 / x),
    "a second batch axis": lambda x: jnp.linalg.cholesky(definite(jnp.stack([x, 2 * x]))),
    "triangular": lambda x: solve_triangular(definite(x), x),
    "one matrix for all": lambda x: (
        jax.vmap(lambda y: solve_triangular(LOWER, y, lower=True))(x),
        lax.linalg.triangular_solve(LOWER, x[:, 0], left_side=False, lower=True),
    ),
    "own row": lambda x: (x[own(x)], x[own(x), picks(x)], x[own(x), 1, picks(x)], x.T[:, picks(x), own(x)]),
    "own row, many picks": lambda x: (
        x[own(x)[:, None], indices(x[:, 0], 4)],
        x[own(x).reshape(-1, 1), np.array([2, 0])],
        x[own(x)[None], indices(x[:, 0], 4).T],
    ),
    "own row updated": lambda x: (
        x.at[own(x), picks(x)].set(x[:, 1]),
        x.at[own(x), picks(x), 2].add(1.0),
        x.at[own(x)[:, None], indices(x[:, 0], 4)].add(x),
    ),
    "time-major": lambda x: batch_major(jax.nn.softmax(time_major(x) @ W + W[0]) * time_major(x), x),
    "time-major, any length": (lambda x: batch_major(jnp.tanh(time_major(x) @ W + W[0]), x), "b, t, 4"),
    "time-major, a longer length": (
        lambda x: batch_major(time_major(y := jnp.concatenate([x, x[:, :1]], 1)) @ W, y),
        "b, t, 4",
    ),
    "time-major, unfolded in steps": lambda x: time_major(x).reshape(2, -1, 2).reshape(4, -1, 4),
    "time-major in a loop": lambda x: batch_major(
        lax.fori_loop(0, 2, lambda _, y: y @ W + time_major(x), jnp.zeros((4 * rows(x), 4))), x
    ),
    "map": lambda x: lax.map(lambda pair: (pair[0] @ W - pair[1].mean(), pair[0].argmax(), W), (x, x[:, 0])),
    "map, any length": (lambda x: lax.map(lambda y: y - y.mean(0), x), "b, t, 4"),
    "map with a branch": lambda x: lax.map(lambda y: lax.cond(y.sum() > 0, jnp.sin, lambda _: W, y), x),
    "map with loops": lambda x: lax.map(lambda y: lax.map(lambda v: jnp.linalg.solve(definite(y), v), y), x),
    "old contents of the same row": lambda x: over_rows(x, lambda i, y: put(y, (row(y, i) * row(x, i))[:, :2], i)),
    "approximate top": lambda x: (
        *lax.approx_max_k(x, 2),
        *lax.approx_min_k(x.T, 2, 0),
        *lax.approx_max_k(x, 2, aggregate_to_topk=False),
    ),
    "gradient of pooling": lambda x: pooled(x, (1, 2, 2)),
}
NEAR_MISSES = {
    "rows of a matrix": lambda x: lax.linalg.lu(x[:, 0])[0],
    "reversed positions": lambda x: x[own(x)[::-1], picks(x)],
    "positions in a table": lambda x: jnp.asarray(TABLE)[own(x), picks(x)],
    "positions as a result": own,
    "positions also as a value": lambda x: x[own(x), picks(x), 0] + own(x),
    "a window at each position": lambda x: lax.gather(
        x, own(x)[:, None], lax.GatherDimensionNumbers((1, 2, 3), (), (0,)), (2, 4, 4), mode="clip"
    ),
    "a table updated": lambda x: jnp.asarray(TABLE).at[own(x), picks(x)].add(1.0),
    "still time-major": lambda x: time_major(x) @ W,
    "still time-major, any length": (time_major, "b, t, 4"),
    "still partly time-major": lambda x: time_major(x).reshape(2, -1, 4),
    "unfolded batch-major, any length": (lambda x: time_major(x).reshape(x.shape), "b, t, 4"),
    "unfolded with more steps": lambda x: time_major(x).reshape(8, -1, 2),
    "unfolded with fewer steps": lambda x: time_major(x).reshape(2, -1, 8),
    "unfolded with other factors": lambda x: time_major(x[:, :3]).reshape(4, -1, 3),
    "unfolded with swapped factors": (lambda x: time_major(x).reshape(4, rows(x), -1), "b, t, 4"),
    "two folds added": lambda x: batch_major(time_major(x) + x.reshape(-1, 4), x),
    "two folds joined": lambda x: batch_major(jnp.concatenate([time_major(x), x.reshape(-1, 4)], 1), x),
    "two folds multiplied": lambda x: batch_major(jnp.einsum("nd,nd->n", time_major(x), x.reshape(-1, 4)), x),
    "two folds in a loop": lambda x: batch_major(lax.fori_loop(0, 2, lambda *_: x.reshape(-1, 4), time_major(x)), x),
    "a pattern for each row": lambda x: batch_major(time_major(x) + jnp.broadcast_to(W, x.shape).reshape(-1, 4), x),
    "a carry": lambda x: lax.scan(lambda total, y: (total + y, total), W, x)[1],
    "a carry that counts": lambda x: lax.scan(lambda count, y: (count + 1, y * count), 0.0, x)[1],
    "the last row": lambda x: lax.scan(lambda _, y: (y, None), W, x)[0],
    "a slice at their number": lambda x: lax.dynamic_slice_in_dim(x, rows(x) - 4, 1, 1),
    "padding by their number": lambda x: lax.pad(x, 0.0, [(0, 0, 0), (rows(x), -rows(x), 0), (0, 0, 0)]),
    "the last count": lambda x: lax.while_loop(lambda i: i < rows(x), lambda i: i + 1, 0),
    "approximate top of the rows": lambda x: lax.approx_max_k(x, 1, 0),
    "approximate top by their number": lambda x: lax.approx_max_k(x, min_dim(rows(x) - 3, 4)),
    "gradient of pooling rows": lambda x: pooled(x, (2, 1, 2)),
}


def with_shape(case):
    return case if isinstance(case, tuple) else (case, "b, 4, 4")


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCEPTED)
def test_merged_calls_get_their_own_results(name):
    function, shape = with_shape(ACCEPTED[name])
    model, is_stacked = (
        model_of(function, shape, buckets="auto"),
        name.startswith(("own row", "time", "map", "old", "one matrix")),
    )
    assert bool(obstacle(model)) == is_stacked
    calls = [[normal(rows, 4, 4, seed=seed)] for seed, rows in enumerate((3, 4) if is_stacked else (1, 2, 4))]
    for (x,), results in zip(calls, merged(model, calls), strict=True):
        for result, expected in zip(results, jax.tree.leaves(jax.jit(function)(x)), strict=True):
            assert_close(result, expected, 1e-3)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_rejected(name):
    assert obstacle(model_of(*with_shape(NEAR_MISSES[name]), constraints=["b >= 4"]))


@pytest.mark.parametrize(
    ("matrix", "is_left", "is_proved"),
    [("?x4x4", "true", True), ("4x4", "false", True), ("?x?", "true", False)],
    ids=["batched", "one matrix for all", "along the solved axis"],
)
def test_the_triangular_solve_of_stablehlo(matrix, is_left, is_proved):
    a, b = f"tensor<{matrix}xf32>", "tensor<?x4x4xf32>" if matrix == "?x4x4" else "tensor<?x4xf32>"
    module = f"""func.func @main(%a: {a}, %b: {b}) -> {b} {{
      %x = "stablehlo.triangular_solve"(%a, %b) {{left_side = {is_left}, lower = true, unit_diagonal = false,
        transpose_a = #stablehlo<transpose NO_TRANSPOSE>}} : ({a}, {b}) -> {b}
      return %x : {b}
    }}"""
    assert (obstacle(callmodule.load(module.encode()), "?") == "") == is_proved
