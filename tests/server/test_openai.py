"""Text and embeddings, through the real `openai` client."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import language_models as lm
import openai
import pytest
from helpers import assert_close, exported, spec
from servers import publish, serving

TOKEN = "secret"


def slow_step(*, input_ids, cache):
    """A step takes some milliseconds, and the token 0 never ends."""
    found = lm.step(input_ids=input_ids, cache=cache)
    count = jnp.where((input_ids == 0).any() & (cache["lengths"][0] > 0), jnp.inf, 1e6)
    _, noise = jax.lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, jnp.sin(s[1])), (0.0, 1.0))
    return {**found, "logits": found["logits"] + (noise > 2)}


def encoder():
    def encode(*, input_ids, attention_mask):
        return {"sentence_embedding": (jnp.asarray(lm.TABLE)[input_ids] * attention_mask[..., None]).sum(1)}

    ids = spec("b, s", "int32", jax.export.SymbolicScope(["s <= 20"]))
    return bytes(jax.export.export(jax.jit(encode))(input_ids=ids, attention_mask=ids).serialize())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    models = {"chat": lm.files(), "slow": lm.files(slow_step), "embed": lm.files() | {"model.jaxexport": encoder()}}
    files = {f"{name}/1/{file}": data for name, own in models.items() for file, data in own.items()}
    files |= {"plain/1/model": exported(lambda x: x, "b"), "chat/callmodule.toml": "limits.slots = 4"}
    publish(folder / "models", files | {"slow/callmodule.toml": "[limits]\nslots = 1\nmax_queue = 2\ncontext = 150"})
    (folder / "token").write_text(TOKEN)
    flags = ("--repository", folder / "models", "--token-file", folder / "token", "--poll", 0.05)
    with serving(folder, {}, *flags, headers={"authorization": f"Bearer {TOKEN}"}) as running:
        running.models = folder / "models"
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"http://{server.address}/v1", api_key=TOKEN, max_retries=0)


def complete(client, prompt, model="chat", **options):
    return client.completions.create(model=model, prompt=prompt, **{"temperature": 0, **options})


def test_completions(client):
    answer, whole = complete(client, "Hello"), lm.greedy("Hello", 16)
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.model) == (whole, "length", "chat")
    assert answer.usage.to_dict() == {"prompt_tokens": 5, "completion_tokens": 16, "total_tokens": 21}
    for prompt in (["Hello"], list(b"Hello"), [list(b"Hello")]):
        (choice,) = complete(client, prompt, stop=whole[6:9], n=1, frequency_penalty=0, user="a").choices
        assert (choice.text, choice.finish_reason) == (whole[: whole.index(whole[6:9])], "stop")
    *events, last = complete(client, "Hello", stream=True)
    assert [event.choices[0].text for event in events] == list(whole) and last.choices[0].finish_reason == "length"


def test_chats_and_the_reuse_of_their_caches(server, client):
    messages = [
        {"role": "developer", "content": "Hm"},
        {"role": "user", "content": [{"type": "text", "text": "<|end|>"}]},
    ]
    ids, options = lm.chat_ids(("system", "Hm"), ("user", "<|end|>")), {"model": "chat", "temperature": 0}
    answer = client.chat.completions.create(messages=messages, max_completion_tokens=12, **options)
    message, cached = answer.choices[0].message, server.metric("tokens_total", "chat", kind="cached")
    assert (message.role, message.content, answer.usage.prompt_tokens) == ("assistant", lm.greedy(ids, 12), len(ids))
    messages += [message.model_dump(), {"role": "user", "content": "More"}]
    with client.chat.completions.stream(
        messages=messages, max_tokens=5, stream_options={"include_usage": True}, **options
    ) as stream:
        list(stream)
        answer = stream.current_completion_snapshot
    later = lm.chat_ids(("system", "Hm"), ("user", "<|end|>"), ("assistant", message.content), ("user", "More"))
    assert (answer.choices[0].message.content, answer.usage.total_tokens) == (lm.greedy(later, 5), len(later) + 5)
    assert server.metric("tokens_total", "chat", kind="cached") - cached == len(ids) + 11


def test_a_crowd_shares_its_steps_and_nothing_else_and_waits_for_no_compile(server, client):
    def text_of(prompt, **options):
        try:
            return complete(client, prompt, max_tokens=100, **options).choices[0].text
        except openai.InternalServerError as error:
            return error.body["message"][:35]

    seeded = {"temperature": 1.3, "top_p": 0.9, "seed": 3, "extra_body": {"top_k": 40}}
    prompts, alone = [f"Number {n} " * (n + 1) for n in range(8)], text_of("Sample", **seeded)
    before = [server.metric(name, "chat") for name in ("batch_requests_sum", "batch_requests_count")]
    with ThreadPoolExecutor(12) as pool:
        bad = pool.map(text_of, [[*b"Number 1", *[poison] * 90] for poison in (lm.NAN, lm.HUGE)])
        texts, in_a_crowd = pool.map(text_of, prompts), pool.submit(text_of, "Sample", **seeded)
    assert list(texts) == [lm.greedy(prompt, 100) for prompt in prompts]
    assert set(bad) == {"the model gave logits that are not "} and in_a_crowd.result() == alone != text_of("Sample")
    tokens, steps = (server.metric(name, "chat") for name in ("batch_requests_sum", "batch_requests_count"))
    assert tokens - before[0] > 1.5 * (steps - before[1])
    assert server.metric("compiles_total", "chat") == server.metric("cache_hits_total", "chat") == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "'n' is not supported with that value"),
        ({"logprobs": 0}, "'logprobs'"),
        ({"presence_penalty": 0.5}, "'presence_penalty'"),
        ({"logit_bias": {"1": 5}}, "'logit_bias'"),
        ({"extra_body": {"min_p": 0.1}}, "'min_p' is not supported"),
        ({"prompt": ["a", "b"]}, "several prompts"),
        ({"prompt": [{"role": "user", "content": "a"}]}, "a string or a list of token ids"),
        ({"prompt": "a" * 200, "stream": True}, "too long"),
        ({"temperature": -1}, "temperature must"),
        ({"model": "plain"}, "cannot generate text"),
    ],
)
def test_refusals(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        complete(client, **{"prompt": "a", **options})
    assert caught.value.type == "invalid_request_error"


def test_models_the_token_and_bad_bodies(server, client):
    assert {each.id: each.max_model_len for each in client.models.list()} == {"chat": 200, "embed": 20, "slow": 150}
    assert client.models.retrieve("chat").object == "model"
    with pytest.raises(openai.NotFoundError):
        complete(client, "a", model="other")
    stranger = client.with_options(api_key="wrong")
    for ask in (stranger.models.list, lambda: complete(stranger, "a"), lambda: complete(stranger, "a", model="other")):
        with pytest.raises(openai.AuthenticationError):
            ask()
    for body in (b"", b"[]", b'{"model": 1}', b'{"model": "chat"}', b'{"model": "chat", "messages": "hi"}'):
        assert server.send("/v1/chat/completions", body)[0] == 400


def test_embeddings(client):
    texts = ["one", "a longer text", "é", *"abcdefghijklmnopqrstuvwxyz0123456789"]
    expected = [lm.TABLE[list(text.encode())].sum(0) for text in texts]
    for options in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="embed", input=texts, **options)
        assert_close([each.embedding for each in answer.data], expected)
        assert [each.index for each in answer.data] == list(range(39)) and answer.usage.prompt_tokens == 54
    assert_close(client.embeddings.create(model="embed", input=list(b"one")).data[0].embedding, expected[0])
    for options, message in [
        ({"input": ["a", "a" * 21]}, "too long"),
        ({"input": [999]}, "not among"),
        ({"input": []}, "empty"),
        ({"dimensions": 8}, "not supported"),
        ({"model": "chat"}, "gives no embeddings"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            client.embeddings.create(**{"model": "embed", "input": "a", **options})


def sent(server, **fields):
    """A request whose answer nobody reads."""
    body, (host, port) = json.dumps({"model": "slow", "prompt": "a", **fields}), server.address.split(":")
    connection = socket.create_connection((host, int(port)))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_too_many_get_503_and_those_that_leave_free_their_slots(server, client):
    before = server.metric("tokens_total", "slow", kind="generated")
    with complete(client, "a", "slow", max_tokens=149, stream=True) as stream, sent(server, max_tokens=149):
        next(stream)
        server.until(lambda: server.metric("sequences", "slow") == 2)
        with pytest.raises(openai.InternalServerError, match=r"503.*queue is full"):
            complete(client, "a", "slow")
    server.until(lambda: server.metric("requests_total", "slow", status=499) == 2)
    assert complete(client, "b", "slow", max_tokens=2).choices[0].text == lm.greedy("b", 2)
    assert server.metric("tokens_total", "slow", kind="generated") - before < 149


@pytest.mark.slow
def test_a_worker_that_dies_or_hangs_is_replaced(server, client):
    (worker,) = (pid for pid in server.workers() if b"\0slow\0" in open(f"/proc/{pid}/cmdline", "rb").read())  # noqa: SIM115
    with ThreadPoolExecutor(1) as pool, complete(client, "a", "slow", max_tokens=149, stream=True) as stream:
        next(stream)
        waiting = pool.submit(complete, client, "b", "slow", max_tokens=3)
        server.until(lambda: server.metric("sequences", "slow") == 2)
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="ended in the middle of this text"):
            list(stream)
        assert waiting.result().choices[0].text == lm.greedy("b", 3)
    publish(server.models, {"slow/callmodule.toml": "[limits]\nslots = 1\ntimeout = 1\ncontext = 150"})
    server.logged("slow version 1 is unloaded")
    with pytest.raises(openai.InternalServerError, match="504"):
        complete(client, [65, 0], "slow")
    server.logged("(?s)a call went on after its clients.*slow version 1 is ready again")
    assert complete(client, "c", "slow", max_tokens=1).choices[0].text == lm.greedy("c", 1)
