"""Train a tiny transformer on one sentence, and export it for `callmodule.Generator`. It needs jax and tokenizers.

It writes fox.jaxexport, which takes its weights as an argument, weights.safetensors and tokenizer.json.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

TEXT = "the quick brown fox jumps over the lazy dog"
LETTERS, WIDTH, PLACES = sorted(set(TEXT)), 256, 64
SHAPES = {"tokens": (len(LETTERS), WIDTH), "places": (PLACES, WIDTH)}
SHAPES |= dict.fromkeys(["query", "key", "value"], (WIDTH, WIDTH))


def step(*, params, input_ids, cache):
    """The logits after each of `input_ids`, and the cache with their keys and values. The batch has one row."""
    (ids,), (start,) = input_ids, cache["lengths"]
    places = start + jnp.arange(ids.shape[0])
    x = params["tokens"][ids] + params["places"][places]
    keys = jax.lax.dynamic_update_slice_in_dim(cache["keys"], x @ params["key"], start, 0)
    values = jax.lax.dynamic_update_slice_in_dim(cache["values"], x @ params["value"], start, 0)
    scores = jnp.where(jnp.arange(keys.shape[0]) <= places[:, None], x @ params["query"] @ keys.T, -1e9)
    logits = (x + jax.nn.softmax(scores) @ values) @ params["tokens"].T
    return {"logits": logits[None], "cache": {"keys": keys, "values": values}}


@jax.jit
def trained(params, ids):
    cache = {"keys": jnp.zeros((PLACES, WIDTH)), "values": jnp.zeros((PLACES, WIDTH)), "lengths": jnp.zeros(1, int)}

    def loss(params):
        (logits,) = step(params=params, input_ids=ids[None, :-1], cache=cache)["logits"]
        return -jax.nn.log_softmax(logits)[jnp.arange(len(ids) - 1), ids[1:]].mean()

    def improved(_, params):
        return jax.tree.map(lambda weight, slope: weight - 0.5 * slope, params, jax.grad(loss)(params))

    return jax.lax.fori_loop(0, 300, improved, params)


def main():
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(LETTERS)}, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save("tokenizer.json")

    random = np.random.default_rng(0)
    params = {name: random.standard_normal(shape, np.float32) / 20 for name, shape in SHAPES.items()}
    params = trained(params, np.int32(tokenizer.encode(TEXT).ids))
    save_file({name: np.asarray(weight) for name, weight in params.items()}, "weights.safetensors")

    length, capacity = jax.export.symbolic_shape("n, c", constraints=["n <= c", f"c <= {PLACES}"])
    cache = dict.fromkeys(["keys", "values"], jax.ShapeDtypeStruct((capacity, WIDTH), jnp.float32))
    cache["lengths"], ids = jax.ShapeDtypeStruct((1,), jnp.int32), jax.ShapeDtypeStruct((1, length), jnp.int32)
    export = jax.export.export(jax.jit(step))(params=params, input_ids=ids, cache=cache)
    Path("fox.jaxexport").write_bytes(export.serialize())


if __name__ == "__main__":
    main()
