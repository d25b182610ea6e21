"""A mapped module gives, in each row, what the function gives for that row alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, run_in_plain_jaxlib
from jax import lax

from callmodule import _ir as ir
from callmodule._compiler.passes.inline_calls import InlineCalls
from callmodule._compiler.passes.map_rows import MapRows
from callmodule._ir import parsing

ROWS, POISONED = 4, 1


def floats(*shape, seed=0):
    values = normal(ROWS, *shape, seed=seed)
    values[POISONED] = np.resize([np.nan, np.inf, -np.inf], shape)
    return values


def integers(*shape, below=5, dtype=np.int32, seed=0):
    values = np.random.default_rng([seed, *shape]).integers(0, below, (ROWS, *shape)).astype(dtype)
    values[POISONED] = np.resize(np.array([np.iinfo(dtype).max, np.iinfo(dtype).min], dtype), shape)
    return values


def mapped_text(module, positions, count=ROWS):
    with parsing.opened(module) as parsed:
        InlineCalls().run(parsed)
        MapRows(count, tuple(positions)).run(parsed)
        return str(parsed)


def module_of(function, arguments):
    allowed = [jax.export.DisabledSafetyCheck.custom_call("ours")]
    return jax.export.export(jax.jit(function, keep_unused=True), disabled_checks=allowed)(
        *arguments
    ).mlir_module_serialized


def check(function, arrays, positions):
    """An argument that is not mapped is its array's first row."""
    count, plain = len(arrays[0]), jax.jit(function)
    rows = [[array[row if at in positions else 0] for at, array in enumerate(arrays)] for row in range(count)]
    text = mapped_text(module_of(function, rows[0]), positions, count)
    results = run_in_plain_jaxlib(text, *(array if at in positions else array[0] for at, array in enumerate(arrays)))
    expected = zip(*(jax.tree.leaves(plain(*row)) for row in rows), strict=True)
    for result, wanted in zip(results, map(np.stack, expected), strict=True):
        assert result.dtype == wanted.dtype
        # Which of NaN and the infinities comes out depends on the order of a sum, or of a comparison's operands.
        compared = np.arange(count) != POISONED if any(np.isnan(array).any() for array in arrays) else slice(None)
        assert_close(result[compared], wanted[compared])


def masked_attention(x, size, w):
    scores = jnp.einsum("bqd,bkd->bqk", x @ w, x)
    weights = jax.nn.softmax(jnp.where(jnp.arange(5) < size[0], scores, -jnp.inf))
    return (weights @ x).sum(1) / (2 * size[0] - 1)


def elementwise(x, y, s):
    scalars = lax.select(s > 0, x, y), lax.clamp(-abs(s), x, y), lax.clamp(s, s * s, np.float32(1))
    return *scalars, lax.erf(x), jnp.arcsinh(y), lax.complex(x, y), lax.reduce_precision(x, 5, 10), jnp.arange(3)


def layouts(x, y):
    moved = x.T, x.reshape(3, 2, 2), x[::-1], x[1:, ::2], jnp.broadcast_to(x[:, None], (2, 3, 5, 4))
    narrow = lax.bitcast_convert_type(x, np.uint8)
    return *moved, jnp.concatenate([x, y], 1), narrow, lax.bitcast_convert_type(narrow, np.int32)


def reductions(x, start):
    custom = lax.reduce((x, x * 2), (start, np.float32(0)), lambda a, b: (jnp.maximum(a[0], b[0]), a[1] + b[1]), [1])
    pooled = lax.reduce_window(x, start, lax.max, (2, 2), (1, 2), [(1, 0), (0, 1)], (1, 1), (1, 2))
    return custom, pooled, x.sum(0), x.max(), x.argmax(1), x.cumsum(1)


def pooling_gradient(x):
    return jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 2), "SAME").sum())(x)


def products(x, y):
    paired = lax.dot_general(x, y, (([2], [0]), ([1], [2])))
    return paired, x[0] @ y[..., 0], x[0, 0] @ y[:, 0, 0], jnp.outer(x[0, 0], y[0, 0])


def convolutions(x, k):
    def convolve(x, k, layouts, **options):
        return lax.conv_general_dilated(x, k, (1,), "SAME", dimension_numbers=layouts, **options)

    return (
        convolve(x, k, ("NWC", "WIO", "NWC")),
        convolve(x.transpose(2, 0, 1), k[:, :2], ("CNW", "WIO", "WCN"), feature_group_count=2),
        convolve(x, k, ("NWC", "WIO", "NWC"), batch_group_count=2),
    )


def slices(x, update, start):
    options = {"allow_negative_indices": False}
    starts = (start, jnp.ones((), start.dtype))
    return lax.dynamic_slice(x, starts, (2, 3), **options), lax.dynamic_update_slice(x, update, starts, **options)


