"""Many devices, in one process and in two."""

import signal
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEGATE, assert_close, command_line, normal, refused, spec
from jax import export
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import callmodule
from callmodule._ir import parsing
from callmodule._xla import mlir

W, V = normal(32, 32), normal(16, 32)
BY_ROWS = P("x", None)


@pytest.fixture(params=["shardy", "hlo shardings"])
def partitioner(request):
    before = jax.config.jax_use_shardy_partitioner
    try:
        jax.config.update("jax_use_shardy_partitioner", request.param == "shardy")
    except ValueError:
        pytest.skip("this jax exports only with Shardy")
    yield
    jax.config.update("jax_use_shardy_partitioner", before)


def on_mesh(function, shape, layout=BY_ROWS, result=None):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("x", "y"))
    options = {} if result is None else {"out_shardings": NamedSharding(mesh, result)}
    jitted = jax.jit(lambda x: function(x, mesh), in_shardings=NamedSharding(mesh, layout), **options)
    return bytes(export.export(jitted, platforms=["cpu"])(spec(shape)).serialize())


def column_parallel(x, mesh):
    return jnp.tanh(x @ jax.lax.with_sharding_constraint(jnp.asarray(W), NamedSharding(mesh, P(None, "y"))))


@pytest.mark.usefixtures("partitioner")
@pytest.mark.parametrize("layout", [P("x", None), P(None, "y"), P("y", "x"), P(("y", "x")), P()], ids=str)
def test_whole_arrays_go_in_and_come_out(layout):
    data = on_mesh(column_parallel, "4*b, 32", layout, P("y", "x"))
    for compiles in (2, 0):
        model = callmodule.load(data)
        for rows in (4, 8):
            assert_close(model(normal(rows, 32)), np.tanh(normal(rows, 32) @ W))
        assert (len(model.devices), model.stats.compiles) == (4, compiles)
    (weight,) = model._runner.engine.weights.resident()
    assert [buffer.addressable_data(0).shape for buffer in weight._buffers.values()] == [(32, 16)]
    step, x = model.on_device(), normal(4, 32) / 9
    assert_close(np.asarray(step(step(x))), np.tanh(np.tanh(x @ W) @ W), 1e-3)


@pytest.mark.usefixtures("partitioner")
def test_shard_map_with_weights_inside():
    def function(x, mesh):
        return jax.shard_map(lambda x: jax.lax.psum(x @ V, "y"), mesh=mesh, in_specs=P("x", "y"), out_specs=P("x"))(x)

    model, x = callmodule.load(on_mesh(function, "2*b, 32", P("x", "y"))), normal(6, 32)
    assert_close(model(x), (x[:, :16] + x[:, 16:]) @ V)
    assert len(model._runner.engine.weights.resident()) == 1


@pytest.mark.usefixtures("partitioner")
def test_a_polymorphic_shard_map_with_a_sharded_result():
    def function(x, mesh):
        return jax.shard_map(
            lambda x: x.reshape(-1, 2).reshape(x.shape) + 1 + 0 * x.shape[0] * jnp.arange(32).astype("bfloat16"),
            mesh=mesh,
            in_specs=P("x"),
            out_specs=P("x"),
        )(x)

    model = callmodule.load(on_mesh(function, "2*b, 32"))
    assert_close(model(normal(6, 32)), normal(6, 32) + 1)
    with refused("HLO cannot carry"):
        model.specialize(b=1, format="hlo")


def test_results_that_xla_leaves_spread_are_gathered(monkeypatch):
    """As in the exports of JAX 0.6 with Shardy, which cannot be told to replicate them."""
    monkeypatch.setattr(
        "callmodule._compiler.passes.reset_boundary._whole",
        lambda *_: {"mhlo.sharding": callmodule._ir.mlir.StringAttr.get("{devices=[2]1,0}")},
    )
    model = callmodule.load(b"module attributes {mhlo.num_partitions = 2 : i32} {" + NEGATE + b"}")
    assert_close(np.asarray(model.on_device()(normal(6))), -normal(6))


def test_shapes_that_the_mesh_does_not_divide():
    module = b"""module attributes {mhlo.num_partitions = 2 : i32} {
      func.func @main(%x: tensor<?xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<?xf32> {
        return %x : tensor<?xf32>
      }
    }"""
    assert_close(callmodule.load(module)(normal(4)), normal(4))
    assert_close(callmodule.load(module)(normal(3)), normal(3))


def collective(op, attributes, module_attributes=""):
    plus = "({ ^bb0(%a: tensor<f32>, %b: tensor<f32>): %s = stablehlo.add %a, %b : tensor<f32>\n"
    region = f"{plus} stablehlo.return %s : tensor<f32> }})" if op == "all_reduce" else ""
    return f"""module attributes {{{module_attributes}}} {{
      func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {{
        %0 = "stablehlo.{op}"(%x) {region} {{{attributes}}} : (tensor<2xf32>) -> tensor<2xf32>
        return %0 : tensor<2xf32>
      }}
    }}""".encode()


