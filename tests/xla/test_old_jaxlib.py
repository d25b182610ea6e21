"""Programs that some release of XLA gets wrong. Every release that we support must give NumPy's values."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import python
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

import callmodule
from callmodule._ir import parsing
from callmodule._runtime import compiling
from callmodule._xla import backends, client

ZERO, LAYOUT = np.float32(0), ("NHWC", "HWIO", "NHWC")


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def padded(x, edges, gaps, fill=0):
    """NumPy's `lax.pad`."""
    for axis, ((low, high), gap) in enumerate(zip(edges, gaps, strict=True)):
        rows = np.moveaxis(x, axis, 0)
        places = low + (gap + 1) * np.arange(len(rows))
        result = np.full((places[-1] + 1 + high, *rows.shape[1:]), fill, x.dtype)
        inside = (places >= 0) & (places < len(result))
        result[places[inside]] = rows[inside]
        x = np.moveaxis(result, 0, axis)
    return x


def convolution(edges, dilations=(1, 1)):
    x, kernel = whole(2, 9, 10, 4), whole(2, 2, 4, 5)
    spread = padded(x, [(0, 0), *edges, (0, 0)], [0, *(step - 1 for step in dilations), 0])
    expected = np.einsum("nhwcij,ijco->nhwo", sliding_window_view(spread, (2, 2), (1, 2)), kernel)
    return lambda x, k: lax.conv_general_dilated(x, k, (1, 1), edges, dilations, None, LAYOUT), [x, kernel], expected


def window_after_pad(inner, gap, outer, dilation, size):
    def function(x):
        x = lax.pad(x, ZERO, [(0, 0, 1), (*inner, gap)])
        return lax.reduce_window(x, ZERO, lax.add, (1, size), (1, 1), [(0, 0), outer], (1, dilation))

    x = np.arange(1, 13, dtype=np.float32)[None]
    spread = padded(padded(x, [(0, 0), inner], [0, gap]), [(0, 0), outer], [0, dilation - 1])
    return function, [x], sliding_window_view(spread, size, 1).sum(-1)


def crops():
    draw = random.Random(0)

    def edge():
        return draw.randint(-2, 2), draw.randint(-2, 2)

    yield convolution([(0, 0), (-2, 1)])
    yield convolution([(0, 0), (-11, 3)])
    yield window_after_pad((-2, 0), 0, (2, 0), 1, 3)
    yield window_after_pad((0, 0), 0, (-2, 0), 1, 1)
    yield window_after_pad((-13, 4), 0, (1, -4), 2, 1)
    for _ in range(6):
        yield convolution([edge(), edge()], (draw.choice([1, 1, 2]), draw.choice([1, 1, 3])))
        yield window_after_pad(edge(), draw.choice([0, 2]), edge(), draw.choice([1, 3]), draw.choice([1, 3]))


def nested_slices():
    def read(x, i, j):
        return lax.dynamic_slice(lax.dynamic_slice(x, [i], [6]), [j], [3])

    def write(x, i, j):
        part = lax.dynamic_update_slice(lax.dynamic_slice(x, [i], [6]), jnp.full(3, -1, x.dtype), [j])
        return lax.dynamic_update_slice(x, part, [i])

    x = np.arange(12, dtype=np.float32)
    for i, j in [(2, 5), (9, 0), (9, 1), (1, 2)]:
        start = min(i, 6) + min(j, 3)
        yield read, [x, np.int32(i), np.int32(j)], x[start : start + 3]
        yield write, [x, np.int32(i), np.int32(j)], np.where((x >= start) & (x < start + 3), -1, x)


def loops():
    def trips(start, compare, end, step):
        def body(state):
            return state[0] + step, state[1] + 1

        return lambda count: lax.while_loop(lambda state: compare(state[0], end), body, (start, count))[1]

    for start, end, step in [(0, 1, 2), (0, 7, 2), (1, 0, 2), (3, 5, 3), (0, 4, 1)]:
        yield trips(start, lax.lt, end, step), [ZERO], len(range(start, end, step))
        yield trips(start, lax.le, end, step), [ZERO], len(range(start, end + 1, step))


def shifts():
    x, expected = np.arange(8, dtype=np.float32).reshape(4, 2), [[[0, 2], [0, 2], [4, 6], [8, 10]]]
    for shift in (
        lambda y: lax.dynamic_update_slice(y, y[:3], (1, 0)).reshape(1, 4, 2),
        lambda y: y.at[1:].set(y[:-1]).reshape(1, 4, 2),
        lambda y: lax.dynamic_update_slice(y.reshape(1, 4, 2), y[:3].reshape(1, 3, 2), (0, 1, 0)),
        lambda y: lax.dynamic_update_slice(lax.pad(y[None], ZERO, [(0, 0, 0)] * 3), y[None, :3], (0, 1, 0)),
    ):
        yield lambda x, shift=shift: shift(x + x), [x], expected


def long_reductions():
    x = whole(4, 5000)
    x[0, 0] = x[1, 2500] = x[2, -1] = np.nan
    yield lambda x: x.max(1), [x], x.max(1)
    yield lambda x: x.min(1), [x], x.min(1)
    points, matrix = whole(40001, 3), whole(3, 3)
    yield lambda m, p: (jnp.tensordot(m, p, (1, 1)) ** 2).sum(0), [matrix, points], ((points @ matrix.T) ** 2).sum(1)
    weights, table = whole(4, 3, 5, 1, 1, 1, 1, 1), whole(4, 3, 5, 6, 6, 6, 6, 6)
    yield lambda w, t: (w * t).sum(2), [weights, table], (weights * table).sum(2)
    # Taken in order, this sum would stop growing at 2 ** 24.
    yield lambda x: x.sum(), [np.float32([2**24, *[0] * 1023, *[1] * 4096])], 2**24 + 4096


