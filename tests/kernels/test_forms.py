"""Narrow weights: those that lose nothing, and those that `precision` rounds. The table of cases has their layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, exported, kernels_of, model_of, normal, optimized, poisoned, weights_of

import callmodule

W = normal(96, 80) / 9
CODES = np.random.default_rng(0).integers(-128, 128, (96, 80), np.int8)
QUANTIZED = [("5x96", "i8:f32, 0.5:-7"), ("96x80", "i8:f32, 0.25"), ("5x80", "i32:f32, 0.125")]
PRECISIONS = {"bfloat16": 16, "int8": 8.5, "int4": 4.5}


def bits_for_each(model, count):
    return 8 * sum(each.as_weight().nbytes for each in model._runner.engine.weights.resident()) / count


def rounded(array, dtype):
    return array.astype(dtype).astype(np.float32)


def with_last(array, value):
    array = array.copy()
    array.flat[-1] = value
    return array


def scaled(codes, scales):
    return lambda: jnp.asarray(codes).astype("f4") * scales


EXACT = {
    "bfloat16": (lambda: rounded(W, jnp.bfloat16), "bfloat16"),
    "float16": (lambda: rounded(W, "f2"), "float16"),
    "subnormal float16": (lambda: rounded(W * 1e-3, "f2"), "float16"),
    "with an infinity": (lambda: with_last(rounded(W, "f2"), np.inf), "float16"),
    "but for the last": (lambda: with_last(rounded(W, jnp.bfloat16), 1 / 3), "float32"),
    "too large for float16": (lambda: with_last(rounded(W, "f2"), 2**17), "float32"),
    "8-bit floats": (lambda: jnp.asarray(W.astype(jnp.float8_e4m3fn)).astype("f4"), "bfloat16"),
    "one scale": (scaled(CODES, np.float32(0.003)), "int8"),
    "scales for columns": (scaled(CODES, normal(80) / 99), "int8"),
    "scales for groups": (scaled(CODES, np.repeat(normal(3, 80) / 99, 32, 0)), "int8"),
    "scales for terms": (scaled(CODES, normal(96, 1) / 99), "float32"),
    "a scale that is NaN": (scaled(CODES, with_last(normal(80) / 99, np.nan)), "int8"),
    "4-bit codes": (scaled((CODES // 16).astype(jnp.int4), normal(80) / 9), "int8"),
    "codes that span 9 bits": (scaled(np.int16(CODES) * 2 + 1, normal(80) / 99), "float32"),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_weight_that_loses_nothing_gives_the_bits_of_a_passed_one(name):
    weight, stored_as = EXACT[name]
    model, passed = model_of(lambda x: x @ weight(), "b, 96"), model_of(jnp.matmul, "b, 96", "96, 80")
    for x in (normal(1, 96), normal(31, 96), np.round(normal(31, 96) * 9), with_last(normal(31, 96) * 1e30, np.nan)):
        np.testing.assert_array_equal(model(x), passed(x, weight()))
    assert max(weights_of(model), key=lambda pair: np.prod(pair[0])) == ((5, 96, 16), stored_as)


def test_other_values_in_a_bound_weight_get_their_own_type():
    model, x = model_of(lambda x, w: x @ w, "3, 192", "192, 96"), normal(3, 192)
    for dtype in ("bfloat16", "float32", "float16", "bfloat16"):
        weight = rounded(normal(192, 96), dtype)
        assert_close((bound := model.bind({1: weight}))(x), np.float64(x) @ weight)
        assert weights_of(bound) == [((6, 192, 16), dtype)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_module_in_16_bits(dtype):
    table, stack, kernel = (np.round(normal(*s) * 3).astype(dtype) for s in [(48, 96), (2, 96, 96), (3, 96, 96)])

    def function(ids, take=jnp.asarray):
        x = jax.lax.conv_general_dilated(take(table)[ids], take(kernel), [1], "SAME", None, None, ("NWC", "WIO", "NWC"))
        x = jax.lax.scan(lambda x, w: (jnp.sign(x) @ w.T, 0), x, take(stack))[0]
        return jnp.sign(x) @ take(table).T

    model, ids = model_of(function, ("b, 9", "int32")), np.int32(np.arange(18).reshape(2, 9) * 2)
    expected = function(ids, take=lambda array: jnp.asarray(array, "f4")).astype(dtype)
    np.testing.assert_array_equal(model(ids), expected, strict=True)
    assert kernels_of(model) == ["product", "convolution", "product"]
    assert bits_for_each(model, table.size + stack.size + kernel.size) == 16


def test_sums_of_bytes_are_exact_past_what_a_float_holds():
    weight, x = np.full((5001, 17), -128, np.int8), np.full((7, 5001), -128, np.int8)
    weight[::2, 1:], x[1:, ::3] = 127, -127
    model = model_of(lambda x: jnp.matmul(x, weight, preferred_element_type="i4"), ("b, 5001", "int8"))
    np.testing.assert_array_equal(model(x), np.int32(x) @ weight, strict=True)
    assert kernels_of(model) == ["product"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_rounded_weight_is_stored_once_and_never_widened(precision):
    model = model_of(lambda x: x @ jnp.asarray(W.T.copy()).T, "b, 96", precision=precision)
    model(normal(9, 96))
    assert (bits_for_each(model, W.size), kernels_of(model)) == (PRECISIONS[precision], ["product"])
    assert "fusion(" not in optimized(model)


def signs(*shape):
    """Equal magnitudes, in the patterns that fill a block's sums the most."""
    patterns = [
        [1],
        [-1],
        [1, 1, -1, -1],
        [1, 1, 0, 0],
        [0, 0, 1, 1],
        [1, 0],
        [1] + [0] * 7,
        [1, 1] + [0] * 14,
        [1] + [0] * 31,
    ]
    return np.float32([np.resize(each, shape[1]) for each in patterns])[np.arange(shape[0]) % len(patterns)]


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_fullest_blocks_do_not_overflow(precision):
    x, weight = np.vstack([signs(9, 64), -signs(9, 64)]), signs(36, 64).T * np.repeat(np.float32([1, -1, 0.997, 3]), 9)
    result = model_of(lambda x: x @ weight, "b, 64", precision=precision)(x)
    bound = abs(x) @ abs(weight) * (0.03 if precision == "int8" else 0.14)
    assert (abs(result - x @ weight) <= bound).all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rows_of_any_size_and_a_few_huge_channels(precision):
    weight, x = W.copy(), normal(5, 96)
    model = model_of(lambda x: x @ weight, "b, 96", precision=precision)
    for power in (-112, 124):
        assert_close(model(x * 2.0**power) / 2.0**power, model(x), 1e-3)
    weight[:32] = 0
    model, loud = model_of(lambda x: x @ weight, "b, 96", precision=precision), x.copy()
    loud[:, 7] = 1e30
    np.testing.assert_array_equal(model(loud), model(x))
    np.testing.assert_array_equal(model(x[3:4]), model(x)[3:4])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_kernels_read_what_the_module_restores(precision):
    """A row with one term is not rounded, so this shows each weight."""
    data, x = exported(lambda x: x @ W[:70], "b, 70"), np.eye(70, dtype=np.float32)
    with pytest.warns(UserWarning, match="only rounds the weights"):
        restored = callmodule.load(data, precision=precision, strict_numerics=True)(x)
    assert_close(callmodule.load(data, precision=precision)(x), restored, 1e-6)
    assert 0 < abs(restored - W[:70]).max() < abs(W).max() / {"bfloat16": 256, "int8": 128, "int4": 7.9}[precision]


