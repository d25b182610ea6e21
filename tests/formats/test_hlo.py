"""HLO as input, and as a graph."""

import json
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, cli, normal, python, refused
from jaxlib import _hlo

import callmodule
from callmodule._formats.hlo import schema
from callmodule.hlo import Module

SORT = """HloModule sorting
less {
  a = s32[] parameter(0)
  b = s32[] parameter(1)
  ROOT c = pred[] compare(a, b), direction=LT
}
ENTRY main {
  x = s32[4] parameter(0)
  ROOT sorted = s32[4] sort(x), dimensions={0}, to_apply=less
}"""
GREATER = """HloModule m
ENTRY greater {
  a = s32[] parameter(0)
  b = s32[] parameter(1)
  ROOT c = pred[] greater-than(a, b)
}"""
DIAMOND = """HloModule diamond, is_scheduled=true
leaf { ROOT k = f32[] constant(3) }
alone { ROOT k = f32[] constant(9) }
left { ROOT c = f32[] call(), to_apply=leaf }
fused { p = f32[] parameter(0)
  ROOT n = f32[] negate(p) }
right { c = f32[] call(), to_apply=leaf
  ROOT f = f32[] fusion(c), kind=kLoop, calls=fused }
ENTRY top { r = f32[] call(), to_apply=right
  l = f32[] call(), to_apply=left
  ROOT d = f32[] subtract(l, r) }"""


def run(module, *arguments):
    """Through XLA's own printer and parser, which must accept it."""
    text = _hlo.hlo_module_from_text(module.to_text()).to_string()
    results = [callmodule.load(form)(*arguments).tolist() for form in (text.encode(), module.to_proto())]
    assert results[0] == results[1]
    return results[0]


def names(computations):
    return [computation.name for computation in computations]


def wrapped(data):
    """`data` as the first field of a message."""
    return schema.MESSAGES["Dump"](inner=data).SerializeToString()


def test_every_form_loads():
    proto = Module.parse(SORT).to_proto()
    windows = b"\xef\xbb\xbf" + SORT.replace("\n", "\r\n").encode()
    for form in (
        SORT.encode(),
        windows,
        SORT.partition("\n")[2].encode(),
        proto,
        wrapped(proto),
        wrapped(wrapped(proto)),
    ):
        assert callmodule.load(form)([3, 1, 4, 2]).tolist() == [1, 2, 3, 4]


@pytest.mark.slow
def test_xlas_own_dumps(tmp_path):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_proto --xla_dump_hlo_snapshots"
    code = "import jax, numpy as np; jax.jit(lambda x, n: x.T * n)(np.float32([[1, 2]]), 3)"
    python(code, env=os.environ | {"XLA_FLAGS": flags})
    for path in tmp_path.glob("*lambda*.hlo.pb"):
        assert callmodule.load(path)([[1, 2]], 3).tolist() == [[3], [6]]
    (snapshot,) = tmp_path.glob("*lambda*snapshot*.pb")
    assert json.loads(cli("run", snapshot, "--json").stdout)["outputs"][0]["values"] == [[3], [6]]
    assert "HloSnapshot" in cli("inspect", snapshot).stdout


@pytest.mark.parametrize(
    ("opcode", "function"),
    [
        *(("equal-to", np.equal), ("not-equal-to", np.not_equal), ("less-than", np.less), ("greater-than", np.greater)),
        *(("less-than-or-equal-to", np.less_equal), ("greater-than-or-equal-to", np.greater_equal)),
    ],
)
def test_the_2018_comparisons(opcode, function):
    text = f"""HloModule m
    ENTRY e {{
      %a = s32[3] parameter(0)
      %b = s32[3] parameter(1)
      ROOT %{opcode} = pred[3]{{0}} {opcode}(s32[3] %a, s32[3] %b)
    }}"""
    assert callmodule.load(text.encode())([1, 2, 3], [2, 2, 2]).tolist() == function([1, 2, 3], 2).tolist()


def test_nested_tuples():
    model = callmodule.load(b"""HloModule m
    ENTRY e {
      p = (f32[], (s32[], f32[])) parameter(0)
      a = f32[] get-tuple-element(p), index=0
      q = (s32[], f32[]) get-tuple-element(p), index=1
      one = (f32[]) tuple(a)
      ROOT r = ((s32[], f32[]), (f32[])) tuple(q, one)
    }""")
    assert model((1.5, (2, 3.5))) == ((2, 3.5), (1.5,))