def initial_values():
    single = np.float32([[-5], [7]])
    yield lambda x: lax.reduce(x, np.float32(1), lax.max, [1]), [single], [1, 7]
    yield lambda x: lax.reduce((x, -x), (ZERO + 2, ZERO), lambda a, b: (a[0] * b[1], a[1]), [1])[0], [single], [10, -14]
    for x in (whole(3, 1), whole(3, 100), whole(3, 5000), whole(3, 100, dtype=np.int32)):
        ten = x.dtype.type(10)
        yield lambda x, start: lax.reduce(x, start, lax.add, [1]), [x, ten], x.sum(1) + 10
        yield lambda x, ten=ten: lax.reduce(x, ten, lax.mul, [1]), [np.ones_like(x)], [10] * 3
        yield lambda x, ten=ten: lax.reduce(x, ten, lambda a, b: a + b * b, [1]), [x], (x * x).sum(1) + 10


def overflows():
    yield lambda x: jnp.log(jnp.exp(x)), [np.float32([100, -120])], [np.inf, -np.inf]
    yield lambda x: jnp.sqrt(x * x), [np.float32([1e30, -3])], [np.inf, 3]
    yield lambda x: jnp.exp(x) * jnp.exp(1 - x), [np.float32([200])], [np.nan]


def products():
    x = whole(2, 3, 4)
    for formula, shape in [("abc,cd->abd", (4, 5)), ("abc,dcb->ad", (5, 4, 3)), ("abc,ade->bcde", (2, 5, 6))]:
        yield lambda x, w, f=formula: jnp.einsum(f, x, w), [x, whole(*shape)], np.einsum(formula, x, whole(*shape))


def as_one_module(*kinds):
    """The text, its arguments and its results. Each case has its own arguments, so that XLA compiles it as if alone."""
    functions, arguments, expected = zip(*(case for kind in kinds for case in kind()), strict=True)
    together = jax.jit(lambda *groups: [function(*group) for function, group in zip(functions, groups, strict=True)])
    return together.lower(*arguments).as_text().encode(), jax.tree.leaves(arguments), expected


def assert_all_equal(results, expected):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert np.shape(result) == np.shape(wanted)
        np.testing.assert_array_equal(result, wanted, err_msg=f"case {index}")


@pytest.mark.parametrize(
    "kind", [crops, nested_slices, loops, shifts, long_reductions, initial_values, overflows, products]
)
def test_values_on_the_cpu(kind):
    text, arguments, expected = as_one_module(kind)
    for strict in (False, True):
        assert_all_equal(callmodule.load(text, strict_numerics=strict)(*arguments), expected)


def test_the_workarounds_for_accelerators_suffice_for_the_passes_that_they_share_with_the_cpu():
    cpu, (text, arguments, expected) = backends.cpu(1), as_one_module(crops, nested_slices, loops)
    stand_in = client.Devices("tpu", cpu.client, cpu.all, host_memory=True)
    assert "algsimp" not in stand_in.workaround.disabled_passes
    with parsing.opened(text) as module:
        executable = compiling.executable_for(module, stand_in, "the cases")
    assert_all_equal(executable.run(list(map(np.asarray, arguments))), expected)


def test_the_users_flags_do_not_bring_the_bugs_back(tmp_path):
    text, arguments, expected = as_one_module(loops, overflows, long_reductions)
    (tmp_path / "model.mlir").write_bytes(text)
    np.savez(tmp_path / "in.npz", *arguments)
    code = """if True:
        import callmodule, numpy as np
        np.savez("out.npz", *callmodule.load("model.mlir")(*np.load("in.npz").values()))"""
    flags = "--xla_disable_hlo_passes=reshape-mover --xla_cpu_experimental_ynn_fusion_type=reduce"
    python(code, cwd=tmp_path, env=os.environ | {"XLA_FLAGS": flags})
    assert_all_equal(np.load(tmp_path / "out.npz").values(), expected)


@pytest.mark.parametrize(
    ("flag", "kinds"),
    [
        (None, "DOT CONVOLUTION"),
        ("", ""),
        ("reduce,individual_dot", "DOT"),
        ("'LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION'", "CONVOLUTION"),
        ("+eltwise,-individual_dot", "CONVOLUTION"),
    ],
)
def test_the_users_flags_are_kept_beside_a_workaround(flag, kinds, monkeypatch):
    cpu, name = backends.cpu(1), "xla_cpu_experimental_ynn_fusion_type"
    monkeypatch.setenv("XLA_FLAGS", "" if flag is None else f"--{name}={flag}")
    devices, options = client.Devices("cpu", cpu.client, cpu.all, host_memory=True), cpu.options(False, 0)
    devices.workaround = devices.workaround._replace(disabled_passes=("ours",), fuses_reductions=False)
    options.executable_build_options.debug_options.xla_disable_hlo_passes = "theirs"
    monkeypatch.setattr(devices, "options", lambda *_: options)
    devices.compile("func.func @main() { return }", shardy=False)
    assert options.executable_build_options.debug_options.xla_disable_hlo_passes == "theirs,ours"
    wanted = ",".join(f"LIBRARY_FUSION_TYPE_INDIVIDUAL_{kind}" for kind in kinds.split())
    assert options.env_option_overrides == [(name, wanted)]
