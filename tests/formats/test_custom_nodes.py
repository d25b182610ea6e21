"""A jax.export file stores a namedtuple's fields as it stores another class's static strings."""

import collections
import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers import refused, spec
from jax import export

import callmodule
from callmodule._ir import parsing
from callmodule._xla import mlir

Span = collections.namedtuple("Span", "low high")
Reversed = collections.namedtuple("Reversed", "high low")
Layer = dataclasses.make_dataclass("Layer", ["w", "b", "first", "second"])
ONE, TEN = np.ones(2, np.float32), np.full(2, 10, np.float32)


class Backwards(collections.namedtuple("Backwards", "w b")):
    pass


export.register_namedtuple_serialization(Span, serialized_name="nodes.Span")
jax.tree_util.register_dataclass(Layer, ["w", "b"], ["first", "second"])
jax.tree_util.register_pytree_node(Backwards, lambda n: ((n.b, n.w), ("w", "b")), lambda _, c: Backwards(*c[::-1]))
for each in (Layer, Backwards):
    export.register_pytree_node_serialization(
        each,
        serialized_name=f"nodes.{each.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=json.loads,
    )


def exported(function, *args, **kwargs):
    return bytes(export.export(jax.jit(function))(*args, **kwargs).serialize())


@pytest.mark.parametrize("shape", ["2", "n"])
@pytest.mark.parametrize("static", [("b", "w"), ("relu", "same")])
def test_static_strings_are_not_names(static, shape):
    x = spec(shape)
    model = callmodule.load(exported(lambda it: Layer(it.w - it.b, it.b, *static), Layer(x, x, *static)))
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["arg0.0", "arg0.1", "result0", "result1"]
    for layer in (Layer(TEN, ONE, *static), (TEN, ONE)):
        assert (type(result := model(layer)), result[0][0]) == (tuple, 9)
    with refused("must be a tuple of 2 items; it is a dict"):
        model({"w": TEN, "b": ONE})


def test_a_registered_tuple_is_flattened_as_jax_does():
    model = callmodule.load(exported(lambda it: it.w - it.b, Backwards(ONE, ONE)))
    assert model(Backwards(w=TEN, b=ONE))[0] == 9


@pytest.mark.parametrize("shape", ["2", "n"])
def test_namedtuples_keep_their_names_among_other_nodes(shape):
    def function(unused, *rest, span):
        layer = rest[0]["a'].b"]
        return Span(layer.w.high - span.high[0], {"low": Span(layer.b, None)})

    x = spec(shape)
    arguments = Span(x, x), {"a'].b": Layer(Span(x, x), x, "b", "w")}
    model = callmodule.load(exported(function, *arguments, span=Span(None, [x])))
    names = ["arg0.low", "arg0.high", "arg1.a'].b.0.low", "arg1.a'].b.0.high", "arg1.a'].b.1", "span.high.0"]
    assert [each.name for each in model.inputs] == names
    result = model((ONE, ONE), {"a'].b": (Reversed(TEN, ONE), ONE)}, span={"high": [ONE], "low": None})
    assert (result.low[0], result.high["low"].low[0]) == (9, 1)


def test_without_the_modules_names_no_order_is_guessed():
    original = export.export(jax.jit(lambda span: span.high - span.low))(Span(ONE, ONE))
    with parsing.opened(original.mlir_module_serialized) as module:
        parsing.run_native(module, "strip-debuginfo")
        stripped = mlir.serialize(module, mlir.newest_version())
    model = callmodule.load(bytes(dataclasses.replace(original, mlir_module_serialized=stripped).serialize()))
    assert model(Span(ONE, TEN))[0] == model((ONE, TEN))[0] == 9
    with refused("has the fields high, low, but the export lists low, high"):
        model(Reversed(TEN, ONE))
    with refused("must be a tuple"):
        model({"low": ONE, "high": TEN})


def test_a_namedtuple_with_a_field_in_another_place_is_refused():
    model = callmodule.load(exported(lambda span: span.high - span.low, Span(ONE, ONE)))
    with refused("has the fields high, other"):
        model(collections.namedtuple("Other", "high other")(TEN, ONE))


def test_an_object_whose_static_strings_differ_is_refused():
    model = callmodule.load(exported(lambda it: it.w - it.b, Layer(ONE, ONE, "price", "cost")))
    with refused("has the static data cost, price, but the export has price, cost"):
        model(Layer(ONE, TEN, "cost", "price"))