X = np.arange(24, dtype="f4").reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("operand", "result", "expected"),
    [
        ("{2,1,0}", "f32[6,4]{1,0}", X.reshape(6, 4)),
        ("{2,1,0}", "f32[3,4,2]{1,0,2}", X.transpose(1, 2, 0)),
        ("{0,2,1}", "f32[3,8]{1,0}", X.transpose(1, 2, 0).reshape(3, 8)),
        ("{0,1,2}", "f32[6,4]{0,1}", X.reshape(6, 4, order="F")),
        ("{2,1,0}", "s32[24]{0}", X.ravel().view("i4")),
        ("{2,1,0}", "u16[48]{0}", X.ravel().view("u2")),
    ],
)
def test_bitcasts_respect_layouts(operand, result, expected):
    text = f"HloModule m\nENTRY e {{ x = f32[2,3,4]{operand} parameter(0)\n ROOT y = {result} bitcast(x) }}"
    np.testing.assert_array_equal(callmodule.load(text.encode())(X), expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.softmax(jnp.einsum("abc,adc->dab", x, x), 0).T,
        lambda x: jax.lax.scan(lambda c, row: (c + row.T, c.max(0)), x[0].T, x)[1],
        lambda x: jnp.sort(x.transpose(2, 0, 1).reshape(4, 6), 0)[jnp.argmax(x[0], 0)],
        lambda x: jnp.linalg.cholesky(x @ x.mT + jnp.eye(3)),
        lambda x: jax.lax.top_k(jax.lax.conv(x, x, (1,), "SAME"), 2)[0] + jnp.cumsum(x, 2)[:, :2, :2],
    ],
)
def test_optimized_dumps(function):
    x = normal(2, 3, 4)
    (compiled,) = jax.jit(function).lower(x).compile().runtime_executable().hlo_modules()
    assert_close(callmodule.load(compiled.as_serialized_hlo_module_proto())(x), function(x))
    assert_close(
        callmodule.load(Module.from_proto(compiled.as_serialized_hlo_module_proto()).to_text().encode())(x), function(x)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            SORT.replace("x = s32[4] parameter(0)", "x = s32[4] constant({...})"),
            "line 8, instruction x: .*elided.*print_large",
        ),
        (
            SORT.replace("=LT", "=LT, type=UNSIGNED"),
            "line 5, instruction c: type=UNSIGNED contradicts its s32.*type=SIGNED",
        ),
        (SORT.replace("=LT", "=LT, type=TOTALORDER"), "line 5, instruction c: type=TOTALORDER"),
        (SORT.partition("ENTRY")[0], "line 6, instruction c: .*no ENTRY.*Copy the whole"),
        (SORT.partition("ENTRY")[0] + "/* ENTRY */", "no ENTRY"),
        (SORT.replace("parameter(1)", "parameter(2)"), "line 4, instruction b: it is parameter 2.*no gap"),
        (SORT.replace("parameter(1)", "parameter(0)"), "line 4, instruction b"),
        (
            SORT.replace(
                "sort(x), dimensions={0}, to_apply=less", "collective-permute(x), source_target_pairs={{0,1}}"
            ),
            "across devices",
        ),
        (SORT[:-9], "cannot parse the HLO text: line 9"),
        (SORT.replace("sorted = s32[4]", "sorted = s32[5]"), "not valid"),
        (SORT.replace("s32[4] sort(x), dimensions={0}, to_apply=less", "s32[4]{0:T(8)} bitcast(x)"), "tiled"),
        (SORT.replace("s32[4]", "(" * 20_000 + "s32[4]" + ")" * 20_000), "nested"),
    ],
    ids=range(12),
)
def test_refusals(text, message):
    with refused(message):
        callmodule.load(text.encode())


def test_lookalikes_in_strings_are_not_refused():
    text = SORT.replace(
        "to_apply=less", 'to_apply=less, metadata={op_name="constant({...}) parameter(7) less-than(a)"}'
    )
    assert run(Module.parse(text), [2, 1, 4, 3]) == [1, 2, 3, 4]


def test_a_total_order_survives_between_releases():
    text = GREATER.replace("s32", "f32").replace("greater-than", "less-than")
    proto = schema.find_module(Module.parse(text).to_proto())[0]
    proto.computations[0].instructions[2].comparison_order = "TOTAL"
    assert callmodule.load(proto.SerializeToString())(-0.0, 0.0)


def test_post_order():
    module = Module.parse(DIAMOND)
    order = names(module.post_order())
    assert sorted(order) == ["alone", "fused", "leaf", "left", "right", "top"]
    for callee, caller in (("leaf", "left"), ("leaf", "right"), ("fused", "right"), ("left", "top"), ("right", "top")):
        assert order.index(callee) < order.index(caller)
    assert (names(module.post_order(["top", module.computation("leaf")])), module.post_order([])) == (
        ["leaf", "top"],
        [],
    )


def test_adding_and_removing():
    constant, module = (
        Module.parse("HloModule m\nENTRY Constant { ROOT k = f32[] constant(42) }").entry,
        Module("new one"),
    )
    first, second, third = (
        module.add(constant, entry=True),
        module.add(constant),
        module.add(Module.parse(DIAMOND).entry),
    )
    assert (first.name, second.name, run(module), len(module.computations)) == ("Constant", "Constant.1", 42, 7)
    for computation, message in (
        (first, "entry"),
        ("leaf", "called by .*left"),
        ("nope", "no computation"),
        (constant, "not a computation of"),
    ):
        with refused(message):
            module.remove(computation)
    module.add(third, entry=True)
    for name in ("Constant", "Constant.1", "top"):
        module.remove(name)
    assert (run(module), len(module.computations)) == (6, 5)
    assert len({Module().id, Module().id, module.id, module.clone().id, Module.from_proto(module.to_proto()).id}) == 5


