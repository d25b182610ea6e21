"""`callmodule profile`. Real runs are checked for structure and counts, and the sharing of time on made-up events."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import NEGATE, exported, normal, python

from callmodule._cli import commands
from callmodule._runtime.profiling.ops import Op, describe
from callmodule._runtime.profiling.timeline import spans_of
from callmodule._xla.profiler import Event

W = normal(256, 256) / 16
PRODUCT = "callmodule.product"


def looped(x):
    y = jax.lax.fori_loop(0, 3 + (x[0, 0] > 99), lambda _, y: jnp.tanh(y @ W), x)
    return jax.lax.cond(y[0, 0] < 2, jnp.sort, jnp.cos, y)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").write_bytes(exported(looped, "b, 256"))
    (tmp_path / "negate").write_bytes(NEGATE)
    np.save("x.npy", normal(64, 256))
    return tmp_path


def profile(*arguments, status=0):
    result = CliRunner().invoke(commands, ["profile", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_ops_source_lines_and_trace(folder):
    report = json.loads(profile("model", "x.npy", "--calls", 4, "--json", "--trace", "trace.json"))

    def runs(opcode):
        return sum(row["runs"] for row in report["ops"] if opcode in row["name"].split())

    assert [runs(opcode) for opcode in (PRODUCT, "tanh", "while", "conditional", "sort", "cosine")] == [
        3,
        0,
        1,
        1,
        1,
        0,
    ]
    for table in ("ops", "sources"):
        total = sum(row["seconds"] for row in report[table]) + report["seconds_outside_ops"]
        assert total == pytest.approx(report["seconds"])
    line = f"test_profile.py:{looped.__code__.co_firstlineno + 1}"
    assert any(row["name"].endswith(line) for row in report["sources"])

    slices = [event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in slices if "args" not in event] == ["call 1", "call 2", "call 3", "call 4"]
    assert [e["args"]["source"].endswith(line) for e in slices if PRODUCT in e["name"].split()] == [True] * 12
    for a, b in itertools.pairwise(sorted(slices, key=lambda event: (event["tid"], event["ts"]))):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-6


def test_it_needs_no_jax_and_names_the_lines_of_a_text_module():
    code = (
        "import sys; from callmodule._cli import commands; commands(standalone_mode=False); print('jax' in sys.modules)"
    )
    lines = python(code, "profile", "negate", "[-1, 2, 3]").splitlines()
    assert [line.split(maxsplit=3)[2:] for line in lines[3:-1:3]] == [["1", "f32[3] negate"], ["1", "line 3"]]
    assert lines[-1] == "False"


def test_top_folds_the_other_rows():
    assert "others" in profile("model", "--random", "--dim", "b=64", "--top", 1, "--calls", 1, "--strict-numerics")


def test_it_shows_whose_kernel_ran(folder):
    (folder / "dense").write_bytes(exported(lambda x: x @ W, "b, 256"))
    assert PRODUCT in profile("dense", "x.npy", "--precision", "int8")
    assert " dot" in profile("dense", "x.npy", "--strict-numerics")


def test_a_model_that_computes_nothing(folder):
    (folder / "empty").write_bytes(exported(lambda x: (), "3"))
    assert json.loads(profile("empty", "--random", "--json"))["ops"] == []


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 1, "no value was given"),
        (["[1]", "--trace", "no/such/trace.json"], 1, "cannot write"),
        (["[1]", "--trace", "-"], 2, "needs a file"),
        (["[1]", "--calls", 0], 2, "--calls"),
        (["[1]", "--nope"], 2, "--nope"),
        (["--dim", "b=1"], 2, "need --random"),
    ],
)
def test_refusals(arguments, status, message):
    assert message in profile("negate", *arguments, status=status)


def own_times(ops, *events):
    return [span.own for span in spans_of(Event(0, 100, "call"), [Event(*event) for event in events], ops)]


def test_overlapping_ops_share_the_time():
    assert own_times({"a": Op("a"), "b": Op("b")}, (0, 30, "a"), (10, 50, "b")) == [20, 30]


def test_an_op_has_ended_once_its_user_starts():
    ops = {"a": Op("a"), "b": Op("b", waits_for=frozenset("a"))}
    assert own_times(ops, (0, 90, "a"), (10, 50, "b")) == [10, 40]


def test_a_loop_has_only_the_time_that_its_ops_leave():
    ops = {
        "loop": Op("while"),
        "test": Op("compare", computation="condition", callers=("loop",)),
        "step": Op("add", computation="body", callers=("loop",)),
        "after": Op("copy", waits_for=frozenset(["loop"])),
    }
    events = [(0, 99, "loop"), (2, 4, "test"), (5, 98, "step"), (20, 22, "test"), (25, 97, "step"), (50, 60, "after")]
    assert own_times(ops, *events) == [6, 2, 15, 2, 25, 10]
    assert own_times(ops, (0, 50, "loop"), (5, 49, "step"), (20, 40, "step")) == [15, 15, 20]


def test_a_fusion_is_named_and_placed_by_its_heaviest_op():
    text = """HloModule m
%fused (p: f32[2,2]) -> f32[2,2] {
  %p = f32[2,2]{1,0} parameter(0)
  %t = f32[2,2]{1,0} tanh(%p), metadata={op_name="<a.py%3A1>"}
  %d = f32[2,2]{1,0} dot(%t, %p), metadata={op_name="<a.py%3A9>/<my%20b.py%3A2>"}
  ROOT %u = f32[2,2]{1,0} tanh(%d), metadata={op_name="<a.py%3A3>"}
}

ENTRY %main (x: f32[4]) -> f32[2,2] {
  %x = f32[4]{0} parameter(0)
  %n = f32[4]{0} negate(%x)
  %b = f32[2,2]{1,0} bitcast(%n)
  ROOT %f = f32[2,2]{1,0} fusion(%b), kind=kLoop, calls=%fused, metadata={op_name="<a.py%3A3>"}
}"""
    assert describe(text, {"n", "f", "stranger"}) == {
        "n": Op("f32[4] negate", "", "main"),
        "f": Op("f32[2,2] dot tanh*2", "my b.py:2", "main", (), frozenset("n")),
        "stranger": Op("stranger"),
    }
