"""The option `inputs`, on modules that torch-mlir wrote and on small ones."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import DATA, NEGATE, assert_close, exported, merged, normal, poisoned, refused
from servers import publish, serving

import callmodule
from callmodule._cli import commands
from callmodule._server.models import config
from callmodule._server.settings import ModelSettings
from callmodule.testing import check_export

ENCODER, DECODER = (DATA / "cases" / f"wild-torch_mlir-{name}" / "model.mlir" for name in ("encoder", "decoder"))
TOKENS, CACHE = {"ids": "b, s", "mask": "b, s"}, {"x": "b, s, 8", "past": "b, p, 8"}
PRODUCT = b"""func.func @main(%x: tensor<?x?xf32>, %w: tensor<?x?xf32>, %c: tensor<f32>)
    -> (tensor<?x?xf32>, tensor<f32>) {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
    : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %0, %c : tensor<?x?xf32>, tensor<f32>
}"""
FACTORS = {"x": "b, k", "w": "k, 2*h + 1", "c": ""}


def from_pytorch(path):
    """The inputs, and the first result."""
    return [np.load(path.with_name(f"c0_{name}.npy")) for name in ("in0", "in1", "out0")]


def tokens(b, s):
    generator = np.random.default_rng([b, s])
    return [generator.integers(0, 8, (b, s)), generator.integers(0, 2, (b, s))]


def command(*words, inputs=None, status=0):
    options = [word for name, shape in (inputs or {}).items() for word in ("--input", f"{name}: {shape}")]
    done = CliRunner().invoke(commands, [*map(str, words), *options], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def test_calls_go_by_position_or_by_keyword():
    model, x, w = callmodule.load(PRODUCT, inputs=FACTORS), normal(2, 4), normal(4, 3)
    assert list(map(str, model.inputs)) == ["x: float32[b,k]", "w: float32[k,2*h + 1]", "c: float32[]"]
    assert model.outputs == callmodule.load(PRODUCT).outputs
    model.warmup(b=2, k=4, h=1)
    for product, c in (model(x, w, 5), model(c=5, w=w, x=x), model(x, c=5, w=w), model.bind({"w": w})(x, c=5)):
        assert_close(product, x @ w)
        assert c == 5
    assert model.stats.compiles + model.stats.disk_hits == 1
    for args, kwargs in [((x,), {"w": w}), ((x, w, 5), {"x": x}), ((x, w), {"d": 5}), ((x, w), {"w": w})]:
        with refused("takes each of these once: x, w, c"):
            model(*args, **kwargs)


@pytest.mark.parametrize("buckets", [None, "auto"])
def test_calls_are_checked_in_the_users_names(buckets):
    model = callmodule.load(PRODUCT, inputs=FACTORS, buckets=buckets)
    with refused(r"w.shape\[0\] is 5, but its size 'k' is 4"):
        model(normal(2, 4), normal(5, 3), 0)
    with refused(r"w.shape\[1\] is 2, which is not '2\*h \+ 1'"):
        model(normal(2, 4), normal(4, 2), 0)
    # The module itself would take these.
    narrowed = callmodule.load(PRODUCT, inputs={"x": "n, 4", "w": "?, n", "c": ""}, buckets=buckets)
    with refused(r"w.shape\[1\] is 3, but its size 'n' is 2"):
        narrowed(normal(2, 4), normal(4, 3), 0)
    with refused(r"x has the wrong shape: expected float32\[n,4\]"):
        narrowed(normal(3, 5), normal(5, 3), 0)
    with poisoned():
        assert_close(narrowed(normal(3, 4), normal(4, 3), 0)[0], normal(3, 4) @ normal(4, 3))


@pytest.mark.parametrize("shape", ["b, ?, 8", "[b,?,8]", "(b, _, ?)", " b, ?, 2*4, ", ("b", None, 8), ["b", "?", "8"]])
def test_spellings_of_a_shape(shape):
    assert callmodule.load(DECODER, inputs=CACHE | {"x": shape}).inputs[0].shape == ("b", "?", 8)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": "b, s, 8"}, "names 1, but the model takes 2"),
        (CACHE | {"y": "b"}, "names 3, but the model takes 2"),
        (CACHE | {"x": "b, 8"}, "another rank"),
        (CACHE | {"x": "b, s, 9"}, "axis 2 is already 8"),
        (CACHE | {"x": "b, s, d"}, "axis 2 is already 8"),
        (CACHE | {"x": "b, , 8"}, "cannot read the dimension"),
        (CACHE | {"x": "b, -1, 8"}, "not a possible size"),
        (CACHE | {"x": "b, m + n, 8"}, "no size tells the value of m, n"),
        (CACHE | {"x": 3}, "shape of x must be text"),
        ({"": "b, s, 8", "past": "b, p, 8"}, "'' cannot name an input"),
        ({"1": "b, s, 8", "0": "b, p, 8"}, "'1' cannot name an input"),
        (["x: b, s, 8"], "must be a dict"),
    ],
)
def test_names_that_do_not_fit_are_refused(inputs, message):
    with refused(message):
        callmodule.load(DECODER, inputs=inputs)


def test_a_models_own_names_and_sizes_stay():
    data = exported(lambda x: jnp.sin(x).sum(), "b, 2*c", vjp_order=1)
    with refused("axis 0 is already b"):
        callmodule.load(data, inputs={"x": "n, 2*c"})
    model, x = callmodule.load(data, inputs={"x": "b, c*2"}), normal(3, 2)
    assert_close(model(x=x), np.sin(x).sum())
    assert_close(model.vjp().call_flat(x, 1)[0], np.cos(x))
    with refused("'b'"):
        model(x[:0])


def test_a_saved_model_gains_sizes():
    folder = DATA / "cases" / "tf-2.14.1-jax-0.4.13-consts"
    case = json.loads((folder / "case.json").read_text())
    path, call = folder / case["artifact"], case["calls"][0]
    (own,) = callmodule.load(path).inputs
    shape = tuple("b" if size == "?" else size for size in own.shape)
    with refused("keep its name"):
        callmodule.load(path, inputs={"other": shape})
    model = callmodule.load(path, inputs={own.name: shape})
    assert model.inputs[0].shape == shape != own.shape
    (result,) = model(**{own.name: np.load(folder / call["inputs"][0])}).values()
    assert_close(result, np.load(folder / call["outputs"][0]))


def test_the_items_of_a_tuple_get_names():
    text = b"""HloModule m
    ENTRY e {
      p = (f32[2], f32[2]) parameter(0)
      a = f32[2] get-tuple-element(p), index=0
      b = f32[2] get-tuple-element(p), index=1
      ROOT d = f32[2] subtract(a, b)
    }"""
    model, a, b = callmodule.load(text, inputs={"a": "2", "b": "2"}), [5, 7], [1, 2]
    assert model(b=b, a=a).tolist() == model(a, b).tolist() == model((a, b)).tolist() == [4, 5]


def test_the_cache_tells_names_apart(tmp_path):
    for _ in range(2):
        for inputs in (None, {"x": "n"}, {"x": "2*n"}, {"y": "3"}):
            model = callmodule.load(NEGATE, inputs=inputs, cache_dir=tmp_path)
            name, size = next(iter((inputs or {"arg0": "?"}).items()))
            assert str(model.inputs[0]) == f"{name}: float32[{size}]"
            if size == "2*n":
                with refused("whole 'n'"):
                    model([1, 2, 3])
            else:
                assert model([1, 2, 3]).tolist() == [-1, -2, -3]
    assert model.stats.compiles == 0


@pytest.mark.parametrize("shape", ["128, 129", "k, 129"])
def test_weights_and_specialize(shape, tmp_path):
    inputs, x, w = {"x": "b, ?", "w": shape, "c": ""}, normal(3, 128), normal(128, 129)
    model = callmodule.load(PRODUCT, inputs=inputs, weights={"w": w}, buckets={"b": [4]})
    assert_close(model(c=1, x=x)[0], x @ w)
    program = model.specialize({"b": 3, "?": 128}, freeze={"c": 1})
    assert [spec.name for spec in program.inputs] == ["x"]
    assert_close(callmodule.load(program.module)(x)[0], x @ w)
    assert b"callmodule" not in program.module
    model.save(tmp_path / "saved")
    assert_close(callmodule.load(tmp_path / "saved", inputs=inputs)(x, c=1)[0], x @ w)


def test_check_export():
    tried = check_export(PRODUCT, lambda x, w, c: (x @ w, c), inputs={"x": "b, 3", "w": "3, b + 1", "c": ""})
    assert {"b": 1} in tried


def test_an_encoder_is_padded_and_merged():
    model = callmodule.load(ENCODER, inputs=TOKENS, buckets={"b": [4], "s": [8]}, cache_dir=False)
    exact, (ids, mask, expected) = callmodule.load(ENCODER), from_pytorch(ENCODER)
    with poisoned():
        assert_close(model(mask=mask, ids=ids), expected)
        assert_close(model(*tokens(1, 7)), exact(*tokens(1, 7)))
    assert model.stats.compiles == 1
    calls = [tokens(1, 7), [ids, mask]]
    for (result,), call in zip(merged(model, calls), calls, strict=True):
        assert_close(result, exact(*call))


def test_a_named_size_may_be_0():
    model, exact = callmodule.load(DECODER, inputs=CACHE, buckets="auto", cache_dir=False), callmodule.load(DECODER)
    model.warmup(b=4, s=8, p=0)
    for b, s in [(3, 5), (4, 7)]:
        x, past = normal(b, s, 8), normal(b, 0, 8)
        with poisoned():
            attended, cache = model.bind({"past": past})(x) if b == 4 else model(x, past=past)
        assert_close(attended, exact(x, past)[0])
        np.testing.assert_array_equal(cache, x)
    assert model.stats.compiles == 1


def test_a_bundle_keeps_them(tmp_path):
    bundle, (ids, mask, expected) = tmp_path / "b.bundle", from_pytorch(ENCODER)
    command("compile", ENCODER, "--dim", "b=3", "--dim", "s=5", "-o", bundle, inputs=TOKENS)
    for inputs in (None, TOKENS):
        model = callmodule.load(bundle, inputs=inputs, compile_on_call=False, cache_dir=False)
        assert_close(model(mask=mask, ids=ids), expected)
    for inputs in ({"mask": "b, s", "ids": "b, s"}, {"ids": "s, b", "mask": "s, b"}, {"a": "b, s", "b": "b, s"}):
        with refused("the model has ids|for the input ids|keeps the inputs"):
            callmodule.load(bundle, inputs=inputs)
    report = json.loads(command("inspect", bundle, "--json"))
    assert report["dimensions"]["b"]["rows_independent"]
    assert report["bundle"]["version"] == 2
    assert report["bundle"]["targets"][0]["executables"][0]["sizes"] == {"b": 3, "s": 5}


def test_a_bundle_with_no_names_stays_as_it_is(tmp_path):
    callmodule.load(NEGATE).save(tmp_path / "b")
    assert json.loads(command("inspect", tmp_path / "b", "--json"))["bundle"]["version"] == 1
    with refused("keeps the inputs that it was saved with: arg0"):
        callmodule.load(tmp_path / "b", inputs={"x": "n"})


@pytest.mark.filterwarnings("ignore:the executables of")
def test_version_2_opens():
    model, (x, past, expected) = callmodule.load(DATA / "v2.bundle"), from_pytorch(DECODER)
    assert list(map(str, model.inputs)) == ["x: float32[b,s,8]", "past: float32[b,p,8]"]
    assert_close(model(past=past, x=x)[0], expected)
    assert [request.shapes for request, _ in model._runner.engine.memory.items()] == [((4, 8, 8), (4, 4, 8))]
    np.testing.assert_array_equal(model(x, past[:, :0])[1], x)


def test_commands(tmp_path):
    path, inputs = tmp_path / "product.mlir", {"x": "b, 2", "w": "2, n", "c": ""}
    path.write_bytes(PRODUCT)
    assert "[[ 7. 10.]]" in command("run", path, "w=[[1,2],[3,4]]", "c=0", "x=[[1,2]]", inputs=inputs)
    assert "float32[0,5]" in command("run", path, "--random", "--dim", "b=0,n=5", inputs=inputs)
    assert "tensor<3x5xf32>" in command("specialize", path, "--dim", "b=3,n=5", inputs=inputs)
    command("compare", path, path, "--dim", "b=3,n=5", inputs=inputs)
    command("compile", path, "--max", "b=2,n=4", "-o", tmp_path / "b", inputs=inputs)
    model, x, w = callmodule.load(tmp_path / "b", compile_on_call=False, cache_dir=False), normal(1, 2), normal(2, 3)
    assert_close(model(x, w=w, c=0)[0], x @ w)
    for words in (["x: b", "--input", "x: b"], ["b, 2"], [": b"]):
        assert "once for each name" in command("inspect", path, "--input", *words, status=2)


def test_settings_keep_their_order(tmp_path):
    publish(tmp_path, {config.NAME: '[inputs]\n"past.v" = "b, p"\nx = ["b", 4]\n"past.k" = ""'})
    found = config.read(tmp_path, tmp_path, ModelSettings(load={"inputs": TOKENS})).load["inputs"]
    assert list(found.items()) == [("past.v", "b, p"), ("x", ["b", 4]), ("past.k", "")]
    publish(tmp_path, {config.NAME: '[inputs]\npast.v = "b, p"\nx = "b"\npast.k = ""'})
    with refused("inputs must be a table such as"):
        config.read(tmp_path, tmp_path, ModelSettings())


def test_the_server_uses_them(tmp_path):
    settings = 'inputs = {ids = "b, s", mask = "b, s"}\nwarmup = [{b = 4, s = 8}]'
    publish(tmp_path, {"m/1/model.mlir": ENCODER.read_bytes(), f"m/{config.NAME}": settings})
    ids, mask, expected = from_pytorch(ENCODER)

    def infer(**arrays):
        inputs = [{"name": n, "datatype": "INT64", "shape": a.shape, "data": a.tolist()} for n, a in arrays.items()]
        return server.send("/v2/models/m/infer", {"inputs": inputs})[1]

    with serving(tmp_path, {"m": None}, "--bucket", "s=8") as server, ThreadPoolExecutor(3) as pool:
        metadata = server.send("/v2/models/m")[1]
        assert [each["name"] for each in metadata["inputs"]] == ["ids", "mask"]
        assert metadata["parameters"]["merged_along"] == "b"
        answers = pool.map(lambda row: infer(mask=mask[row : row + 1], ids=ids[row : row + 1]), range(3))
        assert_close([answer["outputs"][0]["data"] for answer in answers], expected)
        assert "mask.shape[1] is 1, but its size 's' is 5" in infer(ids=ids, mask=mask[:, :1])["error"]
