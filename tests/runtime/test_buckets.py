"""Buckets, which pad calls so that few sizes are compiled."""

import itertools
import math
import random
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEGATE, assert_close, cli, exported, merged, model_of, normal, poisoned, python, refused

import callmodule
from callmodule._runtime import arrays, compiling, refitting
from callmodule._runtime.compiles import Later
from callmodule._runtime.dispatch.merging import Merger
from callmodule._xla.client import Aval

W = normal(4, 4) / 2


def settle(model):
    model._runner.engine.later.wait()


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


def shapes_in_memory(model):
    settle(model)
    return sorted(request.shapes[0] for request, _ in model._runner.engine.memory.items())


def attend(x):
    return jax.nn.softmax(x @ x.mT, -1) @ x - x.mean(1, keepdims=True)


def test_a_length_is_padded_with_no_options_and_plain_load_stays_exact():
    data = exported(attend, "b, s, 4")
    padded, plain = callmodule.load(data, buckets="auto"), callmodule.load(data)
    for shape in itertools.product((3, 4), range(9, 17), [4]):
        assert_close(padded(normal(*shape)), attend(normal(*shape)))
    assert (shapes_in_memory(padded), padded.stats.compiles) == ([(4, 16, 4)], 1)
    plain(normal(3, 9, 4))
    assert [request.shapes for request, _ in plain._runner.engine.memory.items()] == [((3, 9, 4),)]


def test_after_a_warm_up_no_call_waits_for_a_compile(monkeypatch):
    model, waiting, compile_for = model_of(attend, "b, s, 4", buckets="auto"), [], compiling.compile_for
    model.warmup(b=8, s=128)

    def compile_noting_the_thread(*arguments):
        waiting.append(threading.current_thread() is threading.main_thread())
        return compile_for(*arguments)

    monkeypatch.setattr(compiling, "compile_for", compile_noting_the_thread)
    for shape in ((1, 1, 4), (3, 100, 4), (8, 5, 4)):
        assert_close(model(normal(*shape)), attend(normal(*shape)))
    assert shapes_in_memory(model) == [(1, 1, 4), (4, 128, 4), (8, 8, 4), (8, 128, 4)]
    assert waiting == [False] * 3


def test_a_restart_pads_without_mlir(tmp_path):
    (tmp_path / "model").write_bytes(exported(jnp.mean, "s", constraints=["s <= 9"]))
    code = """if True:
        import sys, callmodule
        model = callmodule.load(sys.argv[1], buckets="auto")
        print(model(range(int(sys.argv[2]))), model.stats.compiles, "jaxlib.mlir.ir" in sys.modules)"""
    assert [python(code, tmp_path / "model", size) for size in (5, 7)] == ["2.0 1 True", "3.0 0 False"]


@pytest.mark.parametrize(("room", "expected"), [(9, [(33,), (40,), (64,)]), (1, [(64,)])])
def test_padding_that_has_cost_more_than_a_compile_gets_a_tighter_executable(room, expected):
    model = model_of(jnp.mean, "s", buckets="auto", max_executables=room)
    model.warmup(s=64)
    for size in (*range(33, 65), *[33] * 8):
        for _, executable in model._runner.engine.memory.items():
            executable.compile_seconds = 0
        assert_close(model(normal(size)), normal(size).mean())
        settle(model)
        assert size == 33 or model.stats.compiles == 1
    assert shapes_in_memory(model) == expected


def test_padding_that_has_cost_less_than_a_compile_stays():
    model = model_of(jnp.mean, "s", buckets="auto")
    model.warmup(s=64)
    for _, executable in model._runner.engine.memory.items():
        executable.compile_seconds = math.inf
    for _ in range(50):
        model(normal(33))
    assert shapes_in_memory(model) == [(64,)]


def decode(w, cache, token):
    cache = jnp.concatenate([cache, token[:, None] @ w], 1)
    return cache, jnp.einsum("bt,btd->bd", jax.nn.softmax(jnp.einsum("bd,btd->bt", token, cache)), cache)