def test_cloning():
    module = Module.parse(DIAMOND)
    clone = module.clone()
    assert sorted(names(clone.computations)) == [
        "alone.copy",
        "fused.clone",
        "leaf.copy",
        "left.copy",
        "right.copy",
        "top.copy",
    ]
    assert (clone.entry.name, run(clone), len(clone.schedule)) == ("top.copy", 6, 5)
    copy = module.clone_computation("right")
    assert (copy.name, names(copy.callees), run(module)) == ("right.copy", ["leaf", "fused.clone"], 6)


def test_replacing():
    module = Module.parse(SORT)
    module.replace({module.computation("less"): module.add(Module.parse(GREATER).entry)})
    assert (run(module, [3, 1, 4, 2]), names(module.post_order())) == ([4, 3, 2, 1], ["greater", "main"])
    module = Module.parse(DIAMOND)
    for pairs, message in (
        ({"leaf": "left"}, "recursive"),
        ({"leaf": "fused"}, "cannot replace"),
        ({"leaf": "leaf"}, "both"),
    ):
        with refused(message):
            module.replace(pairs)
    module.replace({"leaf": "alone"})
    assert run(module) == 18
    module.replace({"fused": module.add(Module.parse("HloModule m\nENTRY same { ROOT p = f32[] parameter(0) }").entry)})
    assert run(module) == 0
    module.replace({"top": "left"})
    assert run(module) == 9


def test_the_proto_round_trip_keeps_sparse_ids_and_the_schedule():
    proto = schema.find_module(Module.parse(SORT.replace("sorting", "sorting, is_scheduled=true")).to_proto())[0]

    def sparse(ids):
        return [((id_ >> 32) * 50 + 7) << 32 | (id_ & 0xFFFFFFFF) * 3 for id_ in ids]

    for computation, entry in zip(
        proto.computations, sorted(proto.schedule.sequences, key=lambda e: e.computation_id), strict=True
    ):
        computation.id = entry.computation_id = proto.entry_id = computation.id * 50 + 7
        (computation.root_id,), entry.sequence.ids[:] = sparse([computation.root_id]), sparse(entry.sequence.ids)
        for i in computation.instructions:
            (i.id,), i.operand_ids[:], i.called_ids[:] = sparse([i.id]), sparse(i.operand_ids), [7] * len(i.called_ids)
    first = Module.from_proto(proto.SerializeToString())
    second = Module.from_proto(first.to_proto())
    old = [i.id for computation in proto.computations for i in computation.instructions]
    assert [i.id for computation in second.post_order() for i in computation.instructions] == old
    assert ([c.id for c in second.post_order()], second.schedule) == ([7, 57], {"less": old[:3], "main": old[3:]})
    assert second.id != first.id
    assert min(i.id for i in second.clone_computation("less").instructions) > max(old)
    assert run(second, [3, 1, 4, 2]) == [1, 2, 3, 4]


def test_printing():
    module = Module.parse(f"HloModule m\nENTRY e {{ ROOT k = s32[12] constant({{{str(list(range(12)))[1:-1]}}}) }}")
    assert "10, 11}" in module.to_text() and "{...}" in module.to_text(large_constants=False)
    proto = schema.find_module(Module.parse(SORT).to_proto())[0]
    proto.computations[0].name = 'x"]; evil [label="\\\x1b'
    graph = Module.from_proto(proto.SerializeToString()).to_graphviz()
    outside_strings = re.sub(r'"(?:[^"\\]|\\.)*"', "", graph)
    assert (graph.count("subgraph"), graph.count("->"), "evil" in outside_strings, "\x1b" in graph) == (
        2,
        4,
        False,
        False,
    )


def test_the_command(tmp_path):
    (tmp_path / "sort.hlo").write_text(SORT)
    (tmp_path / "greater.hlo").write_text(GREATER)
    cli(
        "hlo",
        "sort.hlo",
        "--add",
        "greater.hlo",
        "--replace",
        "less=greater",
        "--clone",
        "v2",
        "-o",
        "out.pb",
        cwd=tmp_path,
    )
    assert callmodule.load(tmp_path / "out.pb")([1, 2, 4, 3]).tolist() == [4, 3, 2, 1]
    assert [row["name"] for row in json.loads(cli("hlo", tmp_path / "out.pb", "--json").stdout)] == [
        "greater.v2",
        "main.v2",
    ]
    assert cli("hlo", tmp_path / "out.pb", "--format", "dot").stdout.startswith("digraph")
