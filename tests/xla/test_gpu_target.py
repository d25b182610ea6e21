"""Compiling for an H100 with XLA's GPU compiler, on a machine that need not have one."""

import json
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, ROOT, assert_close, cli, exported, normal, python, refused, spec
from optimized_hlo import work_on_weights
from weighted_layers import LAYERS, layer_and_input

import callmodule
from callmodule._api import loading
from callmodule._compiler import pipeline
from callmodule._core.convention import Convention
from callmodule._runtime import devices, kernels
from callmodule._runtime.compiles import Limit
from callmodule._runtime.dispatch import ahead
from callmodule._runtime.generation.slots import Slots
from callmodule._xla import plugins
from callmodule.testing import ExportFailure, check_export

H100 = ROOT.parent / "shared" / "h100.txtpb"
CARD = "NVIDIA H100 80GB HBM3"
BOTH = ("cpu", "cuda")
pytestmark = [pytest.mark.cuda_plugin, pytest.mark.skipif(not H100.exists(), reason="needs the description of an H100")]


def compiled(data, target=H100, most=None):
    """For the largest of the shapes."""
    runner, requests = ahead.plan(loading.for_gpu_target(data, target, {}, None, None), {}, most or {})
    return requests[-1], runner.engine._compiled(requests[-1], Limit())


def compile_command(data, folder, *flags, **options):
    (folder / "model").write_bytes(data)
    return cli("compile", folder / "model", "--gpu-target", H100, "-o", folder / "bundle", *flags, **options)


def test_a_bundle_gains_a_gpu_and_still_runs_on_the_cpu(tmp_path):
    w, bundle = normal(32, 32), tmp_path / "bundle"
    model = callmodule.load(exported(lambda x: x @ w.T, "b, 32", platforms=BOTH), device="cpu")
    model.warmup(b=[2, 3])
    model.save(bundle)
    said = cli("compile", bundle, "--device", "cuda", "--gpu-target", H100, "-o", bundle).stdout
    assert f"2 executable(s) for cuda ({CARD}), and those for 1 other" in said
    assert f"cuda ({CARD})" in cli("inspect", bundle, "--verify").stdout
    shipped = callmodule.load(bundle, device="cpu", compile_on_call=False, cache_dir=False)
    assert_close(shipped(normal(3, 32)), normal(3, 32) @ w.T)


def test_a_bound_weight_that_stays_an_input(tmp_path):
    model = callmodule.load(exported(jnp.matmul, "b, 32", "32, n", platforms=BOTH), device="cpu").bind(
        {1: normal(32, 8)}
    )
    model.warmup(b=[2])
    model.save(bundle := tmp_path / "bundle")
    done = cli("compile", bundle, "--gpu-target", H100, "--device", "cuda:1", "--strict-numerics", "-o", bundle)
    assert "1 executable(s) for cuda" in done.stdout and "for cpu had other weights or options" in done.stderr
    assert f"cuda:1 ({CARD})" in cli("inspect", bundle).stdout
    cli("compile", bundle, "--gpu-target", H100, "--precision", "int8", "-o", bundle, status=2)


def test_the_steps_of_a_language_model():
    runner = loading.for_gpu_target(DATA / "v4.bundle", H100, {}, None, None)
    slots = Slots(runner, 2, 32)
    for request in (*slots._readers.values(), *slots._steppers.values()):
        text = runner.engine._compiled(request, Limit()).loaded.hlo_modules()[0].to_string()
        assert text.partition("\n")[0].count("-alias)") == 2 * max(request.stacked, 1)


def test_a_padded_transformer():
    embedding, weights = normal(50, 64), [normal(64, 64, seed=n) for n in range(4)]

    def transformer(ids):
        x = jnp.asarray(embedding)[ids]
        q, k, v = (jnp.reshape(x @ w.T, (*ids.shape, 4, 16)) for w in weights[:3])
        x = jax.nn.standardize(x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape))
        return jax.nn.gelu(x @ weights[3].T).mean(1)

    request, found = compiled(exported(transformer, ("b, s", "int32"), platforms=BOTH), most={"b": 4, "s": 32})
    assert "s" in request.masked and request.shapes[0] == (4, 32)
    assert not work_on_weights(found) & {"transpose", "convert", "concatenate", "copy"}


