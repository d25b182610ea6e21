"""`specialize` and `convert`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import DATA, assert_close, cli, exported, normal, refused, run_in_plain_jaxlib
from jaxlib import _hlo, _jax

import callmodule
from callmodule import _ir as ir
from callmodule._compiler import stages
from callmodule._formats.convert import convert
from callmodule._ir import parsing
from callmodule._xla import mlir

W, X = normal(32, 32), normal(3, 32)


def function(x, gain):
    return jax.lax.top_k(jax.scipy.special.erf(x @ W), 2)[0] * gain


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").write_bytes(exported(function, "b, 32", "", constraints=["b <= 8"], platforms=("tpu", "cpu")))
    return tmp_path / "model"


@pytest.mark.parametrize("form", ["artifact", "text", "hlo", "hlo-proto"])
def test_every_format_runs_in_plain_jaxlib(path, form):
    program = callmodule.load(path).specialize(b=3, platform="tpu", format=form)
    assert ([str(spec) for spec in program.inputs], program.platforms) == (
        ["arg0: float32[3,32]", "arg1: float32[]"],
        ("tpu",),
    )
    module = program.module
    assert_close(callmodule.load(module)(X, 2), function(X, 2))
    if form == "hlo":
        module = _hlo.hlo_module_from_text(module.decode()).as_serialized_hlo_module_proto()
    module = _jax.mlir.hlo_to_stablehlo(module) if form.startswith("hlo") else module
    assert_close(run_in_plain_jaxlib(module, X, np.float32(2))[0], function(X, 2))


def test_frozen_bound_and_dropped_inputs(path):
    model = callmodule.load(path)
    assert_close(run_in_plain_jaxlib(model.specialize([(3, 32)], freeze={"arg1": 2}).module, X)[0], function(X, 2))
    assert_close(run_in_plain_jaxlib(model.bind({0: X}).specialize().module, np.float32(2))[0], function(X, 2))
    dropping = callmodule.load(exported(lambda unused, x, y: x - y, "5", "2", "2")).specialize(freeze={1: [5, 5]})
    assert run_in_plain_jaxlib(dropping.module, normal(5), np.float32([1, 2]))[0].tolist() == [4, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": 9}, "b <= 8"),
        ({}, "no value .* 'b'"),
        ({"b": 1, "platform": "cuda"}, "not among"),
        ({"b": 1, "format": "onnx"}, "unknown format"),
    ],
)
def test_refusals(path, options, message):
    with refused(message):
        callmodule.load(path).specialize(**options)


def test_the_roles_of_mains_parameters_stay_true_through_the_passes():
    def function(unused, x, y):
        return x @ W - y

    model = callmodule.load(exported(function, "5", "3, 32", "32"))
    with parsing.opened(model._runner.engine.prepared.module) as module:
        assert ir.parameters(ir.main(module)) == [("input", 1), ("input", 2), ("weight", 0)]
        stages.freeze(module, {("input", 1): X})
        assert ir.parameters(ir.main(module)) == [("input", 2), ("weight", 0)]
    assert b"callmodule" not in model.specialize(format="text").module


def test_sizes_given_both_ways():
    model = callmodule.load(exported(jnp.negative, "b, s"))
    assert model.specialize({"b": 2}, s=3).inputs[0].shape == (2, 3)
    for shapes, keywords in (({"b": 2, "s": 3}, {"b": 4}), ([(2, 3)], {"b": 4}), ({"b": 2, "s": 3}, {"platfrom": "x"})):
        with pytest.warns(UserWarning, match=f"ignores {next(iter(keywords))}=.* are: b, s; .* platform"):
            assert model.specialize(shapes, **keywords).inputs[0].shape == (2, 3)


def test_the_command_needs_no_device_and_splits_weights(tmp_path):
    (tmp_path / "model").write_bytes(exported(function, "b, 32", "", platforms=["cuda"]))
    np.save(tmp_path / "x.npy", X)
    cli(
        "specialize",
        "model",
        "--dim",
        "b=3",
        "--freeze",
        "arg1=2",
        "--weights-out",
        "w.safetensors",
        "-o",
        "static.mlir",
        cwd=tmp_path,
    )
    weights, text = safetensors.numpy.load_file(tmp_path / "w.safetensors"), (tmp_path / "static.mlir").read_text()
    assert (list(weights), "?" in text, W.tobytes().hex().upper()[:64] in text) == (["arg1"], False, False)
    assert_close(run_in_plain_jaxlib(text, X, weights["arg1"])[0], function(X, 2))
    cli("run", "static.mlir", "x.npy", "--weights", "w.safetensors", "-o", "y.npy", cwd=tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), function(X, 2))


@pytest.mark.parametrize("version", ["1.0.0", "1.17.0"])
def test_convert_keeps_an_export_whole(tmp_path, version):
    (tmp_path / "new").write_bytes(exported(lambda x: jnp.tan(x) * x[0], "b", constraints=["b <= 8"], vjp_order=1))
    cli("convert", tmp_path / "new", "--target-version", version, "-o", tmp_path / "old")
    data, x = (tmp_path / "old").read_bytes(), normal(3) / 4
    assert data.count(b"StableHLO_v") == data.count(f"StableHLO_v{version}".encode()) == 2
    assert_close(jax.export.deserialize(bytearray(data)).call(x), np.tan(x) * x[0])
    assert_close(callmodule.load(data).vjp().call_flat(x, x)[0], jax.vjp(lambda x: jnp.tan(x) * x[0], x)[1](x)[0])
    with refused("b <= 8"):
        callmodule.load(data)(normal(9))


def test_convert_names_the_op_that_prevents_it():
    composite = b"""func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %0 = stablehlo.composite "my.op" %x {decomposition = @same} : (tensor<f32>) -> tensor<f32>
      return %0 : tensor<f32>
    }
    func.func private @same(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"""
    assert callmodule.load(convert(composite, "1.0.0"))(2) == 2
    with refused("stablehlo.composite.* does not exist in StableHLO 0.9.0"):
        convert(composite, "0.9.0")
    with refused("must be from 0.9.0 to"):
        convert(composite, "9.0.0")


def test_an_export_of_the_newest_jax_runs_on_the_oldest_jaxlib_once_converted():
    """`converted.jaxexport` is `convert --target-version 1.17.0` of the model beside it."""
    folder = DATA / "cases" / "jax-0.12.1-symbolic"
    results = callmodule.load(folder / "converted.jaxexport").call_flat(
        *(np.load(folder / f"c0_in{n}.npy") for n in (0, 1))
    )
    for index, result in enumerate(results):
        assert_close(result, np.load(folder / f"c0_out{index}.npy"))
    if parsing.is_newer("1.22.0", mlir.newest_version()):
        with refused(r"1\.22\.0.*custom_call_v2.*convert --target-version"):
            callmodule.load(folder / "model.jaxexport")
