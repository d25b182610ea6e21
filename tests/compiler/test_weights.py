"""Lifting weights, and computing once what depends on them alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import (
    assert_close,
    exported,
    kernels_of,
    model_of,
    normal,
    ops_in_each_call,
    optimized,
    refused,
    weights_of,
)

import callmodule
from callmodule._xla.client import Devices

W, V = normal(64, 64) / 8, normal(64, 64, seed=1) / 8
Q = np.random.default_rng(0).integers(-8, 8, (64, 64), np.int8)


def dequantized():
    return jnp.asarray(Q).astype("float32") * jnp.linspace(0.01, 0.02, 64)


FUNCTIONS = {
    "nested calls": lambda x: jax.jit(lambda x, w: jax.jit(lambda v: x @ v.T)(w))(x, jnp.asarray(W)),
    "dequantized": lambda x: x @ jax.jit(dequantized)().T,
    "fori_loop": lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x @ jnp.asarray(W).T, x),
    "nested scans": lambda x: jax.lax.scan(
        lambda x, _: jax.lax.scan(lambda y, _: (y @ dequantized().T, None), x, length=2), x, length=2
    )[0],
    "branch": lambda x: jax.lax.cond(x[0, 0] > -9, lambda: x @ jnp.asarray(W).T, lambda: x),
    "merged adapter": lambda x: x @ (jnp.asarray(W) + jnp.asarray(V)[:, :4] @ jnp.asarray(W)[:4]).T,
    "inverse": lambda x: x @ jnp.linalg.inv(jnp.asarray(W) + 3 * jnp.eye(64)).T,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_depends_on_weights_alone_leaves_the_call(name):
    model = model_of(FUNCTIONS[name], "b, 64")
    for rows in (1, 50):
        assert_close(model(normal(rows, 64)), FUNCTIONS[name](normal(rows, 64)))
    # For one row these loops stay with XLA, which has no use for panels.
    assert weights_of(model) == [
        ((64, 64) if name in ("inverse", "fori_loop", "nested scans") else (4, 64, 16), "float32")
    ]
    assert (kernels_of(model), ops_in_each_call(model).count("dot_general")) == (["product"], 1)
    assert "transpose" not in optimized(model)
    assert len(model._runner.engine.prepared.module) < W.nbytes / 4


def test_broadcasts_and_splats_are_not_stored():
    bias = normal(300)
    model = model_of(lambda x: x + jnp.asarray(bias) * 2 + np.ones((500, 300), "f4"), "500, 300")
    assert_close(model(normal(500, 300)), normal(500, 300) + bias * 2 + 1)
    assert [shape[-1] for shape, _ in weights_of(model)] == [300] == [np.prod(weights_of(model)[0][0])]


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, "complex64", "bool", "float16", "uint8"]
)
def test_weights_of_every_kind(dtype):
    table = (abs(Q) % 5 * (1 + 1j if dtype == "complex64" else 1)).astype(dtype)
    data = exported(lambda ids: jnp.asarray(table)[ids], ("b", "int32"))
    for _ in ("cold", "from the cache"):
        model = callmodule.load(data)
        assert model([3, 63]).tobytes() == table[[3, 63]].tobytes()
        assert weights_of(model) == [((64, 64), np.dtype(dtype).name)]


def test_constants_that_a_per_element_region_uses_stay():
    values = ", ".join(str(n * n) for n in range(300))
    model = callmodule.load(
        f"""func.func @main(%x: tensor<3xi32>) -> tensor<3xi32> {{
      %0 = "stablehlo.map"(%x) ({{
      ^bb0(%i: tensor<i32>):
        %table = stablehlo.constant dense<[{values}]> : tensor<300xi32>
        %one = stablehlo.dynamic_slice %table, %i, sizes = [1] : (tensor<300xi32>, tensor<i32>) -> tensor<1xi32>
        %r = stablehlo.reshape %one : (tensor<1xi32>) -> tensor<i32>
        stablehlo.return %r : tensor<i32>
      }}) {{dimensions = array<i64: 0>}} : (tensor<3xi32>) -> tensor<3xi32>
      return %0 : tensor<3xi32>
    }}""".encode()
    )
    assert (model([2, 10, 299]).tolist(), weights_of(model)) == ([4, 100, 299**2], [])


@pytest.fixture
def uploads(monkeypatch):
    """The size of each array that goes to a device."""
    sizes, put = [], Devices.put
    monkeypatch.setattr(
        Devices, "put", lambda self, array, *a, **k: (sizes.append(array.size), put(self, array, *a, **k))[1]
    )
    return sizes


def test_all_shapes_share_one_copy(uploads):
    model = model_of(lambda x: x @ W, "b, 64")
    for rows in (1, 2, 3, 2):
        assert_close(model(normal(rows, 64)), normal(rows, 64) @ W)
    assert uploads.count(W.size) == 1


def test_large_weights_get_ready_in_the_background(cache):
    large = normal(64, 40_000)
    data = exported(lambda x: x @ jnp.asarray(large).T, "b, 40000")
    for step in ("cold", "from the cache", "with its weights gone", "from the cache"):
        if "gone" in step:
            next(cache.glob("weights-*")).unlink()
        assert_close(callmodule.load(data)(normal(1, 40_000)), normal(1, 40_000) @ large.T, 1e-2)
        assert len(list(cache.glob("weights-*"))) == 1
    assert next(cache.glob("executable-*")).stat().st_size < large.nbytes / 100


def test_bind(uploads):
    data = jax.export.export(jax.jit(lambda params, x, *, gain: gain * x @ params["dense"]["w"] + params["b"]))(
        {"dense": {"w": W}, "b": V[0]}, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 64"), "float32"), gain=1.0
    )
    model, w = callmodule.load(data.serialize()), W.copy()
    bound = model.bind({"dense.w": w, 0: V[0]})
    w[:] = 0
    assert [spec.name for spec in bound.inputs] == ["arg1", "gain"]
    for rows in (2, 3, 2):
        assert_close(bound(normal(rows, 64), gain=2), 2 * normal(rows, 64) @ W + V[0])
    assert_close(bound.bind({"gain": 0})(normal(1, 64)), V[:1])
    assert (uploads.count(W.size), len(model.inputs), model.stats.compiles) == (1, 4, 3)
    for values, message in (
        ({"nope": 1}, "no input 'nope'"),
        ({"w": V[0]}, "wrong shape"),
        ({"b": V[0], 0: V[0]}, "both mean"),
    ):
        with refused(message):
            model.bind(values)


def test_results_stay_on_the_device_and_donation_is_asked_for(uploads):
    model, state = model_of(lambda state, x: (state + x, state.sum()), "n", ""), np.zeros(1000, "f4")
    kept, _ = model.on_device()(state, 1)
    model.on_device()(kept, 1)
    assert isinstance(kept, callmodule.DeviceArray) and np.asarray(kept)[0] == 1
    step, current = model.on_device(donate=["arg0"]), state
    for _ in range(5):
        previous, (current, total) = current, step(current, 2)
    assert (np.asarray(current)[0], np.asarray(total), state.any(), uploads.count(1000)) == (10, 8000, False, 2)
    assert model(current, 1)[0][0] == 11
    for use in (lambda: step(previous, 1), lambda: np.asarray(previous)):
        with refused("was donated"):
            use()


def test_a_donation_waits_for_a_read_in_another_thread(monkeypatch):
    step = model_of(lambda state: state + 1, "n").on_device(donate=[0])
    state, fetch, has_address, has_donated = (
        step(np.zeros(1000, "f4")),
        Devices.fetch,
        *(threading.Event() for _ in "12"),
    )

    def slow_fetch(*arguments):
        view = fetch(*arguments)
        has_address.set()
        has_donated.wait(0.5)
        return view

    monkeypatch.setattr(Devices, "fetch", slow_fetch)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(np.asarray, state)
        has_address.wait()
        following = step(state)
        has_donated.set()
        assert (set(reading.result()), set(np.asarray(following))) == ({1}, {2})


def test_a_call_that_races_with_a_donation_gets_the_old_value_or_a_refusal():
    model = model_of(lambda state: state + 1, "n")
    step, total = model.on_device(donate=[0]), model_of(lambda state: (state.min(), state.max()), "n")
    state = step(np.zeros(500_000, "f4"))
    with ThreadPoolExecutor(2) as pool:
        for count in range(1, 200):
            reading, donation = pool.submit(total, state), pool.submit(step, state)
            assert isinstance(reading.exception(), callmodule.CallModuleError) or reading.result() == (count, count)
            state = donation.result()


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_kernel_larger_than_its_image_is_not_reversed_in_every_call(size):
    kernel = normal(3, 3, 8, 8)

    def function(x):
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    model, x = model_of(function, f"b, {size}, {size}, 8"), normal(2, size, size, 8)
    assert_close(model(x), function(x))
    ((_, executable),) = model._runner.engine.memory.items()
    assert " reverse(" not in executable.loaded.hlo_modules()[0].to_string()


def test_a_size_cut_from_a_large_table_is_still_folded():
    model = callmodule.load(
        f"""func.func @main() -> tensor<?xi32> {{
      %table = stablehlo.constant dense<{list(range(300))}> : tensor<300xi32>
      %size = stablehlo.slice %table [3:4] : (tensor<300xi32>) -> tensor<1xi32>
      %0 = stablehlo.dynamic_iota %size, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>
      return %0 : tensor<?xi32>
    }}""".encode()
    )
    assert model().tolist() == [0, 1, 2]
