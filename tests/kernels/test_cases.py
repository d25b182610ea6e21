"""Each case of the kernels' table, against float64 NumPy: on the build that this CPU uses, and on every other."""

import importlib.util
import random
import shutil

import numpy as np
import pytest
import replaying
from helpers import assert_close, kernels_of
from kernel_cases import CASES, TIMED

import callmodule
from callmodule._kernels import build, library


def spoiled(x, values):
    """A few elements of the last row get these values."""
    x = x.copy()
    x[-1:].flat[np.linspace(0, x[-1:].size - 1, len(values) * bool(x.size), dtype=int)] = values
    return x


def check(case, model):
    inputs = case.inputs()
    clean = model(*inputs)
    assert_close(clean, case.expected(inputs), 1e-4)
    if case.is_exact:
        for whole in ([np.round(each * 4) for each in inputs], list(map(np.zeros_like, inputs))):
            np.testing.assert_array_equal(model(*whole), case.expected(whole))
    for values in ([np.nan], [np.inf], [-np.inf, np.nan], [1e15, -3e14]):
        changed = [spoiled(inputs[0], values), *inputs[1:]]
        result, expected = model(*changed), case.expected(changed)
        np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
        assert_close(result, expected, 1e-3)
        np.testing.assert_array_equal(result[:-1], clean[:-1])
    np.testing.assert_array_equal(model(*inputs), clean)
    return clean


@pytest.mark.parametrize("name", CASES)
def test_on_this_cpu(name):
    model = callmodule.load(CASES[name].exported(), cache_dir=False)
    check(CASES[name], model)
    assert kernels_of(model) == CASES[name].kernels.split()


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMED)
def test_at_a_real_size(name):
    case = TIMED[name]
    model, inputs = callmodule.load(case.exported(), cache_dir=False), case.inputs()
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
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.kernels])
def test_on_another_build(replayer, name):
    case = CASES[name]
    with replayer.in_use():
        replayer.threads = 3
        model = callmodule.load(case.exported(), cache_dir=False)
        result = check(case, model)
        for replayer.threads in (1, 64):
            np.testing.assert_array_equal(model(*case.inputs()), result)
    if replayer.sanitizes:
        refusals = [replayer.run(call) is None for call in damaged(replayer.calls[-1], random.Random(name))]
        assert any(refusals)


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