def gathers(x, i):
    along = jnp.take_along_axis(x, i, 1)
    return along, x[i], x[:, i], x[i[0], i[1]], x.at[jnp.sort(i[0])].get(mode="clip", indices_are_sorted=True)


def scatters(x, i, u):
    along = jax.vmap(lambda x, i, u: x.at[i].add(u))(x, i, u)
    return along, x.at[:, i[0]].max(u), x.at[i[:, 0], i[:, 1]].multiply(u[:, 0]), x.at[i[0, 0]].set(u[:, 0])


def counted_loop(x, w):
    def step(carry, row):
        a, b, c = carry
        return (b, c, jnp.tanh(a @ w + row)), a.sum()

    return lax.scan(step, (jnp.zeros(3), jnp.ones(3), w[0]), x)


def uneven_loop(size, x):
    return lax.while_loop(lambda c: c[0] < size % 7, lambda c: (c[0] + 1, c[1] * 2 + x[c[0] % 3]), (0, x))


def nested_loops(n):
    """The inner loop never ends for 0, where the outer one stops."""

    def step(carry):
        n, total = carry
        return n - 1, lax.while_loop(lambda c: c[0] != 1, lambda c: (c[0] // 2, c[1] + 1), (n, total))[1]

    return lax.while_loop(lambda carry: carry[0] > 0, step, (n, 0))


def branches(x, w, index):
    return lax.switch(index, [lambda: (x * w, w), lambda: (w, -w), lambda: (x, w * 2)])


TEXT, MATRIX = floats(1, 5, 3), floats(3, 4)
# Each function is tried with every choice of its arguments mapped.
IN_EVERY_WAY = {
    "products": (products, floats(2, 3, 4), floats(4, 5, 3)),
    "convolutions": (convolutions, floats(2, 5, 4), floats(3, 4, 2)),
    "pad": (lambda x, v: lax.pad(x, v, [(1, -1, 1), (0, 2, 0)]), MATRIX, floats()),
    "reductions": (reductions, MATRIX, floats()),
    "slices": (slices, floats(5, 4), floats(2, 2), np.int32([1, -(2**31), 2**31 - 1, 4])),
    "gathers": (gathers, floats(4, 4), integers(4, 2)),
    "scatters": (scatters, floats(4, 4), integers(4, 2), floats(4, 2)),
    "sort": (lambda k, v: (lax.sort((k, v), 0, num_keys=2), jnp.argsort(v)), integers(3, 4), MATRIX),
    "barrier": (lambda x, y: lax.optimization_barrier((x, y)), MATRIX, floats(2)),
    "uneven loop": (uneven_loop, np.int32([3, 2**31 - 1, 0, 6]), floats(3)),
}
# These are tried with the listed arguments mapped.
CASES = {
    "attention": (masked_attention, [TEXT, np.int32([[2], [-9], [5], [1]]), floats(3, 3)], [0, 1]),
    "elementwise": (elementwise, [MATRIX, floats(3, 4, seed=1), floats()], [0]),
    "scalar operands": (elementwise, [MATRIX, floats(3, 4, seed=1), floats()], [1, 2]),
    "layouts": (layouts, [MATRIX, floats(3, 2)], [0]),
    "pooling gradient": (pooling_gradient, [MATRIX], [0]),
    "top k": (lambda x: (lax.top_k(x, 2), lax.top_k(x[0], 1)), [MATRIX], [0]),
    "fft": (lambda x: (jnp.fft.fft2(x), jnp.fft.irfft(jnp.fft.rfft(x))), [MATRIX], [0]),
    "random bits": (lambda key: lax.rng_bit_generator(key, (3,)), [integers(4, dtype=np.uint32)], [0]),
    "unsigned starts": (slices, [normal(ROWS, 5, 4), normal(ROWS, 2, 2), integers(dtype=np.uint32)], [0, 2]),
    "wild gathers": (gathers, [normal(ROWS, 4, 4), integers(4, 2)], [0, 1]),
    "wild scatters": (scatters, [normal(ROWS, 4, 4), integers(4, 2), normal(ROWS, 4, 2)], [0, 1, 2]),
    "counted loop": (counted_loop, [floats(5, 3), floats(3, 3)], [0]),
    "nested loops": (nested_loops, [np.int32([3, -5, 0, 9])], [0]),
    **{f"branch {n}": (branches, [MATRIX, floats(3, 4, seed=1), np.int32([n] * ROWS)], [0]) for n in (0, 1)},
    "chosen branches": (branches, [MATRIX, floats(3, 4, seed=1), np.int32([2, -1, 0, 1])], [0, 2]),
    "nothing mapped": (jnp.sin, [MATRIX], []),
}
for name, (function, *arrays) in IN_EVERY_WAY.items():
    for size in range(1, len(arrays) + 1):
        for positions in itertools.combinations(range(len(arrays)), size):
            CASES[f"{name} {positions}"] = (function, arrays, positions)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_row_is_computed_alone(name):
    check(*CASES[name])


def test_more_rows_than_the_type_of_the_indices_can_count():
    def function(x, i):
        read = lax.gather(x, i, lax.GatherDimensionNumbers((), (0,), (0,)), (1,), mode="promise_in_bounds")
        return read, lax.scatter_add(x, i, read, lax.ScatterDimensionNumbers((), (0,), (0,)))

    check(function, [normal(300, 3), (np.arange(300) % 3).astype(np.int8).reshape(300, 1, 1)], [0, 1])


def test_an_axis_longer_than_the_type_of_the_starts_can_count():
    """jaxlib 0.10 clamps such a start wrongly for a single row, so NumPy gives the expected values."""
    x, update, starts = normal(ROWS, 300, 4), normal(2, 2), np.int8([3, 127, -128, 60])
    text = mapped_text(module_of(slices, [x[0], update, starts[0]]), [0, 2])
    read, written = run_in_plain_jaxlib(text, x, update, starts)
    for row, start in enumerate([3, 127, 0, 60]):
        expected = x[row].copy()
        expected[start : start + 2, 1:3] = update
        assert_close(read[row], x[row, start : start + 2, 1:])
        assert_close(written[row], expected)


NOT_FROM_JAX = b"""
func.func @main(%a: tensor<3x3xf32>, %b: tensor<3x2xf32>, %flag: tensor<i1>)
    -> (tensor<3x3xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<3x1xf32>) {
  %root = stablehlo.cholesky %a, lower = true : tensor<3x3xf32>
  %solved = "stablehlo.triangular_solve"(%root, %b) {left_side = true, lower = true, unit_diagonal = false,
      transpose_a = #stablehlo<transpose NO_TRANSPOSE>} : (tensor<3x3xf32>, tensor<3x2xf32>) -> tensor<3x2xf32>
  %product = stablehlo.dot %a, %b : (tensor<3x3xf32>, tensor<3x2xf32>) -> tensor<3x2xf32>
  %sum = "stablehlo.map"(%product, %b) ({
  ^bb0(%x: tensor<f32>, %y: tensor<f32>):
    %z = stablehlo.add %x, %y : tensor<f32>
    stablehlo.return %z : tensor<f32>
  }) {dimensions = array<i64: 0, 1>} : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x2xf32>
  %erf = stablehlo.custom_call @mhlo.erf(%solved) {mhlo.attributes = {}, mhlo.version = 1 : i64}
      : (tensor<3x2xf32>) -> tensor<3x2xf32>
  %chosen = "stablehlo.if"(%flag) ({
    %tan = chlo.tan %solved : tensor<3x2xf32> -> tensor<3x2xf32>
    stablehlo.return %tan : tensor<3x2xf32>
  }, {
    stablehlo.return %b : tensor<3x2xf32>
  }) : (tensor<i1>) -> tensor<3x2xf32>
  %top:2 = stablehlo.custom_call @mhlo.topk(%product) {mhlo.attributes = {k = 1 : i64, largest = true},
      mhlo.version = 1 : i64} : (tensor<3x2xf32>) -> (tensor<3x1xf32>, tensor<3x1xi32>)
  return %root, %solved, %sum, %erf, %chosen, %top#0
      : tensor<3x3xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<3x1xf32>
}"""


def test_ops_that_jax_does_not_export_for_the_cpu():
    jax.scipy.linalg.solve_triangular(np.eye(2), np.ones(2))  # This initialises LAPACK, which XLA calls.
    roots, b, flag = floats(3, 3), normal(3, 2), np.bool_(True)
    with np.errstate(invalid="ignore"):
        squares = roots @ roots.transpose(0, 2, 1) + np.eye(3, dtype=np.float32)
    results = run_in_plain_jaxlib(mapped_text(NOT_FROM_JAX, [0]), squares, b, flag)
    for row in set(range(ROWS)) - {POISONED}:
        root, product = np.linalg.cholesky(squares[row]), squares[row] @ b
        solved = np.linalg.solve(root, b)
        expected = [solved, product + b, lax.erf(solved), np.tan(solved), product.max(1, keepdims=True)]
        assert_close(np.tril(results[0][row]), root)
        for result, wanted in zip(results[1:], expected, strict=True):
            assert_close(result[row], wanted)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jax.ffi.ffi_call("ours", x)(x), "@ours cannot be mapped over rows: there is no rule"),
        (lambda x: lax.cond(x[0, 0] > 0, jnp.linalg.svdvals, jnp.diag, x), "stablehlo.case .* may not end"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ir.ModuleError, match=message):
        mapped_text(module_of(function, [normal(2, 2)]), [0])
