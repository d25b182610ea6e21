"""What a module computes from sizes alone is the same in a padded call as in an exact one, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, exported
from jax import lax

import callmodule

SIZES = (1, 3, 8, 21, 41, 49)


def size(x, dtype=np.float32):
    return jnp.asarray(x.size).astype(dtype)


def places(x):
    return jnp.arange(x.size, dtype=np.float32)


def scalars(x):
    n, narrow = size(x), size(x, jnp.bfloat16)
    return [
        *(jnp.ceil(x.size / 7).astype(int), n / 7, n * 0.1 * 3, n * 0.1 + 0.9, (n + 1e8) - 1e8, 7 / n / 3, n % 0.7),
        *(jnp.sqrt(n), lax.rsqrt(n), n**-0.5, jnp.log(n), jnp.ceil(jnp.log2(n)), jnp.exp(-n / 9), jnp.tanh(n / 50)),
        *(jnp.sin(n), n**3 / 11, narrow / 7, (size(x, int) * 101).astype(jnp.bfloat16).astype(np.float32)),
        *(jnp.float32([1, 7, 49]) / n * 7, lax.erf(n / 70), np.arange(300, dtype=np.float32) / n),
        lax.cond(x[0] > 0, lambda: n / 7, lambda: n / 3),
        lax.fori_loop(0, 5, lambda step, total: total + step / n, np.float32(0)),
    ]


def arrays(x):
    n, at = size(x), places(x)
    angles = (jnp.arange(x.size) + x.size)[:, None] * np.float32([1, 0.1, 0.01])
    return [
        *(at / n, at * 7 / n >= 1, 0.1 * (1 - at / n) + 0.7 * at, jnp.cos(angles), jnp.exp(-at / n)),
        *((1 / (at + 1)).sum(), jnp.full(x.size, 0.1).sum(), (at / 10) @ (at / 3), jnp.ones(x.size).cumsum()),
        *((at + 49) / 7, jnp.exp(at / 9 + 0.3), jnp.full(x.size, 49.0) / 7),
        jnp.asarray(np.arange(49, 113, dtype=np.float32))[: x.size] / 7,
    ]


def models(function):
    data = exported(function, "n", constraints=["n <= 64"])
    return callmodule.load(data), callmodule.load(data, buckets={"n": [64]})


@pytest.mark.slow
@pytest.mark.parametrize("function", [scalars, arrays])
def test_a_padded_call_has_the_bits_of_an_exact_one(function):
    exact, padded = models(function)
    for count in SIZES:
        x = np.ones(count, np.float32)
        pairs = enumerate(zip(padded(x), exact(x), strict=True))
        assert [at for at, (ours, theirs) in pairs if ours.tobytes() != theirs.tobytes()] == [], count
    assert padded.stats.compiles == 1
    for result, wanted in zip(padded(x), function(x), strict=True):
        assert_close(result.astype(np.float32), np.asarray(wanted, np.float32), 1e-5)


def test_whole_weeks_are_whole():
    _, padded = models(lambda x: (jnp.ceil(x.size / 7), jnp.floor(x.size / 3), jnp.log(size(x))))
    for count in range(1, 65):
        assert padded(np.ones(count)) == (-(-count // 7), count // 3, np.float32(np.log(count)))


def test_a_linear_resize_is_padded():
    def function(x):
        return jax.image.resize(x, (7,), "linear")

    _, padded = models(function)
    for count in (5, 41):
        assert_close(padded(np.arange(count, dtype=np.float32)), function(np.arange(count, dtype=np.float32)))
    assert padded.stats.compiles == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.image.resize(jnp.repeat(x, 2) + jnp.arange(2 * x.size), x.shape, "nearest"),
        lambda x: (places(x) * 7 / size(x)).astype(int),
        lambda x: jnp.floor(np.arange(300, dtype=np.float32) / size(x)),
        lambda x: (places(x) / 10).cumsum(),
        lambda x: (1 + places(x) / 1000).prod(),
    ],
)
def test_what_cannot_be_pinned_stays_exact(function):
    data, x = exported(function, "n"), np.ones(41, np.float32)
    model = callmodule.load(data, buckets="auto")
    assert "could be rounded differently" in model._runner.engine.masking().obstacles["n"]
    np.testing.assert_array_equal(model(x), callmodule.load(data)(x))


def test_whole_numbers_from_positions_are_padded_unless_there_is_only_one():
    """As in T5's buckets of relative positions."""
    exact, padded = models(lambda x: jnp.ceil((jnp.arange(x.size) + 48 + x.size) / 7).astype(int))
    for count in (8, 49, 1):
        np.testing.assert_array_equal(padded(np.ones(count)), exact(np.ones(count)))
    assert padded.stats.compiles == 2
