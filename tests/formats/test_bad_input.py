"""Files that would crash XLA, hang it, or make it silently wrong."""

import bz2
import io
import pickle
import re

import numpy as np
import pytest
import safetensors.numpy
from helpers import NEGATE, ROOT, cli, exported, python, refused

import callmodule
from callmodule._core import limits
from callmodule._formats import convert
from callmodule._ir import nesting
from callmodule._xla import mlir

T = "tensor<f32>"


def saved(save):
    stream = io.BytesIO()
    save(stream, np.ones(3))
    return stream.getvalue()


def calls(depth, fan=1):
    step = "".join(f"%v{n + 1} = call @NEXT(%v{n}) : ({T}) -> {T}\n" for n in range(fan))
    chain = [
        f"func.func @f{n}(%v0: {T}) -> {T} {{ {step.replace('NEXT', f'f{n + 1}')} return %v{fan} : {T} }}"
        for n in range(depth)
    ]
    return (
        "\n".join([*chain, f"func.func @f{depth}(%x: {T}) -> {T} {{ return %x : {T} }}"])
        .replace("@f0(", "@main(")
        .encode()
    )


def branches(depth):
    opening = "".join(f'%r{n} = "stablehlo.if"(%p) ({{\n' for n in range(depth))
    closing = "".join(
        f"stablehlo.return %r{n} : {T} }}, {{ stablehlo.return %x : {T} }}) : (tensor<i1>) -> {T}\n"
        for n in range(depth, 0, -1)
    )
    body = f"{opening} %r{depth} = stablehlo.negate %x : {T}\n{closing} return %r0 : {T}"
    return f"func.func @main(%p: tensor<i1>, %x: {T}) -> {T} {{ {body} }}".encode()


def hlo_chain(depth, use):
    steps = [
        f"{'ENTRY ' * (n == depth)}g{n} {{ x = s32[] parameter(0)\n ROOT y = s32[] {use.replace('G', f'g{n - 1}')} }}"
        for n in range(1, depth + 1)
    ]
    return "\n".join(["HloModule m\ng0 { ROOT x = s32[] parameter(0) }", *steps]).encode()


def giving(type_, lines):
    return f"func.func @main() -> {type_} {{ {lines}\n return %0 : {type_} }}".encode()