@pytest.mark.slow
@pytest.mark.parametrize("donate", [[], ["arg1"]])
def test_a_decode_loop_with_a_growing_cache_compiles_once_for_each_bucket(donate, monkeypatch):
    copies, refitted = [], arrays.refitted
    monkeypatch.setattr(arrays, "refitted", lambda *given: copies.append(given[2]) or refitted(*given))
    model = model_of(decode, "4, 4", "b, t, 4", "b, 4", buckets="auto")
    step, expected = model.bind({0: W}).on_device(donate=donate), (normal(3, 3, 4), normal(3, 4))
    found = tuple(map(callmodule.to_device, expected))
    for _ in range(20):
        old, found, expected = found, step(*found), decode(W, *expected)
        for result, wanted in zip(found, expected, strict=True):
            assert isinstance(result, callmodule.DeviceArray) and result.shape == wanted.shape
            assert_close(np.asarray(result), wanted)
        assert ("donated" in repr(old[0])) == bool(donate)
    assert model.stats.compiles == len([4, 8, 16, 32])
    assert copies == [(4, 5, 4), (4, 4), (4, 9, 4), (4, 17, 4), (4, 33, 4)], "only a new bucket takes a copy"


def test_a_padded_device_array_is_its_true_self_everywhere():
    x = normal(3, 5)
    result = model_of(lambda x: x / x.sum(), "b, s", buckets="auto").on_device()(x)
    assert callmodule.compare(x / x.sum(), result) and not callmodule.compare(x, result)
    for options in ({}, {"buckets": {"s": [6]}}, {"buckets": {"b": [9], "s": [9]}}):
        assert_close(model_of(jnp.mean, "b, s", **options)(result), 1 / 15)
    assert_close(model_of(jnp.add, "b, s", "b, s").bind({0: result})(x), x + x / x.sum())


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "complex64"])
def test_a_device_that_numpy_cannot_reach_refits_an_array_itself(dtype):
    devices, x = callmodule.load(NEGATE)._runner.engine.devices, normal(3, 5).astype(dtype)
    buffer = refitting.with_xla(devices.put(x, devices.whole), Aval(x.shape, x.dtype), (4, 2), devices)
    devices.wait([buffer])
    assert np.array_equal(devices.fetch(buffer, Aval((4, 2), x.dtype))[:3], x[:, :2])


def test_a_bound_model_can_use_what_its_parent_warmed_up():
    parent = model_of(lambda x, w: x.mean() * w / w.size, "s", "k", buckets="auto", compile_on_call=False)
    parent.warmup(s=8, k=3)
    assert_close(parent.bind({1: normal(3)})(normal(5)), normal(5).mean() * normal(3) / 3)


def test_a_bucket_that_cannot_be_compiled_leaves_its_calls_exact(caplog):
    model = model_of(lambda x: (x[:, None, None] * x[:, None] * x).mean(0), "s", buckets={"s": [1 << 20]})
    for _ in range(2):
        assert_close(model([1, 3]), [[2, 6], [6, 18]])
    assert caplog.text.count("calls are not padded") == 1


def test_constraints_hold_for_the_true_sizes_with_the_same_messages():
    data = exported(lambda x, y: x.mean() + y.mean(), "s", "t", constraints=["s >= t + 2", "mod(s, 2) == 1", "s <= 13"])
    padded, plain = callmodule.load(data, buckets={"s": [13], "t": [13]}), callmodule.load(data)
    for s, t in ((5, 3), (13, 1), (7, 2)):
        assert_close(padded(normal(s), normal(t)), normal(s).mean() + normal(t).mean())
    for s, t in ((5, 4), (6, 1), (15, 1), (5, 0)):
        with pytest.raises(callmodule.CallModuleError) as error:
            plain(normal(s), normal(t))
        with refused(re.escape(str(error.value))):
            padded(normal(s), normal(t))
    assert padded.stats.compiles == 1


def test_a_dimension_that_cannot_be_masked_stays_exact_beside_one_that_can(tmp_path):
    def function(x):
        return (x - x.mean(0)).sum(1), jax.lax.approx_max_k(x, 1)[0]

    (tmp_path / "model").write_bytes(data := exported(function, "b, s"))
    report = cli("inspect", tmp_path / "model").stdout
    assert "b: can be padded" in report and "s: stays exact: @ApproxTopK works along the axis" in report
    with pytest.warns(UserWarning, match="s is not padded.*@ApproxTopK"):
        exact = callmodule.load(data, buckets={"b": [4], "s": [8]})
    for shape in ((2, 3), (3, 3), (3, 6)):
        for result, expected in zip(exact(-abs(normal(*shape))), function(-abs(normal(*shape))), strict=True):
            assert_close(result, expected)
    assert shapes_in_memory(exact) == [(4, 3), (4, 6)]


