"""The kernels as a library: their functions' accuracy, their errors, threads, and machines that lack them."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import ROOT, cli, exported, kernels_of, model_of, normal, python, refused
from kernel_cases import CASES

import callmodule
from callmodule._kernels import library

FUNCTIONS = {
    "exp": (jnp.exp, np.exp, 2),
    "log": (jnp.log, np.log, 2),
    "tanh": (jnp.tanh, np.tanh, 2),
    "erf": (jax.lax.erf, scipy.special.erf, 3),
    "erfc": (jax.lax.erfc, scipy.special.erfc, 8),
    "rsqrt": (jax.lax.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    "logistic": (jax.lax.logistic, scipy.special.expit, 4),
}
"""Each with its reference, and how many units in the last place it may be off."""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_accurate_in_its_tails_too(name):
    function, reference, most = FUNCTIONS[name]
    tiny = np.finfo(np.float32).tiny
    every = np.arange(0, 2**32, 2**12 + 1).astype(np.uint32).view(np.float32)
    x = np.float32([*np.linspace(-12, 12, 2**18), *np.linspace(-90, 90, 2**16), np.inf, -np.inf, 0, -0.0, 88.72, 88.73])
    x = np.concatenate([x, every[~(abs(every) < 4 * tiny)]])
    x = np.resize(x, (len(x) // 64 + 1, 1, 64))
    model = model_of(
        lambda x: function(jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 1), (1, 2, 1), "SAME")), str(x.shape)
    )
    with np.errstate(all="ignore"):
        result, expected = model(x), reference(np.float64(x))
        is_normal = (abs(expected) >= 4 * tiny) & np.isfinite(np.float32(expected))
        errors = abs(result - expected)[is_normal] / np.spacing(abs(np.float32(expected[is_normal])))
        assert errors.max() <= most
        np.testing.assert_allclose(result[~is_normal], np.float32(expected[~is_normal]), rtol=0, atol=4 * tiny)
    assert kernels_of(model) == ["pooling"]


def test_a_call_whose_shapes_do_not_fit_is_an_error():
    text = cli("opt", ROOT / "lit/passes/use-kernels.mlir", "--split-input-file", "--use-kernels").stdout.split(
        "// -----"
    )[0]
    inputs = np.ones((2, 4), np.float32), np.zeros((8, 4), np.float32), np.ones(8, np.float32)
    np.testing.assert_allclose(callmodule.load(text.encode())(*inputs), np.full((2, 8), np.tanh(1)), 1e-6)
    with refused("a view does not fit in its array"):
        callmodule.load(text.replace("sizes = array<i64: 2, 8>", "sizes = array<i64: 3, 8>").encode())(*inputs)


def test_many_threads_call_at_once():
    cases = [CASES[name] for name in ("dense, deep and wide", "attention, long", "3x3, deep")]
    models = [callmodule.load(case.exported()) for case in cases]
    inputs = [[case.inputs(seed) for case in cases] for seed in range(8)]
    alone = [[model(*each) for model, each in zip(models, own, strict=True)] for own in inputs]

    def is_right(seed):
        calls = list(zip(models, inputs[seed], alone[seed], strict=True)) * 30
        return all(np.array_equal(model(*each), expected) for model, each, expected in calls)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(8)))


RUN = """
import json, os, sys, numpy as np
if sys.argv[1:]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import callmodule
model = callmodule.load("model")
result = model(np.load("x.npy"))
text = model._runner.engine.memory.items()[0][1].loaded.hlo_modules()[0].to_string()
print(json.dumps([model.stats.compiles, "callmodule.product" in text, result.tolist()]))"""
W, X = np.round(normal(300, 200) * 9), np.round(normal(50, 300) * 9)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """It gives how many compiles a new process needs, and whether it runs our kernel."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").write_bytes(exported(lambda x: x @ W, "b, 300"))
    np.save("x.npy", X)

    def run(*arguments, **variables):
        *found, result = json.loads(python(RUN, *arguments, env=os.environ | variables))
        np.testing.assert_array_equal(result, X @ W)
        return found

    return run


def test_the_cache_tells_builds_and_numbers_of_cores_apart(run):
    assert [run(), run(), run(CALLMODULE_KERNELS="off")] == [[1, True], [0, True], [1, False]]
    assert run(PJRT_NPROC="7") == [1, True]
    assert run(1) == [int(len(os.sched_getaffinity(0)) > 1), True]


def test_a_bundle_for_other_kernels_does_not_fit(run):
    cli("compile", "model", "-o", "bundle", "--dim", "b=50")
    (target,) = json.loads(cli("inspect", "bundle", "--json", env=os.environ | {"CALLMODULE_KERNELS": "off"}).stdout)[
        "bundle"
    ]["targets"]
    assert target["problem"] == f"they are for kernels {library.choice().build}, and here it is none"


def test_a_checkout_that_is_not_built_runs_xlas_kernels_and_says_so(run, tmp_path):
    assert f"callmodule's, for {library.runnable()[0]}" in cli("inspect", "model").stdout
    shutil.copytree(ROOT / "callmodule", tmp_path / "callmodule")
    with (tmp_path / "callmodule/_kernels/source/vector.h").open("a") as source:
        source.write("// A change, which the libraries do not have.\n")
    assert run() == [1, False]
    assert "XLA's, since ours are not built from this source" in cli("inspect", "model").stdout


def test_a_cpu_without_our_instruction_sets_gets_xlas_kernels(monkeypatch):
    monkeypatch.setattr(library, "runnable", list)
    monkeypatch.setattr(library, "choice", library.choice.__wrapped__)
    model = model_of(lambda x: x @ W, "b, 300")
    np.testing.assert_array_equal(model(X), X @ W)
    assert (kernels_of(model), "AVX2" in library.choice().why_not) == ([], True)
    monkeypatch.setenv("CALLMODULE_KERNELS", "avx2")
    with refused("CALLMODULE_KERNELS is 'avx2', but here it can be: off"):
        model_of(lambda x: x @ W, "b, 300")