@pytest.mark.parametrize("name", LAYERS)
def test_no_call_works_on_a_weight(name):
    layer, shape, _ = layer_and_input(name)
    assert work_on_weights(compiled(exported(layer, shape, platforms=BOTH))[1]) <= {"reshape"}


def test_a_kernel_would_be_transposed_in_its_own_layout(monkeypatch):
    monkeypatch.setattr(pipeline, "lifting", lambda module, target, lift: [lift])
    layer, shape, _ = layer_and_input("convolution")
    assert "transpose" in work_on_weights(compiled(exported(layer, shape, platforms=BOTH))[1])


@pytest.mark.parametrize("name", ["convolution", "convolution in bfloat16"])
def test_an_older_card_has_other_layouts(name, tmp_path):
    (older := tmp_path / "older").write_text(
        H100.read_text().replace("major: 9 feature_extension: ACCELERATED_FEATURES", "major: 8")
    )
    layer, shape, _ = layer_and_input(name)
    assert not work_on_weights(compiled(exported(layer, shape, platforms=BOTH), older)[1])


@pytest.mark.parametrize("backend", ["triton", "mosaic"])
def test_pallas_in_a_process_that_never_imported_it(backend, tmp_path):
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu, triton

    def kernel(x, out):
        out[...] = x[...] + 1

    if backend == "triton":
        call = pallas.pallas_call(kernel, spec("128"), compiler_params=triton.CompilerParams())
    else:
        call = mosaic_gpu.kernel(kernel, out_type=spec("128"))
    facts = {"device_kind": CARD, "num_cores": None, "platform": "cuda"}
    card = jax.sharding.AbstractDevice(*(facts[name] for name in jax.sharding.AbstractDevice.__dataclass_fields__))
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        export = jax.export.export(jax.jit(call), platforms=["cuda"], disabled_checks=unchecked)(spec("128"))
    assert backend in export.mlir_module()
    assert "1 executable(s) for cuda" in compile_command(bytes(export.serialize()), tmp_path).stdout


def test_a_solver_on_a_weight_is_left_to_the_gpu():
    w = normal(16, 16) + 4 * np.eye(16, dtype="f4")
    _, found = compiled(exported(lambda x: x @ jnp.linalg.inv(w), "2, 16", platforms=BOTH))
    assert "cusolver_getrf_ffi" in found.loaded.hlo_modules()[0].to_string()


def test_hybrid_kernels(tmp_path):
    pivoted = jax.jit(lambda x: jax.lax.linalg.qr(x, pivoting=True)[1])
    checks = [jax.export.DisabledSafetyCheck.custom_call("cuhybrid_geqp3")]
    data = bytes(jax.export.export(pivoted, platforms=["cuda"], disabled_checks=checks)(spec("4, 4")).serialize())
    assert "1 executable(s) for cuda" in compile_command(data, tmp_path).stdout


def test_the_plugin_says_which_kernels_exist():
    card = devices.described(H100, None, Convention(), 1)
    real = [*plugins.kernel_names("cuda"), "mosaic_gpu_v2", "__gpu$xla.gpu.triton"]
    assert all(kernels.belongs_to(name, "cuda") for name in real)
    made_up = ["cusolver_nothing_ffi", "mosaic_gpu_v99", "__gpu$nothing", "__cudnn$nothing", "__cublas$nothing"]
    assert kernels.missing([*real, "triton_kernel_call", *made_up], card) == made_up
    assert not kernels.is_unknown(max(name for name in real if name.startswith("cusparse_csr_")), card)