@pytest.mark.parametrize(
    ("precision", "is_tied", "bits", "error"),
    [
        *((None, is_tied, 16, 0) for is_tied in (False, True)),
        *(("int8", is_tied, 8.5, 0.03) for is_tied in (False, True)),
        ("int4", False, 4.5, 0.6),
        ("int4", True, 8.5, 0.03),
    ],
)
def test_embeddings(precision, is_tied, bits, error):
    def function(ids):
        rows = jnp.take(table, ids, axis=0, mode="clip")
        return rows, (rows @ jnp.transpose(table) if is_tied else rows).argmax(-1)

    table, ids = rounded(normal(4096, 192), jnp.bfloat16), np.int32([[0, 15, 16], [4095, 4096, -3], [33, 1000, 7]])
    model = model_of(function, ("b, s", "int32"), precision=precision, buckets={"b": [4], "s": [8]})
    with poisoned():
        rows, nearest = model(ids)
    assert abs(rows - table[ids.clip(0, 4095)]).max() <= error
    np.testing.assert_array_equal(nearest, ids.clip(0, 4095) if is_tied else rows.argmax(-1))
    assert (bits_for_each(model, table.size), "[4,8,192]" in optimized(model)) == (bits, True)


@pytest.mark.parametrize(("precision", "bits", "error"), [("bfloat16", 16, 0), ("int8", 8.5, 0.03)])
def test_an_embedding_whose_indices_have_no_vector_axis_as_torch_mlir_writes_it(precision, bits, error):
    module = b"""func.func @main(%ids: tensor<?x?xi64>, %table: tensor<512x64xf32>) -> tensor<?x?x64xf32> {
      %0 = "stablehlo.gather"(%table, %ids) {slice_sizes = array<i64: 1, 64>, dimension_numbers = #stablehlo.gather<
        offset_dims = [2], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 2>}
        : (tensor<512x64xf32>, tensor<?x?xi64>) -> tensor<?x?x64xf32>
      return %0 : tensor<?x?x64xf32>
    }"""
    table, ids = rounded(normal(512, 64), jnp.bfloat16), np.int64([[0, 511, 2**40], [-3, 16, 17], [5, 4, 3]])
    model = callmodule.load(module, weights={"arg1": table}, precision=precision, buckets="auto")
    with poisoned():
        for part in (ids, ids[:, :1]):
            assert abs(model(part) - table[part.clip(0, 511)]).max() <= error
    assert bits_for_each(model, table.size) == bits and not model._runner.engine.masking().obstacles


