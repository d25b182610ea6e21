"""`Generator` and `generate`, beside NumPy's text."""

import functools
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import language_models as lm
import numpy as np
import pytest
from helpers import DATA, cli, exported, refused

import callmodule
from callmodule._core.sampling import Sampling
from callmodule._runtime.generation.slots import Slots

PROMPTS = ["a", "Hello there", "x" * 24 + "y", "The rain " * 6, "0123456789" * 13, "be", "so " * 40, "Hello you"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return lm.written(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=[False, True], ids=["our kernels", "XLA's"])
def generator(request, path):
    return callmodule.Generator(path, slots=4, strict_numerics=request.param, cache_dir=False)


def side_by_side(completions):
    return ["".join(pieces) for pieces in zip(*itertools.zip_longest(*completions, fillvalue=""), strict=True)]


def calls_of(name):
    return mock.patch.object(Slots, name, autospec=True, side_effect=getattr(Slots, name))


def test_greedy_text_alone_interleaved_and_on_threads(generator):
    counts = [9, 30, 1, 17, 40, 2, 25, 12]
    expected = list(map(lm.greedy, PROMPTS, counts))
    assert ["".join(generator.generate(*pair)) for pair in zip(PROMPTS, counts, strict=True)] == expected
    with calls_of("step") as steps:
        assert side_by_side(map(generator.generate, PROMPTS, counts)) == expected
    sizes = [len(call.args[1]) for call in steps.call_args_list]
    assert sum(sizes) == sum(counts) and max(sizes) == 4 and len(sizes) < sum(counts) / 2
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda *pair: "".join(generator.generate(*pair)), PROMPTS, counts)) == expected
    assert generator.stats.compiles <= 5


@pytest.mark.gpu
def test_text_on_a_real_gpu(path):
    generator = callmodule.Generator(path, slots=4)
    completions = [generator.generate(prompt, 20) for prompt in PROMPTS]
    for prompt, text in zip(PROMPTS, side_by_side(completions), strict=True):
        for at, token in enumerate(text.encode()):  # A GPU's products have fewer bits, so a near tie may go either way.
            logits = lm.logits_after([*(prompt + text[:at]).encode()])
            assert logits[token] > logits.max() - 0.1
    assert generator._engine.devices.platform != "cpu"


@pytest.mark.parametrize("length", [lm.CONTEXT - 1, lm.CONTEXT - 7, 170])
def test_a_text_ends_when_the_context_is_full(generator, length):
    prompt = [40 + (length + at * at) % 80 for at in range(length)]
    completion = generator.generate(prompt, 1000)
    assert "".join(completion) == lm.greedy(prompt, lm.CONTEXT - length)
    assert completion.usage == ("length", length, 0, lm.CONTEXT - length)


@pytest.mark.parametrize("poison", [lm.NAN, lm.HUGE])
def test_a_poisoned_slot_harms_no_neighbour_and_no_successor(generator, poison):
    def poisoned():
        return generator.generate([*b"Hello there", *[poison] * 150, 65], 5)

    for bad in ([poisoned() for _ in range(3)], [poisoned() for _ in range(4)]):
        good = generator.generate("Hello you", 30)
        text = next(good)
        for each in bad:
            with refused("logits that are not finite"):
                list(each)
        assert text + "".join(good) == lm.greedy("Hello you", 30)
    assert side_by_side(generator.generate(p, 8) for p in PROMPTS) == [lm.greedy(p, 8) for p in PROMPTS]


def test_a_prompt_that_is_given_up_halfway_leaves_no_poison(generator):
    loop = generator._loop
    loop.submit(text := loop.prepare([*b"Poison comes after this", *[lm.NAN] * 170], Sampling()))
    assert loop.turn() == []
    text.is_abandoned = True
    assert "".join(generator.generate("Poison comes after this.", 4)) == lm.greedy("Poison comes after this.", 4)


def test_a_seeded_text_has_the_same_logits_alone_in_a_crowd_and_from_a_reused_cache(generator):
    def sampled(seed, crowd):
        seen, extend = {}, callmodule._runtime.generation.loop.Text.extend

        def noting(text, logits):
            seen.setdefault(text, []).append(logits.tobytes())
            extend(text, logits)

        with mock.patch("callmodule._runtime.generation.loop.Text.extend", noting):
            own = generator.generate("Once upon a time, " * 4, 40, temperature=1.5, top_k=50, top_p=0.95, seed=seed)
            texts = side_by_side([*(generator.generate(p, 7 * n + 5, temperature=1) for n, p in enumerate(crowd)), own])
        return texts[-1], seen[own._text]

    alone = sampled(7, [])
    assert sampled(7, PROMPTS[:3]) == sampled(7, []) == sampled(7, PROMPTS) == alone
    assert sampled(8, [])[0] != alone[0] != lm.greedy("Once upon a time, " * 4, 40)