BAD = {
    "empty": (b"", "is empty"),
    "blank": (b"\xef\xbb\xbf \r\n", "is empty"),
    "comment": (b"// nothing", "cannot find 'main'"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    "html": (b"\n<!DOCTYPE html><html>", "web page"),
    "npy": (saved(np.save), "NumPy array"),
    "zip": (saved(np.savez), "zip archive"),
    "bzip2": (bz2.compress(NEGATE), "compressed"),
    "pickle": (pickle.dumps({"a": 1}), "pickle"),
    "safetensors": (safetensors.numpy.save({"w": np.ones(2)}), "safetensors"),
    "utf-16": (NEGATE.decode().encode("utf-16"), "UTF-16"),
    "noise": (np.random.default_rng(0).bytes(500), "not text"),
    "syntax": (NEGATE.replace(b"negate %x", b"negate %y"), "line 3: use of undeclared"),
    "elided": (
        giving("tensor<99xf32>", "%0 = stablehlo.constant dense_resource<__elided__> : tensor<99xf32>"),
        "elided",
    ),
    "recursion": (calls(2).replace(b"call @f2", b"call @main"), "recursive"),
    "deep calls": (calls(limits.CALL_DEPTH + 1), "calls are nested 1025 deep"),
    "exploding calls": (calls(60, fan=2), "once calls are inlined"),
    "deep regions": (branches(limits.REGION_DEPTH + 1), "regions are nested 101 deep"),
    "very deep regions": (branches(12_000), "nested"),
    "deep tuples": (b"func.func @main(%x: " + b"tuple<" * 20_000 + b">" * 20_000 + b") { return }", "nested"),
    "deep hlo calls": (hlo_chain(3000, "call(x), to_apply=G"), "calls are nested"),
    "deep hlo branches": (hlo_chain(3000, "conditional(x, x), branch_computations={G}"), "regions are nested"),
    "exploding hlo": (hlo_chain(40, "conditional(x, x, x), branch_computations={G, G}"), "once calls are inlined"),
    "overflow": (
        giving(f"tensor<{2**40}x{2**40}xf32>", f"%0 = stablehlo.iota dim = 0 : tensor<{2**40}x{2**40}xf32>"),
        "more elements",
    ),
    "overflow when refined": (
        giving(
            "tensor<?x?xf32>",
            f"%s = stablehlo.constant dense<{2**40}> : tensor<2xi64>\n"
            "%0 = stablehlo.dynamic_iota %s, dim = 0 : (tensor<2xi64>) -> tensor<?x?xf32>",
        ),
        "more elements",
    ),
    "terabytes": (
        giving(f"tensor<{2**42}xf32>", f"%0 = stablehlo.constant dense<1.0> : tensor<{2**42}xf32>"),
        "GiB of memory",
    ),
    "infeed": (
        giving(
            T,
            f"%t = stablehlo.create_token : !stablehlo.token\n"
            f'%0, %1 = "stablehlo.infeed"(%t) : (!stablehlo.token) -> ({T}, !stablehlo.token)',
        ),
        "infeed",
    ),
    "callback": (
        giving(T, f"%0 = stablehlo.custom_call @xla_ffi_python_cpu_callback() : () -> {T}"),
        "Python callback",
    ),
    "pmap": (b"module attributes {mhlo.num_replicas = 2 : i32} { func.func @main() { return } }", "pmap"),
    "too many devices": (
        b"module attributes {mhlo.num_partitions = 99999 : i32} { func.func @main() { return } }",
        "99999 devices",
    ),
    "no platforms": (
        b'func.func @main(%i: tensor<i32> {jax.global_constant = "_platform_index"}) { return }',
        "two or more `platforms`",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_refused_with_the_cause(name):
    data, message = BAD[name]
    with refused(message):
        callmodule.load(data)()


def test_refusals_fit_a_cap_on_memory_and_time(tmp_path):
    for number, (data, _) in enumerate(BAD.values()):
        (tmp_path / f"{number}.bad").write_bytes(data)
    code = """if True:
        import pathlib, resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        import callmodule
        for path in pathlib.Path(sys.argv[1]).glob("*.bad"):
            try:
                callmodule.load(path)()
            except callmodule.CallModuleError:
                print("refused")"""
    assert python(code, tmp_path).split() == ["refused"] * len(BAD)


def test_what_is_at_the_limits_runs():
    assert callmodule.load(calls(limits.CALL_DEPTH))(2) == 2
    assert callmodule.load(branches(limits.REGION_DEPTH))(True, 2) == -2
    assert callmodule.load(hlo_chain(1000, "call(x), to_apply=G"))(2) == 2


@pytest.mark.parametrize("version", [None, "0.9.0", "0.12.0", "0.14.0", "1.0.0"])
def test_deep_bytecode_is_measured_before_it_is_parsed(version, monkeypatch):
    def bytecode(depth):
        with mlir.context():
            module = mlir.parse(branches(depth))
            return mlir.serialize(module, version) if version else mlir.bytecode(module)

    monkeypatch.setattr(nesting, "_HARMLESS_BYTES", 0)
    nesting.check_bytecode(bytecode(limits.REGION_DEPTH))
    with refused("nested deeper than the limit"):
        callmodule.load(bytecode(limits.REGION_DEPTH + 1))


@pytest.mark.parametrize("kind", ["export", "artifact", "hlo proto"])
def test_every_cut_of_a_download_is_refused(kind):
    data = {
        "export": lambda: exported(lambda x: -x, "b").rstrip(b"\0"),
        "artifact": lambda: convert.artifact(NEGATE, "1.0.0"),
        "hlo proto": lambda: callmodule.load(NEGATE).specialize({"?": 2}, format="hlo-proto").module,
    }[kind]()
    # A proto that is cut after its last needed field is whole.
    for size in range(16, len(data) * 3 // 4 if kind == "hlo proto" else len(data), 7):
        with refused("truncated"):
            callmodule.load(data[:size], cache_dir=False)


def test_a_signature_that_misdescribes_its_module():
    data = exported(lambda x: -x, "17")
    with refused(r"signature says .*\[71\], but main has tensor<17xf32>"):
        callmodule.load(data.replace(b"\x02\0\0\x0017\0", b"\x02\0\0\x0071\0"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere.mlir", "cannot read nowhere.mlir"),
        (NEGATE.decode(), "as bytes"),
        (3, "path or bytes"),
        ("a\0b", "cannot read"),
    ],
)
def test_bad_sources(source, message):
    with refused(message):
        callmodule.load(source)


@pytest.mark.parametrize(
    ("location", "place"),
    [
        ('"step"("stepper.py":41:11)', "stepper.py:41:11"),
        ('callsite("f"("caf\\C3\\A9\\1B.py":4:1 to :9) at "main.py":7:2)', r"café\\x1b.py:4:1"),
    ],
)
def test_the_refusal_of_a_callback_says_where_it_is(location, place):
    module = giving(T, f"%0 = stablehlo.custom_call @xla_ffi_python_cpu_callback() : () -> {T} loc({location})")
    for data in (module, convert.artifact(module, "1.0.0")):
        with refused(f"^{place}: .*Python callback"):
            callmodule.load(data)


@pytest.mark.slow
@pytest.mark.parametrize("byte", [3035, 2599, 2959, 2567, 3114, 665])
def test_a_flipped_bit_in_a_name_gives_no_traceback(byte, tmp_path):
    data = bytearray((ROOT / "examples" / "colors.jaxexport").read_bytes())
    data[byte] ^= 0x80
    (tmp_path / "model").write_bytes(data)
    assert re.fullmatch(r"Error: .*damaged.*\n", cli("run", tmp_path / "model", "--random", status=1).stderr)


def test_errors_can_cross_processes():
    with refused(None) as caught:
        callmodule.load(BAD["syntax"][0])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
