"""Structures, dtypes and the checking of arguments."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import NEGATE, assert_close, exported, model_of, normal, python, refused, spec
from jax import export

import callmodule
from callmodule._core import dtypes


def test_public_names():
    import callmodule.hlo
    import callmodule.testing

    assert callmodule.__all__ == [
        *("CallModuleError", "Cluster", "DeviceArray", "Generator", "Model", "Program", "__version__"),
        *("call_module", "compare", "from_torch", "load", "locate", "register_kernel", "to_device"),
    ]
    assert all(getattr(callmodule, name) for name in callmodule.__all__)
    assert callmodule.hlo.__all__ == ["Computation", "Instruction", "Module"]
    assert callmodule.testing.__all__ == ["ExportFailure", "check_export"]
    assert [name for name in dir(callmodule.Model) if not name.startswith("_")] == [
        *(
            "bind",
            "call_flat",
            "devices",
            "inputs",
            "on_device",
            "outputs",
            "save",
            "specialize",
            "stats",
            "vjp",
            "warmup",
        )
    ]


def test_trees_keywords_and_dropped_arguments():
    def function(params, unused, *, scale, self):
        return {"sum": params["w"] + params["layers"][1], "rest": (None, [scale * self])}

    x = spec("2")
    data = export.export(jax.jit(function))({"w": x, "layers": [None, x]}, x, scale=spec(""), self=x).serialize()
    model = callmodule.load(data)
    assert [s.name for s in model.inputs] == ["arg0.layers.1", "arg0.w", "arg1", "scale", "self"]
    assert [s.name for s in model.outputs] == ["rest.1.0", "sum"]
    a, b = normal(2), normal(2, seed=1)
    result = model({"w": a, "layers": [None, b]}, a, scale=3, self=b)
    assert result["rest"][0] is None
    assert_close(result["sum"], a + b)
    assert_close(result["rest"][1], [3 * b])
    with refused(r"args\[0\] must have the keys: layers, w"):
        model({"w": a}, a, scale=3, self=b)
    with refused("kwargs must have the keys: scale, self"):
        model({"w": a, "layers": [None, b]}, a)
    with refused(r"arg1 has the wrong shape: expected float32\[2\], got float32\[3\]"):
        model({"w": a, "layers": [None, b]}, normal(3), scale=3, self=b)


def test_custom_nodes():
    Pair = collections.namedtuple("Pair", "low high")
    Box = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Box", ["z", "a"]), ["a", "z"], [])
    export.register_namedtuple_serialization(Pair, serialized_name="tests.Pair")
    export.register_pytree_node_serialization(
        Box, serialized_name="tests.Box", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: ()
    )

    def function(pair, box):
        return Pair(pair.low - box.a, collections.OrderedDict(y=pair.high, x=box.z))

    model = callmodule.load(
        export.export(jax.jit(function))(Pair(spec(""), spec("")), Box(spec(""), spec(""))).serialize()
    )
    Swapped = collections.namedtuple("Swapped", "high low")
    for pair in (Pair(10, 20), (10, 20), {"high": 20, "low": 10}, Swapped(20, 10)):
        for box in (Box(z=2, a=1), (1, 2)):
            result = model(pair, box)
            assert (type(result).__name__, result.low, list(result.high.items())) == ("Pair", 9, [("y", 20), ("x", 2)])


@pytest.mark.parametrize("name", dtypes.NAMES)
@pytest.mark.parametrize("count", [0, 5, 40_001])
def test_every_dtype_goes_in_and_out(name, count):
    dtype, type_ = dtypes.from_mlir(name), f"tensor<?x{name}>"
    model = callmodule.load(f"func.func @main(%x: {type_}) -> {type_} {{\n return %x : {type_} }}".encode())
    x = np.resize([1, 2, -1, 4, 1], count).astype(dtype)
    for result in (model(x), model(x), np.asarray(model.on_device()(callmodule.to_device(x)))):
        assert (result.dtype, result.tobytes(), result.flags.writeable) == (dtype, x.tobytes(), True)


def test_low_precision_arithmetic():
    model = model_of(
        lambda x, q: (x * 2, (q.astype("int8") - 1).astype(jnp.int4)), ("b", jnp.bfloat16), ("b", jnp.int4)
    )
    doubled, less = model(np.array([1.5, -3, 0], ml_dtypes.bfloat16), [7, -7, 0])
    assert (doubled.astype(float).tolist(), less.astype(int).tolist()) == ([3, -6, 0], [6, -8, -1])
    with refused("int4, which its int64 value 8 does not fit"):
        model(doubled, [8, 0, 0])


def test_64_bits_need_no_switch():
    with jax.enable_x64():
        data = exported(lambda x, n: (x + 1e-12, n + 1), ("", "float64"), ("", "int64"))
    assert callmodule.load(data)(1.0, 2**60) == (1 + 1e-12, 2**60 + 1)


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_a_key_is_taken_as_it_is_or_as_its_raw_data(kind):
    key = jax.random.key(7, impl=kind)
    model = callmodule.load(export.export(jax.jit(lambda key: jax.random.uniform(key, (3,))))(key).serialize())
    model.warmup([key])
    for result in (model(jax.random.key_data(key)), model(key), model(key), model.bind({0: key})()):
        assert_close(result, jax.random.uniform(key, (3,)))
    with refused("arg0 has the wrong shape"):
        model(jax.random.split(key))
    with refused(r"wrong dtype: expected key<.*, got key<urbg>"):
        model(jax.random.key(7, impl="unsafe_rbg"))


def test_a_scalar_integer_result_is_right_every_time():
    model = model_of(jnp.argmax, "9")
    assert [model(np.eye(9, dtype="f4")[7]) for _ in range(3)] == [7, 7, 7]


@pytest.mark.parametrize("rows", [3, 5000])
def test_any_layout_gives_the_same(rows):
    model, x = model_of(lambda x: x[:, ::-1] + 1, "b, 4"), normal(rows, 4)
    forms = [x, np.asfortranarray(x), x.astype(">f4"), x.astype("f8"), x[::-1].copy()[::-1], jnp.asarray(x), x.tolist()]
    unaligned = np.frombuffer(b"_" + x.tobytes(), "f4", offset=1).reshape(x.shape)
    for form in [*forms, unaligned, np.asmatrix(x), *forms]:
        assert_close(model(form), x[:, ::-1] + 1)
    assert model.stats.compiles == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(2, "i4"), [1, 2]), r"arg0 has the wrong dtype: expected float32\[2\], got int32\[2\]"),
        ((np.zeros(2, "f2"), [1, 2]), "got float16"),
        ((np.zeros(2, "c8"), [1, 2]), "got complex64"),
        (([0, 0], [1.0, 2.0]), "arg1 has the wrong dtype"),
        (([0, 0], [True, False]), "got bool"),
        (([0, 0], [1, 2**31]), "value 2147483648 does not fit"),
        (([0, 0], [1, 2**80]), "must be an array of numbers"),
        ((np.zeros((1, 2), "f4"), [1, 2]), "wrong shape"),
        (("text", [1, 2]), "must be an array of numbers"),
        ((None, [1, 2]), "must be an array of numbers"),
        (([[1], [1, 2]], [1, 2]), "not an array"),
        ((np.ma.array(np.zeros(2, "f4")), [1, 2]), "masked"),
        (([0, 0],), "takes 2 arguments"),
    ],
)
def test_mismatches_are_named(arguments, message):
    model = model_of(lambda x, n: x * n, "2", ("2", "int32"))
    model(np.zeros(2, "f4"), np.zeros(2, "i4"))
    with refused(message):
        model(*arguments)


MASKED = np.ma.array(np.float16([1, 2]), mask=[0, 1])


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("float16", [np.float32([70000, 1])], r"arg0\[0\] has the wrong dtype: expected float16\[2\], got float32"),
        ("float16", ([1, np.array(2, "f4")],), r"arg0\[0\]\[1\] has the wrong dtype"),
        ("float16", [[1, np.float32(70000)]], "70000.0 does not fit"),
        ("float32", [jnp.ones(2, "int32")], "wrong dtype"),
        ("int32", [np.array([True, False]), np.int32([1, 2])], "got bool"),
        ("float16", [MASKED], r"arg0\[0\] is a masked array"),
        ("float16", collections.deque([MASKED]), "masked"),
        ("float16", [[1, 70000]], "must be float16, which its int64 value 70000 does not fit"),
        ("float32", np.array([[1, -1e39]]), "value -1e.39 does not fit"),
        ("float32", [np.array([1, 1e39])], "does not fit"),
        ("complex64", np.array([[1, complex(np.inf, 1e39)]]), "does not fit"),
        (ml_dtypes.float8_e4m3fn, [[1, 500]], "500 does not fit"),
        (ml_dtypes.float8_e4m3fn, [[1, np.inf]], "inf does not fit"),
        (ml_dtypes.float4_e2m1fn, [[1, 100]], "100 does not fit"),
    ],
)
def test_no_conversion_loses_more_than_rounding(dtype, value, message):
    model = model_of(lambda x: x, ("b, 2", dtype))
    for use in (model, lambda value: model.bind({0: value})):
        with refused(message):
            use(value)


def test_arrays_inside_lists_convert_as_they_do_alone():
    floats, integers = model_of(lambda x: x, "b, 2"), model_of(lambda x: x, ("b, 2", "int32"))
    rows = [np.float64([0.5, np.inf]), (np.float32(2), 3), [np.nan, 3.4028235e38]]
    np.testing.assert_array_equal(floats(rows), np.float32(rows), strict=True)
    assert integers([np.uint64([1, 2]), np.int64([-3, 4])]).tolist() == [[1, 2], [-3, 4]]
    assert floats([list(np.arange(2))]).tolist() == [[0, 1]]
    with refused("masked"):
        callmodule.to_device([MASKED])


def test_a_misspelt_check_gets_a_warning():
    with pytest.warns(UserWarning, match="no check 'shape_assertion' .*: platform, shape_assertions"):
        model = model_of(jnp.negative, "b", constraints=["b <= 2"], disabled_checks=["shape_assertion"])
    with refused("b <= 2"):
        model(normal(3))


@pytest.mark.parametrize("size", [4, 100_000])
def test_results_and_arguments_do_not_share_memory(size):
    model = callmodule.load(export.export(jax.jit(lambda x: (x, x, x + 1), donate_argnums=0))(spec("b")).serialize())
    x = callmodule._xla.client.aligned_copies([np.ones(size, "f4")])[0]
    first = [model(x) for _ in range(2)]
    assert (x == 1).all()
    x[:] = 5
    model(x)
    first[1][0][:] = 9
    assert [(result.min(), result.max()) for call in first for result in call] == [(n, n) for n in (1, 1, 2, 9, 1, 2)]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((9, 5), (9, 2)), "constraint b <= 8.*found -1"),
        (((2, 4), (2, 2)), "remainder 1 when computing the value of 'h'"),
        (((2, 5), (3, 2)), r"args\[1\].shape\[0\] \(= 3\)"),
        (((0, 5), (0, 2)), "value >= 1 for dimension variable 'b'"),
    ],
)
def test_broken_constraints_give_the_modules_own_message(shapes, message):
    model = model_of(
        lambda x, y: x[:, : y.shape[1]] + y + jnp.arange(8.0)[: x.shape[0], None],
        "b, 2*h + 1",
        "b, h",
        constraints=["b <= 8"],
    )
    with refused(message):
        model(*(normal(*shape) for shape in shapes))
    assert model.stats.compiles == 0


def test_disabled_shape_assertions():
    data = exported(lambda x: -x, "b", constraints=["b <= 2"])
    assert_close(callmodule.load(data, disabled_checks=["shape_assertions"])(normal(3)), -normal(3))
    with refused("b <= 2"):
        callmodule.load(data)(normal(3))


def test_bare_module_gets_its_dimension_names_from_its_assertions():
    scope = export.SymbolicScope()
    tree = {"w": spec("3"), "x": spec("b, floordiv(b, 2), 2*h", scope=scope)}
    bare = export.export(jax.jit(lambda tree: tree["x"].sum() * tree["w"]))(tree).mlir_module()
    assert [s.shape for s in callmodule.load(bare.encode()).inputs] == [(3,), ("b", "floordiv(b, 2)", "2*h")]


def test_tuples_in_a_bare_signature():
    model = callmodule.load(b"""
    func.func @main(%t: tuple<tensor<f32>, tuple<tensor<i32>>>) -> tuple<tuple<tensor<i32>>, tensor<f32>> {
      %a = stablehlo.get_tuple_element %t[0] : (tuple<tensor<f32>, tuple<tensor<i32>>>) -> tensor<f32>
      %b = stablehlo.get_tuple_element %t[1] : (tuple<tensor<f32>, tuple<tensor<i32>>>) -> tuple<tensor<i32>>
      %r = stablehlo.tuple %b, %a : tuple<tuple<tensor<i32>>, tensor<f32>>
      return %r : tuple<tuple<tensor<i32>>, tensor<f32>>
    }""")
    assert model((1.5, (2,))) == ((2,), 1.5)


IOTA = """func.func @main(%n: tensor<{0}>) -> tensor<?xi32> {{
  %shape = stablehlo.reshape %n : (tensor<{0}>) -> tensor<1x{0}>
  %0 = stablehlo.dynamic_iota %shape, dim = 0 : (tensor<1x{0}>) -> tensor<?xi32>
  return %0 : tensor<?xi32>
}}"""


@pytest.mark.parametrize("kind", ["i32", "i64"])
def test_dimension_values_come_from_the_load_or_from_each_call(kind):
    module = IOTA.format(kind).encode()
    assert callmodule.load(module, dim_args_spec=[3])().tolist() == [0, 1, 2]
    model = callmodule.load(module)
    assert [len(model(np.array(n, model.inputs[0].dtype))) for n in (2, 4, 2, 0)] == [2, 4, 2, 0]
    assert model.stats.compiles == 3


def test_a_run_time_index_does_not_compile_again():
    model = model_of(lambda x, i: jax.lax.dynamic_slice(x, (0, i), (x.shape[0], 2)), "b, 6", ("", "int32"))
    for index in range(4):
        assert_close(model(normal(2, 6), index), normal(2, 6)[:, index : index + 2])
    assert model.stats.compiles == 1


def test_gradient():
    data = exported(lambda x, n: (x**3 * n, n + 1), "b", ("", "int32"), vjp_order=1)
    x, nothing = normal(3), np.zeros((), jax.dtypes.float0)
    assert_close(callmodule.load(data).vjp().call_flat(x, 2, np.ones(3, "f4"), nothing)[0], 6 * x**2)
    with refused("vjp_order=2"):
        callmodule.load(data).vjp().vjp()
    with refused("no gradient"):
        callmodule.load(NEGATE).vjp()


def test_options_that_contradict_the_artifact():
    data = exported(lambda x: x, "2", platforms=("tpu", "cpu"))
    assert callmodule.load(data, platforms=["TPU", "CPU"])([1, 2]).tolist() == [1, 2]
    with refused("platforms was given as"):
        callmodule.load(data, platforms=["cpu", "tpu"])
    with refused("has signatures to choose from"):
        callmodule.load(data, signature="serve")


def test_jax_is_not_imported_and_can_come_later(tmp_path):
    (path := tmp_path / "model").write_bytes(exported(lambda x: (jnp.linalg.inv(x), x.astype(jnp.bfloat16)), "n, n"))
    code = """if True:
        import sys, numpy as np, callmodule
        model, x = callmodule.load(sys.argv[1]), 2 * np.eye(2, dtype="f4")
        narrow = [model(x) for _ in range(2)][1][1]
        assert callmodule.compare(callmodule.to_device(narrow), np.asarray(callmodule.to_device(narrow)))
        small = callmodule.load(sys.argv[2].encode())
        print(model(x)[0][0, 0], small(x[0])[0], small(x[0])[0], "jax" in sys.modules)
        import jax.numpy as jnp
        print(jnp.linalg.inv(x)[0, 0], model(jnp.asarray(x))[0][0, 0])"""
    for _ in ("cold", "from the cache, where LAPACK must still be initialised"):
        assert python(code, path, NEGATE.decode()).split() == ["0.5", "-2.0", "-2.0", "False", "0.5", "0.5"]


def test_bind_needs_a_dict():
    with refused("bind takes a dict"):
        model_of(lambda x: -x, "2").bind(normal(2))