def test_a_next_turn_reads_only_what_is_new(generator):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who are you?"}]
    answer = "".join(first := generator.generate(chat, 20))
    assert answer == lm.greedy(lm.chat_ids(("system", "Be brief."), ("user", "Who are you?")), 20)
    list(generator.generate([{"role": "system", "content": "Something else"}], 3))
    chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Why?"}]
    with calls_of("read") as reads:
        second = generator.generate(chat, 10)
        assert "".join(second) == lm.greedy(lm.chat_ids(*(message.values() for message in chat)), 10)
    assert second.usage.cached_tokens == first.usage.prompt_tokens + 19
    assert len(reads.call_args_list[0].args[2]) == second.usage.prompt_tokens - second.usage.cached_tokens - 1


def test_a_part_of_another_prompt_is_reused_in_whole_blocks(path):
    generator, secret = callmodule.Generator(path, slots=1), "The number that nobody may learn is 4711."
    for prompt, cached in ((secret, 0), (secret, 40), (secret[:38] + "00.", 32), (secret[:31] + "?!", 0)):
        completion = generator.generate(prompt, 2)
        assert ("".join(completion), completion.usage.cached_tokens) == (lm.greedy(prompt, 2), cached)


def test_caches_that_are_written_with_a_one_hot(tmp_path):
    def writing(kept):
        def write(array, new, layer, start):
            chosen = jax.nn.one_hot(start + jnp.arange(new.shape[1]), array.shape[2])
            old = array[layer] * kept(chosen.sum(0)[:, None])
            return array.at[layer].set(old + jnp.einsum("nc,gnd->gcd", chosen, new))

        return lm.written(tmp_path, functools.partial(lm.step, write=write))

    with refused("must replace what its cache has"):
        callmodule.Generator(writing(lambda is_new: 1))
    generator = callmodule.Generator(writing(lambda is_new: 1 - is_new), slots=1)
    with refused("not finite"):
        list(generator.generate([65, lm.NAN]))
    assert "".join(generator.generate("Hello", 5)) == lm.greedy("Hello", 5)


def test_a_long_prompt_is_read_between_the_steps_of_others(generator):
    short = generator.generate("Hi", 50)
    next(short)
    next(long := generator.generate("#" + "long " * 38, 1))
    assert len(short.tokens) == 3 and long.tokens == list(lm.greedy("#" + "long " * 38, 1).encode())
    short.close()


def test_stops(generator):
    whole = lm.greedy("Hello there", 60)
    for stop in (whole[20:24], [whole[30:33], whole[11:13]], [whole[5:8] + "\0", whole[58:] + "\0"], whole[0]):
        places = [whole.find(each) for each in ([stop] if isinstance(stop, str) else stop) if each in whole]
        completion = generator.generate("Hello there", 60, stop=stop)
        assert "".join(completion) == whole[: min(places, default=60)]
        assert completion.usage.finish_reason == ("stop" if places else "length")
    completion = generator.generate("Hello there", stop_tokens=[ord(whole[9])])
    assert "".join(completion) == whole[: whole.index(whole[9])] and completion.tokens[-1] == ord(whole[9])


def test_a_completion_that_is_dropped_frees_its_slot(path):
    generator = callmodule.Generator(path, slots=1, context=100)
    next(generator.generate("a"))
    with calls_of("step") as steps:
        assert "".join(generator.generate("b", 3)) == lm.greedy("b", 3)
    assert steps.call_count == 3 and generator.context == 100


@pytest.mark.parametrize("error", [KeyboardInterrupt(), callmodule.CallModuleError("the call failed")])
def test_a_step_that_fails_ends_its_texts_and_no_later_one(generator, error):
    first, second = generator.generate("one", 9), generator.generate("two", 9)
    next(first)
    with mock.patch.object(Slots, "step", side_effect=error), pytest.raises(type(error)):
        next(second)
    with refused("interrupted|failed"):
        list(first)
    assert "".join(generator.generate("one", 9)) == lm.greedy("one", 9)


