"""Masked padding against JAX and NumPy, with the padding poisoned."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from helpers import DATA, assert_close, exported, model_of, normal, poisoned
from jax import lax

import callmodule
from callmodule._core import dims
from callmodule._core.spans import Span, Spans

POISONS = [(np.nan, 2**31 - 1), (np.inf, -(2**31)), (-3e38, -1)]
BUCKETS = {"b": 4, "s": 8, "t": 6}
SHORTFALLS = [(1, 3, 1), (99, 99, 99), (0, 1, 4), (2, 0, 0)]
STAY_EXACT = {"kernel-gradient": ["s"]}
RECORDED = list(programs.recorded(DATA / "programs.jsonl"))
# CALLMODULE_TEST_SEEDS=100:400 draws new programs.
SEEDS = range(*map(int, os.environ.get("CALLMODULE_TEST_SEEDS", "100:102").split(":")))
# Most of a test is compiling JAX's side for each shape.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def exact_variables(program, shortfalls, poison):
    """Those that are not padded, in calls whose sizes are so far below the bucket. A wrong result fails."""
    data = exported(program.function, *program.shapes, constraints=program.constraints)
    obstacles = callmodule.load(data)._runner.engine.masking().obstacles
    tops = {name: max(BUCKETS[name], least + 1) for name, least in program.minimums.items()}
    model = callmodule.load(data, buckets={name: [top] for name, top in tops.items() if name not in obstacles})
    original = jax.jit(program.function, compiler_options=QUICKLY)
    for shortfall in shortfalls:
        less = dict(zip(BUCKETS, shortfall, strict=True))
        arguments = program.arguments({n: max(top - less[n], program.minimums[n]) for n, top in tops.items()})
        with poisoned(*poison):
            results = model(*arguments)
        for result, expected in zip(results, original(*arguments), strict=True):
            assert_close(result, expected, 1e-3)
    assert obstacles or model.stats.compiles == 1
    return sorted(obstacles)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), [(f, name) for f, steps in programs.STEPS.items() for name in steps])
def test_each_step(family, name):
    found = exact_variables(programs.single(family, name), [(1, 3, 0), (2, 6, 0)], POISONS[0])
    assert found == STAY_EXACT.get(name, [])


CHOSEN = range(0, len(RECORDED), 1 if "CALLMODULE_TEST_SEEDS" in os.environ else 2)


@pytest.mark.parametrize("at", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 4)) for n in CHOSEN])
def test_recorded_programs_are_padded(at):
    program, may_stay_exact = RECORDED[at]
    print(*program.steps, sep="; ")
    shortfalls = [SHORTFALLS[0], SHORTFALLS[1 + at // 3 % 3]]
    assert set(exact_variables(program, shortfalls, POISONS[at % 3])) <= set(may_stay_exact)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_new_programs_are_padded_unless_a_step_is_known_not_to_be(seed):
    program = programs.generate(seed)
    print(*program.steps, sep="; ")
    if exact_variables(program, SHORTFALLS, POISONS[seed % 3]):
        assert any(link.name in STAY_EXACT for link in program.links)


def sweep(function, dtype="float32", poison=np.nan, values=normal, least=1):
    """Every size of a vector in a bucket, on one executable."""
    options = {"constraints": [f"s >= {least}", "s <= 7"], "buckets": {"s": [7]}}
    model = model_of(function, ("s", dtype), **options)
    for size in range(least, 8):
        x = np.asarray(values(size)).astype(dtype)
        with poisoned(poison, poison):
            results = model.call_flat(x)
        for result, expected in zip(
            results, jax.tree.leaves(jax.jit(function, compiler_options=QUICKLY)(x)), strict=True
        ):
            assert_close(result.astype(complex), np.asarray(expected).astype(complex))
    assert model.stats.compiles == 1


SPECIAL = {
    "a size that shrinks as the variable grows": lambda x: jnp.concatenate([jnp.ones(19 - 2 * x.size), x]).cumsum(),
    "a size that goes up and down": lambda x: jnp.pad(x, (0, -x.size % 3)).reshape(-1, 1).mean(0),
    "a reducer of its own": lambda x: lax.reduce(abs(x), 0.0, lambda a, b: jnp.hypot(a, b), [0]),
    "windows with such a reducer": lambda x: lax.reduce_window(x, 0.0, jnp.logaddexp, (3,), (1,), [(2, 0)]),
    "a window as large as the axis": lambda x: lax.reduce_window(x, 0.0, lax.add, x.shape, (1,), "VALID"),
    "the size in a hash": lambda x: x + (jnp.int32(x.size) * 1_000_000_007 // 3 % 11),
    "unsigned indices": lambda x: x.at[jnp.uint32([0, 6, 2**32 - 1])].add(1, mode="drop"),
    "narrow indices": lambda x: jnp.take(x, jnp.uint8([0, 200, 3]), mode="clip"),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_cases(name):
    sweep(SPECIAL[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "poison"), [("bool", True), ("int8", 127), ("uint16", 9), ("bfloat16", np.nan), ("complex64", np.nan)]
)
def test_other_dtypes(dtype, poison):
    def function(x):
        return x.sum(), x.prod(), x.cumsum(), x.all(), x.any(), jnp.sort(x), x[::-1], jnp.tile(x, 2), x @ x

    sweep(function, dtype, poison, lambda size: np.arange(1, size + 1) % 3)


def test_real_values_that_sort_last_still_come_before_the_padding():
    def function(x):
        return lax.top_k(x, 2), lax.top_k(x, x.size), jnp.argsort(x), jnp.argsort(x, descending=True), x.argmax()

    sweep(function, poison=np.inf, values=lambda size: [-np.inf, -np.nan, -np.inf, np.nan, 0, -0.0, 1][:size], least=2)


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (
            lambda x: lax.conv_general_dilated(x[None, None], x[None, None], (1,), [(1, 1)]),
            "has a window whose size or step varies",
        ),
        (lambda x: lax.reduce(x, 5.0, lax.add, [0]), "starts from a value"),
        (lambda x: lax.reduce_window(x, 1.0, lax.add, (3,), (1,), "SAME"), "starts from a value"),
        (lambda x: lax.rng_bit_generator(jnp.uint32([1, 2, 3, 4]), x.shape)[1], "other numbers"),
        (lambda x: jnp.linalg.cholesky(jnp.eye(x.size) + jnp.outer(x, x)), "works along the axis"),
        (lambda x: lax.pad(x, 0.0, [(0, 0, x.size)]), "between the others"),
        (lambda x: lax.reduce_window(x, 0.0, jnp.logaddexp, (3,), (1,), "SAME"), "a reducer of its own"),
        (lambda x: lax.reduce_window(x, 0.0, jnp.logaddexp, (3,), (2,), "SAME"), "a reducer of its own"),
        (lambda x: lax.reduce_window(x, 0.0, jnp.logaddexp, x.shape, (1,), "VALID"), "a reducer of its own"),
        (lambda x: lax.dot(*[abs(x).astype(jnp.float8_e8m0fnu)] * 2, preferred_element_type=x.dtype), "has no zero"),
    ],
)
def test_what_cannot_be_masked_is_named_and_stays_exact(function, obstacle):
    model = model_of(function, "s", buckets="auto")
    assert obstacle in model._runner.engine.masking().obstacles["s"]
    assert_close(model(normal(5)), function(normal(5)))


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: jnp.roll(x, jnp.int32(x.size) * 1103515245 + 12345), (1, 5, 6, 7)),
        (lambda x: lax.dynamic_slice(x, [jnp.int32(x.size) * jnp.int32(x.size) % 7], [1]), (40000, 50000, 50001)),
    ],
)
def test_a_start_that_wraps_around_is_the_wrapped_one(function, sizes):
    model = model_of(function, "s", buckets={"s": [sizes[-1] + 9]})
    for size in sizes:
        assert_close(model(normal(size)), jax.jit(function)(normal(size)))


def test_unnamed_sizes_that_differ_do_not_run_on_a_bucket_of_rows():
    module = b"""func.func @main(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
      %size = stablehlo.get_dimension_size %y, dim = 0 : (tensor<?xf32>) -> tensor<i32>
      %shape = stablehlo.reshape %size : (tensor<i32>) -> tensor<1xi32>
      %wide = stablehlo.dynamic_broadcast_in_dim %x, %shape, dims = [0]
        : (tensor<?xf32>, tensor<1xi32>) -> tensor<?xf32>
      %sum = stablehlo.add %wide, %y : tensor<?xf32>
      return %sum : tensor<?xf32>
    }"""
    model, y = callmodule.load(module, buckets="auto"), normal(3)
    assert_close(model(y, y), y + y)
    assert_close(model(np.float32([100]), y), y + 100)


UNNAMED = b"""func.func @main(%x: tensor<?x?xf32>, %y: tensor<?xf32>) -> tensor<f32> {
  %rows = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?x?xf32>) -> tensor<i32>
  %columns = stablehlo.get_dimension_size %x, dim = 1 : (tensor<?x?xf32>) -> tensor<i32>
  %0 = stablehlo.reshape %rows : (tensor<i32>) -> tensor<1xi32>
  %1 = stablehlo.reshape %columns : (tensor<i32>) -> tensor<1xi32>
  %shape = stablehlo.concatenate %0, %1, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
  %wide = stablehlo.dynamic_broadcast_in_dim %y, %shape, dims = [1] : (tensor<?xf32>, tensor<2xi32>) -> tensor<?x?xf32>
  %product = stablehlo.multiply %x, %wide : tensor<?x?xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%product init: %zero) applies stablehlo.add across dimensions = [0, 1]
    : (tensor<?x?xf32>, tensor<f32>) -> tensor<f32>
  return %sum : tensor<f32>
}"""


def test_unnamed_sizes_are_masked_each_for_itself_and_a_true_size_of_1_expands():
    model = callmodule.load(UNNAMED, buckets={"?": [6]})
    for rows, columns, count in ((2, 5, 5), (3, 4, 1), (6, 1, 1)):
        with poisoned():
            result = model(normal(rows, columns), normal(count))
        assert_close(result, (normal(rows, columns) * normal(count)).sum())
    assert model.stats.compiles == 1
    with pytest.raises(callmodule.CallModuleError):
        model(normal(2, 5), normal(3))


@pytest.mark.parametrize("most", [9, 600], ids=["tried", "by its terms"])
@pytest.mark.parametrize("text", ["a*b - 3*a", "mod(a, b) - floordiv(-a, 2)", "max(a - b, 0)", "floordiv(a, b - 9999)"])
def test_a_span_holds_every_value(text, most):
    size, ends = dims.parse(text), (1, 2, 3, most // 2, most - 1, most)
    values = [size.evaluate({"a": a, "b": b}) for a, b in itertools.product(ends, ends)]
    span = Spans(dict.fromkeys("ab", Span(1, most))).of(size)
    assert span.least <= min(values) and max(values) <= span.most
