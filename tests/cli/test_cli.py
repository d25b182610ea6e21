"""`run` and `inspect`, and what all the commands share."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import time
import zipfile

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner
from helpers import ENDLESS, NEGATE, assert_close, cli, command_line, exported, normal, spec

from callmodule import CallModuleError
from callmodule._cli import COMMANDS, commands
from callmodule._formats import array_files

W, X = normal(4, 100), normal(2, 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = jax.export.SymbolicScope(["b <= 8"])
    function = jax.jit(lambda x, unused, *, gain: {"y": (x @ W)[:, :3] * gain})
    export = jax.export.export(function, platforms=("tpu", "cpu"))(
        spec("b, 4", scope=scope), spec("", "int32"), gain=spec("")
    )
    (tmp_path / "model").write_bytes(export.serialize())
    np.save("x.npy", X)
    np.savez("named.npz", gain=2.0, arg0=X, arg1=0)
    np.savez("ordered.npz", X, 0, 2.0)
    safetensors.numpy.save_file({"gain": np.array(2, "f4"), "arg1": np.array(0)}, "some.safetensors")
    return tmp_path


def invoke(*arguments, status=0):
    """In this process, which is faster than `cli`."""
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize(
    "inputs",
    [
        ["x.npy", "0", "2"],
        ["gain=2.", "x.npy", "-7"],
        ["named.npz"],
        ["ordered.npz"],
        ["some.safetensors", json.dumps(X.tolist())],
        ["arg0=named.npz", "--weights", "some.safetensors"],
        ["x.npy", "gain=2e0", "--random"],
    ],
)
def test_ways_to_give_inputs(inputs):
    assert "y: float32[2,3]" in invoke("run", "model", *inputs, "-o", "out.npz")
    assert_close(np.load("out.npz")["y"], X @ W[:, :3] * 2)


def test_random_inputs():
    def outputs(*flags):
        return json.loads(invoke("run", "model", "--random", "--json", *flags))["outputs"][0]

    assert outputs("--dim", "b=4") == outputs("--dim", "b=4") != outputs("--dim", "b=4", "--seed", 1)
    assert (outputs("--dim", "b=4")["shape"], outputs("--range", "gain=0:0")["max"]) == ([4, 3], 0)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["x.npy"], 1, "no value was given for arg1: int32[], gain"),
        (["x.npy", "0", "2", "3"], 1, "got 4 inputs"),
        (["x.npy", "0.5", "2"], 1, "arg1 has the wrong dtype"),
        (["nope=1"], 1, "no input 'nope'"),
        (["missing.npy"], 1, "missing.npy"),
        (["model"], 1, "not a .npy"),
        (["[[1,"], 1, "neither a file nor a literal"),
        (["--random", "--dim", "b=9"], 1, "b <= 8"),
        (["--random", "--dim", "c=1"], 1, "no dimension c"),
        (["--random", "--dim", "b=3", "x.npy"], 1, "the inputs make it 2"),
        (["named.npz", "-o", "no/such/folder.npz"], 1, "cannot write"),
        (["--dim", "b"], 2, "NAME=SIZE"),
        (["--frobnicate"], 2, "frobnicate"),
        (["named.npz", "-o", "out.txt"], 2, "must end in"),
        (["--process-id", "0"], 2, "go together"),
    ],
)
def test_errors(arguments, status, message):
    assert message in invoke("run", "model", *arguments, status=status)


def test_damaged_and_pickled_array_files(folder):
    np.save("objects.npy", np.array([{}], object))
    assert "pickled" in invoke("run", "model", "objects.npy", status=1)
    for name in ("x.npy", "named.npz", "some.safetensors"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-9])
        assert "truncated" in invoke("run", "model", name, status=1)


@pytest.mark.slow
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_flipped_bit_in_an_archive_gives_its_arrays_or_a_refusal(folder, save):
    save("good.npz", x=X)
    good = (folder / "good.npz").read_bytes()
    for at in range(8 * len(good)):
        data = bytearray(good)
        data[at // 8] ^= 1 << at % 8
        (folder / "bad.npz").write_bytes(data)
        with contextlib.suppress(CallModuleError):
            assert {name: array.tolist() for name, array in array_files.read(folder / "bad.npz").items()} == {
                "x": X.tolist()
            }


@pytest.mark.parametrize(
    ("piped", "arguments"),
    [
        ("model", ["-", "x.npy", 0, 2]),
        ("x.npy", ["model", "-", 0, 2]),
        ("x.npy", ["model", "arg0=/dev/stdin", 0, 2]),
        ("named.npz", ["model", "/dev/stdin"]),
    ],
)
def test_a_model_or_an_input_comes_through_a_pipe(folder, piped, arguments):
    command = command_line("run", *arguments, "-o", "out.npy")
    subprocess.run(command, input=(folder / piped).read_bytes(), capture_output=True, check=True)
    assert_close(np.load("out.npy"), X @ W[:, :3] * 2)


def test_a_failure_prints_one_line_and_leaves_files_alone(folder):
    (folder / "two").write_bytes(exported(lambda x: (x, -x), "1"))
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    for arguments in (
        ["run", "two", "[1]"],
        ["run", "model", "--random", "--dim", "b=9"],
        ["specialize", "model"],
        ["convert", "model", "--target-version", "0.1.0"],
    ):
        done = cli(*arguments, "-o", "x.npy", status=1)
        assert (done.stdout, done.stderr.count("\n"), done.stderr[:7]) == ("", 1, "Error: ")
    assert {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()} == before


@pytest.mark.parametrize("suffix", ["npz", "npy", "safetensors"])
def test_bfloat16_survives_files(folder, suffix):
    (folder / "half").write_bytes(exported(jnp.negative, ("2", ml_dtypes.bfloat16)))
    invoke("run", "half", "[1.5, -2]", "-o", f"once.{suffix}")
    assert json.loads(invoke("run", "half", f"once.{suffix}", "--json"))["outputs"][0]["values"] == [1.5, -2]


def test_text_from_windows_under_any_name(folder):
    (path := folder / "modèle 1 (copy).TXT").write_bytes(
        b"\xef\xbb\xbf// caf\xc3\xa9\r\n" + NEGATE.replace(b"\n", b"\r\n")
    )
    done = cli("run", path, "[1, 2]", "-o", "résultat final.npy")
    assert (done.stderr, np.load("résultat final.npy").tolist()) == ("", [-1, -2])
    assert "negate" in invoke("opt", path)


def test_names_from_a_model_stay_text(folder):
    (folder / "evil").write_bytes(exported(lambda x: {"../\x1b[2J\nb": x, "file": x}, ""))
    for arguments in (["run", "evil", "1", "-o", "out.npz"], ["inspect", "evil"]):
        assert "../\\x1b[2J\\nb: float32" in invoke(*arguments)
    assert not any("/" in name or "\\" in name or "\x1b" in name for name in zipfile.ZipFile("out.npz").namelist())


def test_inspect(folder):
    report = json.loads(invoke("inspect", "model", "--json"))
    assert report["inputs"][0] == {"name": "arg0", "shape": ["b", 4], "dtype": "float32"}
    facts = ("format", "platforms", "constraints", "unused_inputs", "can_run", "device")
    assert [report[name] for name in facts] == ["jax.export", ["tpu", "cpu"], ["b <= 8"], [], True, "cpu"]
    assert W.nbytes <= report["weight_bytes"] < W.nbytes + 100
    assert report["dimensions"] == {"b": {"rows_independent": True, "obstacle": None}}
    (folder / "other").write_bytes(exported(lambda x: jnp.linalg.cholesky(x.sum(0)), "b, 2, 2", platforms=["cuda"]))
    text = invoke("inspect", "other")
    assert all(
        words in text
        for words in ("b: not proved: stablehlo.reduce mixes rows", "no: the cuda plugin is not installed")
    )
    (folder / "other").write_bytes(exported(jnp.linalg.cholesky, "2, 2"))
    assert json.loads(invoke("inspect", "other", "--json"))["kernels"] == ["lapack_spotrf_ffi"]


def test_timeout_and_ctrl_c_stop_an_endless_loop(folder, cache):
    (folder / "endless").write_bytes(ENDLESS)
    process = subprocess.Popen(command_line("run", "endless", "1", "-o", "out.npz"), stderr=subprocess.PIPE)
    while not list(cache.glob("executable-*")) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60)[1], process.returncode) == (b"", -signal.SIGINT)
    assert "timed out after 0.5 s" in cli("run", "endless", "1", "--timeout", 0.5, "-o", "out.npz", status=1).stderr
    assert not list(folder.glob("*out.npz*"))


def test_progress_shows_on_a_terminal(folder):
    (folder / "endless").write_bytes(ENDLESS)
    ours, theirs = pty.openpty()
    process, seen = subprocess.Popen(command_line("run", "endless", "1", "--timeout", 60), stderr=theirs), b""
    os.close(theirs)
    while b"running..." not in seen:
        seen += os.read(ours, 100)
    process.kill()
    assert process.wait() == -signal.SIGKILL


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_option(name):
    command = commands.get_command(None, name)
    assert command.help.split()[0] in invoke(name, "--help")
    assert all(parameter.help for parameter in command.params if parameter.param_type_name == "option")


@pytest.mark.filterwarnings("ignore:the precision")
@pytest.mark.parametrize("flags", [["--precision", "bfloat16"], ["--precision", "int8"], ["--strict-numerics"]])
def test_precision(folder, flags):
    w, x = normal(256, 256) / 16, normal(32, 256)
    (folder / "dense").write_bytes(exported(lambda x: x @ w, "b, 256"))
    np.save("x.npy", x)
    invoke("run", "dense", "x.npy", "-o", "y.npy", *flags)
    error = np.abs(np.load("y.npy") - x @ w).max()
    assert 1e-4 < error < 0.1 if "--precision" in flags else error < 1e-4


def test_strict_numerics_has_its_own_executable(folder, monkeypatch):
    monkeypatch.setenv("CALLMODULE_CACHE_DIR", str(folder / "cache"))
    reports = [invoke("run", "model", "named.npz", "--json", *flags) for flags in ([], [], ["--strict-numerics"])]
    assert [json.loads(report)["stats"]["compiles"] for report in reports] == [1, 0, 1]


def test_a_precision_that_changes_nothing_is_reported(folder):
    (folder / "negate").write_bytes(NEGATE)
    assert "Warning: the precision int8 changes nothing" in cli("run", "negate", "[1]", "--precision", "int8").stderr
    assert "bfloat16" in invoke("run", "negate", "[1]", "--precision", "int2", status=2)
    assert "No such option" in invoke("specialize", "negate", "--precision", "int8", status=2)