def test_the_caches_are_updated_in_place_and_read_where_they_lie(path):
    generator = callmodule.Generator(path, slots=2)

    def addresses():
        return [array._buffer.unsafe_buffer_pointer() for slot in generator._loop.slots.all for array in slot.arrays]

    side_by_side(generator.generate(prompt, 3) for prompt in ("one", "two"))
    before = addresses()
    side_by_side(generator.generate(prompt, 9) for prompt in ("three", "four"))
    assert addresses() == before and len(before) == 4
    (merged,) = (each for request, each in generator._engine.memory.items() if request.stacked)
    assert len(re.findall(r"parts = array<i64: 2, 2>", merged.loaded.hlo_modules()[0].to_string())) == lm.LAYERS
    assert merged.memory_needed < lm.CONTEXT * lm.GROUPS * lm.DEPTH * 4


def test_a_model_that_cannot_be_merged_takes_its_steps_one_by_one(path, caplog):
    generator = callmodule.Generator(path, slots=2, cache_dir=False)
    with mock.patch("callmodule._compiler.passes.map_rows.MapRows.run", side_effect=callmodule.CallModuleError("no")):
        assert side_by_side(generator.generate(p, 6) for p in PROMPTS[:2]) == [lm.greedy(p, 6) for p in PROMPTS[:2]]
    assert caplog.text.count("are not merged") == 1


def test_an_export_from_pytorch_gives_the_text_of_its_own_plain_calls(tmp_path):
    (tmp_path / "m.bundle").write_bytes((DATA / "v4.bundle").read_bytes())
    model = callmodule.load(tmp_path / "m.bundle", buckets="auto")
    with mock.patch(
        "callmodule._runtime.generation.tokenizing._files", lambda _: {"tokenizer.json": lm.tokenizer().to_str()}
    ):
        generator = callmodule.Generator(tmp_path / "m.bundle", slots=3)
    prompts = [[1, 2, 3], [9], list(range(28))]
    side_by_side(completions := [generator.generate(prompt, 4) for prompt in prompts])
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = np.array([prompt + completion.tokens])
        logits = model(input_ids=ids, attention_mask=np.ones_like(ids))["logits"]
        assert logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == completion.tokens


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ("a" * lm.CONTEXT, {}, "too long: it has 200 tokens"),
        ("a" * 10**6, {}, "1000000 characters"),
        ("\ud800", {}, "not valid Unicode"),
        (b"bytes", {}, "a string or a list of token ids"),
        ([1, -1], {}, "a string or a list of token ids"),
        ([lm.WORDS], {}, "token 260 is not among"),
        ([{"role": "tool", "content": "x"}], {}, "role 'tool' is not supported"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "parts of the type text"),
        ([{"role": "user", "content": "x", "name": "Ann"}], {}, "not supported: name"),
        ("a", {"max_tokens": 0}, "max_tokens must"),
        ("a", {"temperature": float("nan")}, "temperature must"),
        ("a", {"top_p": 1.5}, "top_p must"),
        ("a", {"top_k": 1.5}, "top_k must"),
        ("a", {"seed": "1"}, "seed must"),
        ("a", {"stop": [""]}, "stop must"),
        ("a", {"stop_tokens": 3}, "stop_tokens must"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_requests_are_refused_at_once(generator, prompt, options, message):
    with refused(message):
        generator.generate(prompt, **options)


def test_other_signatures_are_refused_with_what_they_lack(path, tmp_path):
    def shrinking(*, input_ids, cache):
        found = lm.step(input_ids=input_ids, cache=cache)
        return {**found, "cache": jax.tree.map(lambda array: array[:1], found["cache"])}

    def forgetful(*, input_ids, cache):
        return {"logits": lm.step(input_ids=input_ids, cache=cache)["logits"]}

    for source, message in [
        (exported(lambda x: x, "b"), "must take input_ids and cache.lengths, but takes arg0"),
        (lm.exported(shrinking), r"it takes cache.key: float32\[2,2,c,16\], but gives cache.key: float32\[1,"),
        (lm.exported(forgetful), "must give cache.key, cache.value"),
        (lm.exported(), "needs a tokenizer.json"),
    ]:
        with refused(message):
            callmodule.Generator(source)
    with refused("slots must be"):
        callmodule.Generator(path, slots=0)


def test_the_command(path):
    whole = lm.greedy("héllo", 20)
    assert cli("generate", path, "-", "--max-tokens", 20, input="\ufeffhéllo").stdout == f"{whole}\n"
    expected = lm.greedy(lm.chat_ids(("system", "S"), ("user", "<|end|>")), 8)
    assert cli("generate", path, "<|end|>", "--system", "S", "--max-tokens", 8).stdout == f"{expected}\n"
    assert "top_p must" in cli("generate", path, "a", "--top-p", 2, status=1).stderr
