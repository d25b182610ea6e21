"""Every writer, with a limit on the size of files that stands for a full disk."""

import contextlib
import gzip
import os
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import ROOT, assert_close, command_line, exported, normal

import callmodule
from callmodule._cli import commands
from callmodule._formats.sealed import SEAL_BYTES, WORTH_MAPPING
from callmodule._runtime.stores.disk_cache import DiskCache
from callmodule._runtime.stores.weight_store import WeightStore
from callmodule.testing import _recorded

W, X = normal(4, 3000), normal(2, 4)
HLO = ROOT / "examples/sort.hlo"


@pytest.fixture(scope="module")
def model():
    return exported(lambda x: x @ W, "2, 4")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, model):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    Path("model").write_bytes(model)
    np.save("x.npy", X)


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def invoke(words):
    return CliRunner().invoke(commands, words.split(), catch_exceptions=False)


def written():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def cuts(slack=1):
    """Sizes at which the largest file does not fit. The files are then replaced with ones to recognise."""
    size = max(map(len, written().values()))
    for path in Path("out").iterdir():
        path.write_bytes(b"old")
    return 0, size // 2, size - 100 - slack, size - slack


@pytest.mark.parametrize(
    "words",
    [
        "run model x.npy -o out/y.npy",
        "run model x.npy -o out/y.npz",
        "run model x.npy -o out/y.safetensors",
        "specialize model -o out/m.mlirbc",
        "specialize model -o out/m.mlir --weights-out out/w.safetensors",
        "specialize model -o out/m.mlir --weights-out out/w.npz",
        "convert model --target-version 1.5.0 -o out/m",
        "opt model -o out/m.mlir",
        f"hlo {HLO} -o out/m.pb",
        "profile model x.npy --calls 1 --trace out/trace.json",
        "compile model -o out/m.bundle",
    ],
    ids=lambda words: f"{words.split()[0]}-{words.rpartition('/')[2]}",
)
def test_a_command_fails_and_keeps_the_old_files(words):
    assert invoke(words).exit_code == 0
    # The digits of a trace's times vary.
    for size in cuts(100 if "profile" in words else 1):
        before = written()
        with room_for(size):
            result = invoke(words)
        assert result.exit_code == 1 and result.output.startswith("Error: cannot write out/"), size
        assert "File too large" in result.output and written() == before


def test_the_library_raises_and_keeps_the_old_files():
    loaded = callmodule.load("model")
    case = _recorded.Case({}, [X], [loaded(X)])
    for write in (loaded.save, lambda path: _recorded.write(path, [case])):
        write(Path("out/file"))
        for size in cuts():
            with room_for(size), pytest.raises(callmodule.CallModuleError, match="cannot write out/file: File too"):
                write(Path("out/file"))
            assert written() == {"file": b"old"}


def test_an_archive_says_where_it_has_no_room(model):
    Path("model.gz").write_bytes(gzip.compress(model))
    callmodule.load("model.gz")
    for size in (0, len(model) // 2, len(model) - 1):
        with room_for(size), pytest.raises(callmodule.CallModuleError, match="File too large; set TMPDIR"):
            callmodule.load("model.gz")


def test_a_weight_that_the_cache_has_no_room_for_is_kept_in_memory(cache):
    for seed, size in enumerate([0, WORTH_MAPPING // 2, WORTH_MAPPING + SEAL_BYTES - 1]):
        weight = normal(WORTH_MAPPING // 4, seed=seed)
        with room_for(size):
            kept = WeightStore(DiskCache()).keep(weight)
        assert np.array_equal(kept.read(), weight) and not list(cache.iterdir())
    WeightStore(DiskCache()).keep(weight)
    assert [path.stat().st_size for path in cache.iterdir()] == [size + 1]


def test_a_cache_with_little_room_costs_only_a_compile(cache):
    for size in (0, 2000, 20_000):
        with room_for(size):
            assert invoke("run model x.npy").exit_code == 0
        assert not [path for path in cache.iterdir() if path.suffix != ".entry" or path.stat().st_size == size]
    assert invoke("run model x.npy -o y.npy").exit_code == 0
    assert_close(np.load("y.npy"), X @ W)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_device_that_is_full():
    Path("out/y.npy").symlink_to("/dev/full")
    result = invoke("run model x.npy -o out/y.npy")
    assert result.exit_code == 1 and "cannot write out/y.npy: No space left" in result.output


@pytest.mark.parametrize("is_unbuffered", ["", "1"])
@pytest.mark.parametrize("words", ["--version", f"hlo {HLO}"], ids=["report", "module"])
def test_standard_output_that_is_cut_fails_the_command(words, is_unbuffered):
    environment = os.environ | {"PYTHONUNBUFFERED": is_unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
    with open("out/text", "wb") as file, room_for(10):
        done = subprocess.run(
            command_line(*words.split()), stdout=file, stderr=subprocess.PIPE, env=environment, check=False
        )
    assert (done.returncode, done.stderr) == (1, b"Error: cannot write to standard output: File too large\n")
