"""A small language model with random weights, its tokenizer, and its greedy text from NumPy with no cache."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

SPECIALS = ("<|start|>", "<|end|>", "<|nan|>", "<|huge|>")
START, END, NAN, HUGE = range(256, 260)
WORDS, WIDTH, GROUPS, DEPTH, LAYERS, CONTEXT = 260, 64, 2, 16, 2, 200
TEMPLATE = """{% for message in messages %}
<|start|>{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<|start|>assistant: {% endif %}"""
SHAPES = {"query": (WIDTH, WIDTH), "key": (WIDTH, GROUPS * DEPTH), "value": (WIDTH, GROUPS * DEPTH)}
LAYER_WEIGHTS = [
    {name: normal(*shape, seed=3 * layer + at) / 4 for at, (name, shape) in enumerate(SHAPES.items())}
    for layer in range(LAYERS)
]
TABLE, PLACES, HEAD = normal(WORDS, WIDTH), normal(CONTEXT, WIDTH), normal(WIDTH, WORDS) / 4
TABLE[NAN], TABLE[HUGE] = np.nan, 1e30
BIAS = np.where((np.arange(WORDS) >= 32) & (np.arange(WORDS) < 127), 0, -np.inf).astype(np.float32)
"""It writes only ASCII, so a text has a character for each token."""


def tokenizer():
    """A token's id is its byte."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    letters = {chr(byte): byte for byte in plain} | {chr(256 + at): byte for at, byte in enumerate(others)}
    made = Tokenizer(models.BPE(letters, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens([AddedToken(text, normalized=text == "<|end|>") for text in SPECIALS])
    return made


def _forward(lib, ids, places, remember):
    x = lib.asarray(TABLE)[ids] + lib.asarray(PLACES)[places]
    angles = places[:, None] * np.tile(np.float32(0.5 ** np.arange(DEPTH // 2)), 2)
    for layer, weights in enumerate(LAYER_WEIGHTS):
        keys, values = ((x @ weights[name]).reshape(-1, GROUPS, DEPTH).swapaxes(0, 1) for name in ("key", "value"))
        turned = lib.concatenate([-keys[..., DEPTH // 2 :], keys[..., : DEPTH // 2]], -1)
        keys = remember("key", layer, keys * lib.cos(angles) + turned * lib.sin(angles))
        values = remember("value", layer, values)
        scores = lib.einsum("qghd,gkd->ghqk", (x @ weights["query"]).reshape(-1, GROUPS, 2, DEPTH), keys) / 32
        scores = scores + lib.where(lib.arange(keys.shape[1]) <= places[:, None], 0, np.finfo(np.float32).min)
        shares = lib.exp(scores - scores.max(-1, keepdims=True))
        x = x + lib.einsum("ghqk,gkd->qghd", shares / shares.sum(-1, keepdims=True), values).reshape(x.shape)
    return x @ HEAD + BIAS


def logits_after(ids):
    return _forward(np, np.array(ids), np.arange(len(ids)), lambda name, layer, new: np.float64(new))[-1]


def greedy(prompt, count):
    """The tokens that follow a text's bytes, or a list of ids."""
    ids = list(prompt.encode() if isinstance(prompt, str) else prompt)
    for _ in range(count):
        ids.append(int(logits_after(ids).argmax()))
    return bytes(ids[-count:]).decode()


def chat_ids(*turns):
    """For pairs of a role and its words."""
    ids = [token for role, words in turns for token in (START, *f"{role}: {words}".encode(), END)]
    return [*ids, START, *b"assistant: "]


def _updated(array, new, layer, start):
    return jax.lax.dynamic_update_slice(array, new[None], (layer, 0, start, 0))


def step(*, input_ids, cache, write=_updated):
    """All the layers share one array of keys and one of values."""
    (ids,), (start,), new_cache = input_ids, cache["lengths"], {"key": cache["key"], "value": cache["value"]}

    def remember(name, layer, new):
        new_cache[name] = write(new_cache[name], new, layer, start)
        return new_cache[name][layer]

    return {"logits": _forward(jnp, ids, start + jnp.arange(ids.shape[0]), remember)[None], "cache": new_cache}


@functools.cache
def exported(function=step):
    length, capacity = jax.export.symbolic_shape("n, c", constraints=["n <= c", f"c <= {CONTEXT}"])
    cache = dict.fromkeys(["key", "value"], jax.ShapeDtypeStruct((LAYERS, GROUPS, capacity, DEPTH), np.float32))
    cache["lengths"], ids = jax.ShapeDtypeStruct((1,), np.int32), jax.ShapeDtypeStruct((1, length), np.int32)
    return bytes(
        jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "rocm"])(input_ids=ids, cache=cache).serialize()
    )


def files(function=step, **settings):
    settings = {"chat_template": TEMPLATE, "eos_token": "<|end|>", **settings}
    found = {"tokenizer.json": tokenizer().to_str(), "tokenizer_config.json": json.dumps(settings)}
    return {name: text.encode() for name, text in found.items()} | {"model.jaxexport": exported(function)}


def written(folder, function=step, **settings):
    """The path of the model."""
    for name, data in files(function, **settings).items():
        (folder / name).write_bytes(data)
    return folder / "model.jaxexport"
