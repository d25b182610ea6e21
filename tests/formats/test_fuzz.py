"""Seeded damage to what our parsers read. tools/fuzz.py does the same with coverage guidance."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from fuzz_targets import TARGETS
from helpers import assert_close, model_of, normal, refused
from hypothesis import given, settings
from hypothesis import strategies as st

from callmodule import CallModuleError
from callmodule._core import dims
from callmodule.testing import check_export


def damaged(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 8])):
        at, other = (generator.randrange(len(data) + 1) for _ in range(2))
        data[at : at + generator.choice([0, 1, 1, 1, 4, len(data)])] = generator.choice(
            [generator.randbytes(1), generator.randbytes(1), b"\xff" * 4, b"\0", b"", data[other : other + 4]]
        )
    return bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)
def test_damage_gives_a_result_or_our_error(target):
    seeds, generator = TARGETS[target](), random.Random(0)
    for seed in seeds:
        target(seed)
    for _ in range(400):
        try:
            target(damaged(generator.choice(seeds), generator))
        except CallModuleError as error:
            assert str(error)


def combined(parts):
    forms = st.sampled_from(
        [
            "{} + {}",
            "{} - {}",
            "{}*{}",
            "({})*({})",
            "max({}, {})",
            "min({}, {})",
            "floordiv({}, 3) - -{}",
            "mod({}, 5)*b^2 + {}",
        ]
    )
    return st.builds(str.format, forms, parts, parts)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.recursive(st.sampled_from(["a", "b", "2", "7"]), combined, max_leaves=8), st.integers(1, 9), st.integers(1, 9)
)
def test_dimension_expressions_mean_what_python_says(text, a, b):
    names = {"a": a, "b": b, "floordiv": int.__floordiv__, "mod": int.__mod__}
    assert dims.evaluate(text, {"a": a, "b": b}) == eval(text.replace("^", "**"), names)


@pytest.mark.parametrize(
    "constraint",
    [
        "b <= 1_0",
        "+b <= +10",
        "(b,) <= (1_0)",
        "b, <= 10,",
        "\tb\n<= 10\n",
        "b + -2^2 <= 14",
        "-b >= -5*2",
        "b <= 3^2 + 1",
    ],
)
def test_constraints_mean_what_jax_says(constraint):
    model = model_of(jnp.negative, "b", constraints=[constraint], buckets="auto")
    assert_close(model(normal(9)), -normal(9))
    assert [dims.constraint(constraint).holds({"b": size}) for size in (10, 11)] == [True, False]
    assert {"b": 10} in check_export(model, np.negative)
    with refused("constraint"):
        model(normal(11))


def test_solving():
    assert dims.solve([("x", "2*h + b*h + 1", 16), ("y", "b", 3), ("z", "mod(c, 2)", 1)]) == {"b": 3, "h": 3}
    for equations in ([("x", "2*h", 3)], [("x", "h + 3", 3)], [("x", "h", 2), ("y", "h^2", 5)]):
        with pytest.raises(CallModuleError, match=" is "):
            dims.solve(equations)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "b**2",
        "9^9^9",
        "b^999",
        "(" * 999 + "b",
        "-" * 999 + "b",
        "b+" * 9999,
        "floordiv(1, 0)",
        "",
        "9" * 30,
    ],
)
def test_bad_expressions(text):
    with pytest.raises(CallModuleError):
        dims.read(text)