@pytest.mark.parametrize(
    ("dtype", "given"), [("bfloat16", "float32"), ("float16", "float32"), ("bfloat16", "bfloat16")]
)
def test_a_bundle_holds_only_the_narrow_weights(tmp_path, dtype, given):
    table, weight = (normal(*shape).astype(dtype).astype(given) for shape in [(600, 128), (128, 512)])
    model, ids = model_of(lambda ids: jnp.asarray(table)[ids] @ weight, ("3", "int32")), np.int32([0, 599, 17])
    result = model(ids)
    model.save(tmp_path / "a.bundle")
    assert (tmp_path / "a.bundle").stat().st_size < 2.3 * (table.size + weight.size)
    np.testing.assert_array_equal(callmodule.load(tmp_path / "a.bundle", compile_on_call=False)(ids), result)
    with pytest.warns(UserWarning, match="compiled again"):
        anew = callmodule.load(tmp_path / "a.bundle", strict_numerics=True, cache_dir=False)
    assert_close(
        np.float32(anew(ids)), np.float32(table)[ids] @ np.float32(weight), 1e-4 if given == "float32" else 0.01
    )


@pytest.mark.filterwarnings("ignore:the precision int4 only rounds")
@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_precision_applies_to_a_module_in_16_bits(dtype, is_strict):
    def function(ids, x):
        return jnp.asarray(table)[ids], x @ weight

    table, weight, inputs = W.T.astype(dtype), W.astype(dtype), (np.int32([5, 0]), np.eye(96, dtype=dtype))
    model = model_of(function, ("2", "int32"), ("96, 96", dtype), precision="int4", strict_numerics=is_strict)
    rows, restored = map(np.float32, model(*inputs))
    assert 0 < abs(rows - table[[5, 0]]).max() < 0.004 < abs(restored - weight).max() < 0.07


@pytest.mark.parametrize("width", [1, 4, 31])
def test_a_narrow_table_is_not_rounded(width):
    table, ids = np.round(normal(300, width) * 999), np.int32([7, 299])
    with pytest.warns(UserWarning, match="changes nothing"):
        model = model_of(lambda ids: jnp.asarray(table)[ids], ("2", "int32"), precision="int8")
    np.testing.assert_array_equal(model(ids), table[ids])


def test_a_quantized_product_with_a_zero_point():
    x, weight, sums = (f"tensor<{shape}x!quant.uniform<{how}>>" for shape, how in QUANTIZED)
    model = callmodule.load(
        f"""func.func @main(%x: {x}) -> {sums} {{
      %w = "stablehlo.constant"() {{value = dense<{CODES.tolist()}> : tensor<96x80xi8>}} : () -> {weight}
      %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : ({x}, {weight}) -> {sums}
      return %0 : {sums}
    }}""".encode()
    )
    np.testing.assert_array_equal(model(CODES.T[:5]), (np.int32(CODES.T[:5]) + 7) @ CODES, strict=True)
    assert kernels_of(model) == ["product"]
