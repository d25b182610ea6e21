import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax import export
from jaxlib import xla_client

import callmodule
from callmodule import _ir as ir
from callmodule._ir import parsing
from callmodule._runtime.dispatch import padding
from callmodule._runtime.dispatch.merging import Merger
from callmodule._xla import mlir

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"


def spec(shape, dtype="float32", scope=None):
    return jax.ShapeDtypeStruct(export.symbolic_shape(shape, scope=scope), dtype)


def exported(function, *shapes, constraints=(), platforms=("cpu",), vjp_order=0):
    """The bytes of an export. Each shape is a string such as "b, 4", or a pair of that and a dtype."""
    scope = export.SymbolicScope(constraints)
    specs = [spec(shape, scope=scope) if isinstance(shape, str) else spec(*shape, scope) for shape in shapes]
    return bytes(export.export(jax.jit(function), platforms=platforms)(*specs).serialize(vjp_order))


def model_of(function, *shapes, constraints=(), platforms=("cpu",), **options):
    return callmodule.load(exported(function, *shapes, constraints=constraints, platforms=platforms), **options)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def poisoned(number=np.nan, integer=2**31 - 1):
    """In this block, calls are padded with values that would show in any result that saw them."""

    def blank(type_):
        return np.full(type_.shape, integer if type_.dtype.kind in "iub" else number).astype(type_.dtype)

    return mock.patch.object(padding, "blank", blank)


def merged(model, calls):
    """The results of each call's flat arguments, from the one executable that a server would merge them on."""
    runner = model._runner
    planner, engine = runner.dispatcher.planner, runner.engine
    merger, plans = Merger(planner, 64, has_bound_inputs=False), [planner.plan(engine.request(each)) for each in calls]
    (group,) = set(map(merger.group_of, plans))
    executable = engine.executable(merger.request_for(group, sum(map(merger.rows_of, plans))))
    with poisoned():
        return merger.run(executable, list(map(padding.Call, plans, calls)))


def ops_in_each_call(model):
    with parsing.opened(model._runner.engine.prepared.module) as module:
        return [op.name.removeprefix("stablehlo.") for op in ir.walk(module)]


def optimized(model):
    """The optimized HLO of the newest executable."""
    return model._runner.engine.memory.items()[-1][1].loaded.hlo_modules()[0].to_string()


def kernels_of(model):
    """Our own kernels that the newest executable calls."""
    return re.findall(r'custom_call_target="callmodule\.(\w+)"', optimized(model))


def weights_of(model):
    return [(weight.shape, weight.dtype.name) for weight in model._runner.engine.weights.resident()]


def refused(pattern):
    return pytest.raises(callmodule.CallModuleError, match=pattern)


def needs_stablehlo(version):
    return pytest.mark.skipif(parsing.is_newer(version, mlir.newest_version()), reason="this jaxlib is too old")


def python(code, *arguments, status=0, **options):
    """What a fresh interpreter prints."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
        **options,
    )
    assert done.returncode == status, done.stderr
    return done.stdout.strip()


def command_line(*arguments):
    return [sys.executable, "-m", "callmodule", *map(str, arguments)]


def cli(*arguments, status=0, **options):
    done = subprocess.run(command_line(*arguments), capture_output=True, text=True, timeout=120, check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


ENDLESS = b"""
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.while(%i = %x) : tensor<f32> cond {
    %c = stablehlo.compare EQ, %i, %i : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %c : tensor<i1>
  } do {
    %n = stablehlo.sine %i : tensor<f32>
    stablehlo.return %n : tensor<f32>
  }
  return %0 : tensor<f32>
}"""
NEGATE = b"""
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %0 = stablehlo.negate %x : tensor<?xf32>
  return %0 : tensor<?xf32>
}"""


def run_in_plain_jaxlib(module, *arguments):
    """Compile and run static StableHLO with nothing of callmodule's."""
    device = jax.devices("cpu")[0]
    executable = device.client.compile_and_load(module, xla_client.DeviceList((device,)), xla_client.CompileOptions())
    with jax.enable_x64():
        results = executable.execute_sharded([jax.device_put(argument, device) for argument in arguments])
    return [np.asarray(shards[0]) for shards in results.disassemble_into_single_device_arrays()]