def test_a_result_for_the_host_stays_on_the_device():
    data = exported(lambda x: jax.device_put(x + 1, jax.memory.Space.Host), "4", platforms=BOTH)
    executable = compiled(data)[1].loaded
    assert executable.get_output_memory_kinds() == [["device"]]
    assert "S(5)" not in executable.hlo_modules()[0].to_string()


def test_two_devices():
    mesh = jax.sharding.AbstractMesh((2,), ("x",))
    split = jax.ShapeDtypeStruct((4, 8), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
    export = jax.export.export(jax.jit(lambda x: x.sum(0)), platforms=BOTH)(split)
    assert "all-reduce" in compiled(bytes(export.serialize()))[1].loaded.hlo_modules()[0].to_string()


def test_check_export_catches_what_only_a_gpu_refuses():
    w = normal(16, 16)
    assert check_export(
        exported(lambda x: x @ w, "b, 16", platforms=BOTH), lambda x: x @ w, shapes=[{"b": 3}], gpu_target=H100
    )
    # cuDNN has no convolution of 32-bit integers.
    data = exported(
        lambda x: jax.lax.conv(x, jnp.ones((1, 1, 2), "int32"), (1,), "VALID"), ("1, 1, 5", "int32"), platforms=BOTH
    )
    check_export(data, lambda x: x[..., 1:] + x[..., :-1], device="cpu")
    with pytest.raises(ExportFailure, match=f"in the branch for cuda, on {CARD}: XLA cannot compile"):
        check_export(data, lambda x: x[..., 1:] + x[..., :-1], device="cpu", gpu_target=H100)


@pytest.mark.parametrize("text", ["", "not a description", "platform_name: 'CUDA'", "\udcff"])
def test_a_bad_description(text, tmp_path):
    (path := tmp_path / "card").write_text(text, errors="surrogateescape")
    with refused("the GPU target .*card cannot be used"):
        compiled(exported(jnp.sin, "2", platforms=BOTH), path)


def test_a_description_that_lacks_a_field_is_refused_or_works(tmp_path):
    data, path = exported(lambda x: jax.nn.softmax(x @ x), "64, 64", platforms=BOTH), tmp_path / "card"
    refusals = []
    for field in re.findall(r"\w+: [\d.]+\b", H100.read_text()):
        path.write_text(H100.read_text().replace(field, "", 1))
        try:
            compiled(data, path)
        except callmodule.CallModuleError:
            refusals.append(field)
    assert "threads_per_warp: 32" in refusals


def test_a_description_as_windows_saves_it(tmp_path):
    (path := tmp_path / "card").write_text(H100.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert compiled(exported(jnp.sin, "2", platforms=BOTH), path)[1].loaded.serialize()


def test_after_jax_has_failed_to_start_the_plugin(tmp_path):
    (tmp_path / "model").write_bytes(exported(jnp.sin, "2", platforms=BOTH))
    code = "import sys, jax, numpy; jax.devices(); from callmodule.testing import check_export as check; "
    code += "print(check(sys.argv[1], numpy.sin, gpu_target=sys.argv[2]))"
    plain = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    assert python(code, tmp_path / "model", H100, env=plain) == "[{}]"


def test_the_plugin_is_listed():
    found = {each["platform"]: each for each in json.loads(cli("inspect", "--devices", "--json").stdout)["platforms"]}
    assert found["cuda"]["plugin"].startswith("jax-cuda") and bool(found["cuda"]["devices"]) != bool(
        found["cuda"]["problem"]
    )


@pytest.mark.gpu
def test_a_bundle_that_was_compiled_without_the_card_runs_on_it(tmp_path):
    if jax.devices("cuda")[0].device_kind != CARD:
        pytest.skip("this is another card")
    layer, shape, x = layer_and_input("products of one value")
    compile_command(exported(layer, shape, platforms=BOTH), tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert_close(callmodule.load(tmp_path / "bundle", compile_on_call=False, cache_dir=False)(x), layer(x), 3e-2)
