"""Each case of the kernels' table, against float64 NumPy: on the build that this CPU uses, and on every other."""

import importlib.util
import itertools
import random
import shutil

import numpy as np
import pytest
import replaying
from helpers import assert_close, kernels_of, weights_of
from kernel_cases import CASES, IN_EVERY_STORAGE, STORAGES, TIMED, loaded

from callmodule._kernels import build, library


def spoiled(x, values):
    """A few elements of the last row get these values."""
    x = x.copy()
    x[-1:].flat[np.linspace(0, x[-1:].size - 1, len(values) * bool(x.size), dtype=int)] = values
    return x


ROUNDING = {"bfloat16": 0.005, "int8": 0.02, "int4": 0.15}
"""The most error in a lower precision, as a share of the result's norm."""
RUNS = [(name, "f32") for name in CASES] + list(itertools.product(IN_EVERY_STORAGE, STORAGES[1:]))
STORED_AS = {"bf16": "bfloat16", "f16": "float16", "bfloat16": "bfloat16", "int8": "uint8", "int4": "uint8"}


def check(case, model, storage):
    inputs, rounding = case.inputs(), ROUNDING.get(storage)
    clean, expected = model(*inputs), case.expected(inputs)
    if rounding:
        assert np.linalg.norm(clean - expected) < rounding * np.linalg.norm(expected)
    else:
        assert_close(clean, expected, 1e-4)
    if case.is_exact and not rounding:
        for whole in ([np.round(each * 4) for each in inputs], list(map(np.zeros_like, inputs))):
            np.testing.assert_array_equal(model(*whole), case.expected(whole))
    for values in ([np.nan], [np.inf], [-np.inf, np.nan], [1e15, -3e14]):
        changed = [spoiled(inputs[0], values), *inputs[1:]]
        result, expected = model(*changed), case.expected(changed)
        np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
        np.testing.assert_array_equal(np.isposinf(result), np.isposinf(expected))
        if not rounding:
            assert_close(result, expected, 1e-3)
        np.testing.assert_array_equal(result[:-1], clean[:-1])
    np.testing.assert_array_equal(model(*inputs), clean)
    return clean


@pytest.mark.parametrize(("name", "storage"), RUNS)
def test_on_this_cpu(name, storage):
    case = CASES[name]
    result = check(case, model := loaded(case, storage), storage)
    assert kernels_of(model) == case.kernels.split()
    if storage != "f32":
        assert max(weights_of(model), key=lambda pair: np.prod(pair[0]))[1] == STORED_AS[storage]
    if storage in ("bf16", "f16"):
        np.testing.assert_array_equal(result, loaded(case)(*case.inputs()))


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMED)
def test_at_a_real_size(name):
    case = TIMED[name]
    model, inputs = loaded(case), case.inputs()
    assert_close(model(*inputs), case.expected(inputs), 1e-4)
    assert kernels_of(model) == [case.kernels]


def other_builds():
    """Each with whether it runs under AddressSanitizer, and what emulates it."""
    sets = build.INSTRUCTION_SETS
    found = {name: (sets[name], True, []) for name in library.runnable()}
    if "avx2" in found and "avx512" not in found:
        found["avx512's tiles on avx2"] = sets["avx512"]._replace(flags=sets["avx2"].flags), True, []
    return {"neon": (sets["neon"], False, ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"])} | found


@pytest.fixture(scope="module", params=other_builds())
def replayer(request, tmp_path_factory):
    chosen, sanitizes, emulator = other_builds()[request.param]
    if not importlib.util.find_spec("ziglang") or not shutil.which(emulator[0] if emulator else "gcc"):
        pytest.skip("it needs the extra [lint], GCC, and Debian's qemu-user and libc6-arm64-cross")
    found = replaying.Replayer([*emulator, replaying.compiled(chosen, tmp_path_factory.mktemp("replay"), sanitizes)])
    found.sanitizes = sanitizes
    yield found
    found.process.stdin.close()
    assert found.process.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "storage"), [run for run in RUNS if CASES[run[0]].kernels])
def test_on_another_build(replayer, name, storage):
    case = CASES[name]
    with replayer.in_use():
        replayer.threads = 3
        result = check(case, model := loaded(case, storage), storage)
        for replayer.threads in (1, 64):
            np.testing.assert_array_equal(model(*case.inputs()), result)
    if storage in ("int8", "int4"):  # Each instruction gives the same integers.
        np.testing.assert_array_equal(loaded(case, storage)(*case.inputs()), result)
    if replayer.sanitizes:
        refusals = [replayer.run(call) is None for call in damaged(replayer.calls[-1], random.Random(name))]
        assert any(refusals)


@pytest.mark.slow
@pytest.mark.parametrize("replayer", ["neon"], indirect=True)
def test_on_an_arm_with_no_dot_products(replayer):
    old = replaying.Replayer([replayer.process.args[0], "-cpu", "cortex-a72", *replayer.process.args[1:]])
    with old.process, old.in_use():
        for name, storage in [("bytes", "f32"), *itertools.product(["dense, whole blocks"], STORAGES[3:])]:
            check(CASES[name], loaded(CASES[name], storage), storage)


def damaged(call, random):
    """A handler must refuse each of these, or else stay inside its arrays."""
    for at, (type_, count, data) in enumerate(call.arguments):
        for changed in ([], [(type_, count - 1, data[: len(data) // count * (count - 1)])], [(2, count, data[:count])]):
            yield call._replace(arguments=[*call.arguments[:at], *changed, *call.arguments[at + 1 :]])
    yield call._replace(count=call.count - 1)
    for name, numbers in call.attributes.items():
        yield call._replace(attributes=call.attributes | {name: numbers[:-1]})
        for at in random.sample(range(len(numbers)), min(len(numbers), 8)):
            changed = random.choice([-1, 0, numbers[at] + 1, numbers[at] - 1, numbers[at] * 2, 2**62, -(2**62)])
            yield call._replace(attributes=call.attributes | {name: [*numbers[:at], changed, *numbers[at + 1 :]]})