PAIR, ALL = "dense<[[0, 1]]> : tensor<1x2xi64>", "dense<> : tensor<0x0xi64>"
CHANNEL = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (("all_reduce", f"replica_groups = {PAIR}"), "2 replicas"),
        (("all_reduce", f"replica_groups = {PAIR}, {CHANNEL}", "mhlo.num_partitions = 2"), "2 replicas"),
        (("all_reduce", f"replica_groups = {ALL}", "stablehlo.num_replicas = 3"), "3 replicas"),
        (("all_reduce", f"replica_groups = {ALL}, {CHANNEL}", "stablehlo.num_partitions = 2"), "2 partitions"),
        (("all_reduce", f"replica_groups = {PAIR}, {CHANNEL}, use_global_device_ids"), "2 partitions"),
        (("collective_permute", f"source_target_pairs = {PAIR}"), "2 replicas"),
        (("collective_permute", f"source_target_pairs = {PAIR}, {CHANNEL}"), "2 partitions"),
        (("collective_broadcast", f"replica_groups = {PAIR}"), "2 replicas"),
    ],
)
def test_a_collective_is_refused_if_its_peers_are_not_there(parts, message):
    with refused(f"stablehlo.{parts[0]} works across {message}"):
        callmodule.load(collective(*parts))([1, 2])


@pytest.mark.parametrize("mesh", ["@mesh", '#stablehlo.mesh<axes=[#stablehlo.mesh_axis<name = "a", size = 2>]>'])
def test_groups_that_are_the_axes_of_a_mesh(mesh):
    if parsing.is_newer("1.22.0", mlir.newest_version()):
        pytest.skip("this jaxlib has no such groups")
    groups = f'#stablehlo.replica_group_mesh_axes<mesh = {mesh}, axes = [#stablehlo.axis_ref<name = "a">]>'
    module = collective("all_reduce", f"replica_groups = {groups}")
    with refused("works across 2 replicas"):
        callmodule.load(module.replace(b"func.func", b'sdy.mesh @mesh = <["a"=2]>\n func.func'))


def test_a_collective_of_one_runs():
    alone = collective("all_reduce", "replica_groups = dense<0> : tensor<1x1xi64>")
    assert callmodule.load(alone)([1, 2]).tolist() == [1, 2]


def test_a_shard_map_is_refused_if_its_devices_are_not_there():
    def total(x, mesh):
        return jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P())(x)

    text = export.deserialize(bytearray(on_mesh(total, "4, 2"))).mlir_module()
    with refused("but the module is for 1"):
        callmodule.load(text.replace("mhlo.num_partitions = 4", "mhlo.num_partitions = 1").encode())


def test_unreduced_arrays_at_the_boundary():
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))

    def load(function, layout):
        with jax.set_mesh(mesh):
            argument = jax.ShapeDtypeStruct((2, 2), "float32", sharding=NamedSharding(mesh, layout))
            return callmodule.load(export.export(jax.jit(function))(argument).serialize())

    with refused("unreduced"):
        load(lambda x: jax.reshard(x, P()), P(unreduced={"x"}))
    # Older releases of JAX export an unreduced result in a form that XLA sums for us.
    try:
        model = load(lambda x: jnp.einsum("ab,cb->ac", x, x, out_sharding=P(unreduced={"x"})), P(None, "x"))
    except callmodule.CallModuleError as error:
        assert "unreduced" in str(error)
    else:
        assert_close(model(normal(2, 2)), normal(2, 2) @ normal(2, 2).T)


@pytest.fixture
def cluster(tmp_path):
    """A sharded model's file, and a free address on loopback."""
    (tmp_path / "model").write_bytes(on_mesh(lambda x, mesh: column_parallel(x, mesh).sum(0), "2*b, 32"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return tmp_path / "model", f"127.0.0.1:{probe.getsockname()[1]}"


def test_two_processes_from_the_command_line(cluster, tmp_path):
    path, address = cluster
    np.save(tmp_path / "x.npy", normal(6, 32))
    common = ["run", path, tmp_path / "x.npy", "--coordinator", address, "--process-count", 2]
    commands = [command_line(*common, "--process-id", n, "-o", tmp_path / f"{n}.npy") for n in (1, 0)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    for number, process in zip((1, 0), processes, strict=True):
        assert process.communicate(timeout=120)[0].startswith("result: float32[32]")
        assert process.returncode == 0
        assert_close(np.load(tmp_path / f"{number}.npy"), np.tanh(normal(6, 32) @ W).sum(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "how"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGSTOP)]
)
def test_when_one_process_dies_the_other_fails(cluster, victim, how):
    code = """if True:
        import sys, numpy as np, callmodule
        model = callmodule.load(sys.argv[1], cluster=callmodule.Cluster(sys.argv[2], 2, int(sys.argv[3]), timeout=6))
        for count in range(10**6):
            model(np.ones((2, 32), "f4"))
            if count == 3:
                print("running", flush=True)"""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", code, *cluster, str(n)], **options) for n in (0, 1)]
    try:
        assert any("running" in line for line in processes[victim].stdout)
        processes[victim].send_signal(how)
        assert processes[1 - victim].wait(timeout=60) != 0
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_bad_clusters(cluster):
    path, address = cluster
    for fields, message in (
        ((address, 3, 0), "4 device.* evenly by 3"),
        ((address, 2, 2), "process id"),
        (("nowhere", 2, 0), "host:port"),
        ((address, 2, 1, 1), "no coordinator answered"),
    ):
        with refused(message):
            callmodule.load(path, cluster=callmodule.Cluster(*fields))


@pytest.mark.usefixtures("partitioner")
def test_a_bundle_keeps_its_shardings(tmp_path):
    model = callmodule.load(on_mesh(column_parallel, "4*b, 32"))
    model(normal(4, 32))
    model.save(tmp_path / "b")
    shipped = callmodule.load(tmp_path / "b", cache_dir=False)
    for rows in (4, 8):
        assert_close(shipped(normal(rows, 32)), np.tanh(normal(rows, 32) @ W))
    assert (len(shipped.devices), shipped.stats.compiles) == (4, 1)
