"""The steps of Triton's sequences are merged, and their state is updated in place."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tritonclient.http as triton
from helpers import DATA, assert_close, exported, normal, poisoned
from servers import publish, serving, tensor

import callmodule
from callmodule._runtime.dispatch import padding
from callmodule._runtime.dispatch.stepping import Stepper

WIDTH = 256


def growing(token, keys):
    keys = jnp.concatenate([keys, token[None]])
    return jax.nn.softmax(keys @ token / WIDTH) @ keys, keys


def fixed(token, keys, length):
    keys = jax.lax.dynamic_update_slice_in_dim(keys, token[None], length, 0)
    return (
        jax.nn.softmax(jnp.where(jnp.arange(len(keys)) <= length, keys @ token / WIDTH, -np.inf)) @ keys,
        keys,
        length + 1,
    )


def looping(token, keys, length):
    return fixed(jax.lax.while_loop(lambda x: x[0] > 1e9, lambda x: x / 2, token), keys, length)


def attention(tokens):
    weights = np.exp(np.float64(tokens) @ tokens[-1] / WIDTH)
    return weights / weights.sum() @ tokens


def stepper_for(model, state):
    """A function that runs some calls as a server would once it has compiled what they want, and its request."""
    engine, planner = model._runner.engine, model._runner.dispatcher.planner
    stepper = Stepper(planner, state, 64, has_bound_inputs=False)

    def run(every):
        plans = [planner.plan(engine.request(arguments)) for arguments in every]
        assert len(set(map(stepper.group_of, plans))) == 1
        for _ in range(257):
            chosen, executable, wanted = stepper.largest_ready(plans)
            engine.warm_up(wanted)
        assert chosen == list(range(len(every)))
        with poisoned():
            return stepper.run(executable, list(map(padding.Call, plans, every)))

    return run


def test_growing_caches_of_different_lengths_take_one_call():
    model = callmodule.load(exported(growing, f"{WIDTH}", f"n, {WIDTH}"), buckets="auto")
    run, texts = stepper_for(model, [(1, 1)]), [normal(n + 4, WIDTH) for n in (3, 30, 14)]
    texts[2][0] = np.nan
    caches = [text[:-4] for text in texts]
    for left in (3, 2, 1, 0):
        results = run([[text[-1 - left], cache] for text, cache in zip(texts, caches, strict=True)])
        caches = [cache for _, cache in results]
        for text, (answer, cache) in zip(texts, results, strict=True):
            assert_close(answer, attention(text[: len(text) - left]))
            np.testing.assert_array_equal(cache, text[: len(text) - left])


@pytest.mark.parametrize(("function", "count"), [(fixed, 1), (fixed, 3), (looping, 1), (looping, 2)])
def test_fixed_caches_stay_in_place_unless_a_call_may_have_to_be_repeated(function, count):
    model = callmodule.load(exported(function, f"{WIDTH}", f"64, {WIDTH}", ("", "int32")))
    run, texts, addresses = stepper_for(model, [(1, 1), (2, 2)]), normal(count, 9, WIDTH), []
    states = [[np.pad(text[:row], [(0, 64 - row), (0, 0)]), np.array(row, np.int32)] for row, text in enumerate(texts)]
    for at in range(3):
        results = run([[text[row + at], *state] for row, (text, state) in enumerate(zip(texts, states, strict=True))])
        states = [state for _, *state in results]
        addresses.append([keys._buffer.unsafe_buffer_pointer() for keys, _ in states])
        assert_close(
            [np.asarray(each[0]) for each in results], [attention(t[: r + at + 1]) for r, t in enumerate(texts)]
        )
    assert (addresses[1] == addresses[2]) == ((function, count) != (looping, 2))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    files = {"llama/1/m.bundle": (DATA / "v4.bundle").read_bytes(), "llama/callmodule.toml": 'state.cache = "cache"'}
    publish(folder / "models", files)
    with serving(folder, {}, "--repository", folder / "models") as running:
        yield running


@pytest.mark.slow
def test_served_sequences_of_an_exported_model(server):
    """Each fills its cache. The step that does not fit is refused, and keeps the state."""
    model = callmodule.load(DATA / "v4.bundle", buckets="auto")

    def sequence(number, seed):
        ids = np.random.default_rng([number, seed]).integers(32, size=(1, 32))
        expected, found = model(input_ids=ids, attention_mask=np.ones_like(ids))["logits"], []
        with triton.InferenceServerClient(server.address) as client:

            def step(part, *others, **place):
                inputs = [tensor("input_ids", part), tensor("attention_mask", np.ones_like(part)), *others]
                return client.infer("llama", inputs, sequence_id=number + 1, **place)

            start = step(
                ids[:, : number + 1], tensor("cache.keys.0", np.zeros((1, 2, 32, 8), "f")), sequence_start=True
            )
            found = [start, *(step(ids[:, at : at + 1]) for at in range(number + 1, 32))]
            with pytest.raises(triton.InferenceServerException, match="the cache is full"):
                step(ids[:, :1])
            again = step(ids[:, -1:], tensor("cache.lengths", np.int64([31])), sequence_end=True)
        assert_close(np.concatenate([each.as_numpy("logits") for each in found], 1), expected)
        assert_close(again.as_numpy("logits"), expected[:, -1:])

    def merged():
        return server.metric("batch_requests_sum", "llama") - server.metric("batch_requests_count", "llama")

    with ThreadPoolExecutor(4) as pool:
        for seed in range(100):
            list(pool.map(functools.partial(sequence, seed=seed), range(4)))
            if merged() > 50:
                break
    assert merged() > 50