APPEND = b"""func.func @main(%new: tensor<?x?xf32>, %cache: tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?xf32>) {
  %all = stablehlo.concatenate %cache, %new, dim = 1 : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%all init: %zero) applies stablehlo.add across dimensions = [1]
    : (tensor<?x?xf32>, tensor<f32>) -> tensor<?xf32>
  return %all, %sum : tensor<?x?xf32>, tensor<?xf32>
}"""


def test_an_empty_input_leaves_the_other_sizes_padded():
    model = callmodule.load(APPEND, buckets="auto")
    for past, rows, size in itertools.product((3, 0), (3, 4), (5, 6, 8)):
        whole = normal(rows, past + size)
        with poisoned():
            joined, sums = model(whole[:, past:], whole[:, :past])
        np.testing.assert_array_equal(joined, whole)
        assert_close(sums, whole.sum(1))
    assert model.stats.compiles == 2
    with refused("for arguments"):
        model(normal(3, 5), normal(2, 0))


SCALED_AT_FIRST = b"""func.func @main(%past: tensor<?x?xf32>, %x: tensor<?xf32>) -> tensor<?xf32> {
  %b = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %p = stablehlo.get_dimension_size %past, dim = 1 : (tensor<?x?xf32>) -> tensor<i32>
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %first = stablehlo.compare EQ, %p, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
  %n = stablehlo.select %first, %b, %one : tensor<i1>, tensor<i32>
  %scale = stablehlo.convert %n : (tensor<i32>) -> tensor<f32>
  %shape = stablehlo.reshape %b : (tensor<i32>) -> tensor<1xi32>
  %wide = stablehlo.dynamic_broadcast_in_dim %scale, %shape, dims = [] : (tensor<f32>, tensor<1xi32>) -> tensor<?xf32>
  %y = stablehlo.multiply %x, %wide : tensor<?xf32>
  return %y : tensor<?xf32>
}"""


def test_rows_that_mix_only_beside_an_empty_input_are_then_masked_and_not_merged():
    model = callmodule.load(SCALED_AT_FIRST, inputs={"past": "b, p", "x": "b"}, buckets="auto")
    for past, rows in itertools.product((2, 0), (3, 4)):
        assert_close(model(normal(rows, past), normal(rows)), normal(rows) * (1 if past else rows))
    assert model.stats.compiles == 2
    planner = model._runner.dispatcher.planner
    plans = [planner.plan(planner.engine.request([normal(3, past), normal(3)])) for past in (2, 0)]
    assert [Merger(planner, 64, False).group_of(plan) is None for plan in plans] == [False, True]


def test_calls_with_an_empty_input_are_merged():
    calls = [[normal(rows, 5), normal(rows, 0)] for rows in (1, 3)]
    for (new, _), (joined, sums) in zip(calls, merged(callmodule.load(APPEND, buckets="auto"), calls), strict=True):
        np.testing.assert_array_equal(joined, new)
        assert_close(sums, new.sum(1))


def test_a_warm_up_covers_smaller_calls_after_its_executable_is_evicted(monkeypatch):
    monkeypatch.setattr(Later, "start", lambda *_: None)
    model = model_of(jnp.mean, "s", buckets="auto", max_executables=1, cache_dir=False)
    model.warmup(s=64)
    model.warmup(s=2)
    assert_close(model(normal(5)), normal(5).mean())
    assert model.stats.compiles == 2


def test_unnamed_sizes_that_must_be_equal_are_one_dimension_whose_rows_merge():
    calls = [[normal(rows, size), normal(rows, past)] for rows, size, past in ((1, 5, 3), (3, 8, 4))]
    for (new, cache), (joined, sums) in zip(calls, merged(callmodule.load(APPEND, buckets="auto"), calls), strict=True):
        np.testing.assert_array_equal(joined, np.hstack([cache, new]))
        assert_close(sums, joined.sum(1))
