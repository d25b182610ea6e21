"""SmolLM2-135M in JAX, with its weights as an argument, and the same weights as llama.cpp's files."""

import ctypes
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPACITY = 512
"""Of the cache, and the length of each passage that is scored."""
PASSAGES = 4


def forward(config, params, ids, start, cache):
    """The logits after each of `ids`, which follow `start` others, and the cache with their keys and values."""
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    half, places = config["hidden_size"] // heads // 2, start + jnp.arange(ids.shape[0])
    angles = places[:, None, None] * np.float32(config["rope_theta"] ** (-np.arange(half) / half))
    cos, sin, is_seen = jnp.cos(angles), jnp.sin(angles), jnp.arange(CAPACITY) <= places[:, None]

    def dense(x, name):
        return x @ params[f"{name}.weight"].T

    def norm(x, name):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * params[f"{name}.weight"]

    def rotated(x):
        first, second = x[..., :half], x[..., half:]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def attend(x, name, old):
        q, k, v = (dense(x, f"{name}.{part}_proj").reshape(x.shape[0], -1, 2 * half) for part in "qkv")
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(array, new.swapaxes(0, 1), start, 1)
            for array, new in zip(old, (rotated(k), v), strict=True)
        )
        scores = jnp.einsum("qhgd,hkd->hgqk", rotated(q).reshape(x.shape[0], shared, -1, 2 * half), keys)
        weights = jax.nn.softmax(jnp.where(is_seen, scores * (2 * half) ** -0.5, -np.inf))
        return dense(jnp.einsum("hgqk,hkd->qhgd", weights, values).reshape(x.shape), f"{name}.o_proj"), (keys, values)

    x, written = params["model.embed_tokens.weight"][ids], []
    for index, old in enumerate(cache):
        name = f"model.layers.{index}"
        attended, new = attend(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", old)
        hidden = norm(x := x + attended, f"{name}.post_attention_layernorm")
        hidden = jax.nn.silu(dense(hidden, f"{name}.mlp.gate_proj")) * dense(hidden, f"{name}.mlp.up_proj")
        x = x + dense(hidden, f"{name}.mlp.down_proj")
        written.append(new)
    return dense(norm(x, "model.norm"), "model.embed_tokens"), written


def _export(config, weights):
    def step(*, params, ids, start, cache):
        return forward(config, params, ids, start, cache)

    shape = (config["num_key_value_heads"], CAPACITY, config["hidden_size"] // config["num_attention_heads"])
    return jax.export.export(jax.jit(step))(
        params={name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in weights.items()},
        ids=jax.ShapeDtypeStruct(jax.export.symbolic_shape("s", constraints=[f"s <= {CAPACITY}"]), np.int32),
        start=np.int32(0),
        cache=[(jax.ShapeDtypeStruct(shape, np.float32),) * 2] * config["num_hidden_layers"],
    ).serialize()


def _prose():
    """The tokens of Python's language reference, without its tables and its code."""
    from tokenizers import Tokenizer

    paragraphs = [each for name in ("objects", "execmodel", "specialnames") for each in topics[name].split("\n\n")]
    text = "\n".join(re.sub(r"\s+", " ", each) for each in paragraphs if re.match(r"[A-Z].*\.$", each, re.DOTALL))
    ids = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(text).ids
    return np.int32(ids[: PASSAGES * CAPACITY]).reshape(PASSAGES, CAPACITY)


def _write_gguf(config, weights, folder):
    import gguf
    import llama_cpp

    writer, layers = gguf.GGUFWriter(folder / "float32.gguf", "llama"), config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, array in weights.items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers halves.
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for kind in ("BF16", "Q8_0", "Q4_0"):
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        paths = (bytes(folder / f"{name}.gguf") for name in ("float32", kind))
        if llama_cpp.llama_model_quantize(*paths, ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp cannot quantize to {kind}")


def folder_in(work, has_peer):
    """The model's folder, which this fills if it is new."""
    folder = work / "smollm2"
    if not (folder / ("Q4_0.gguf" if has_peer else "model.jaxexport")).exists():
        folder.mkdir(exist_ok=True)
        config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
        weights = {name: np.float32(w) for name, w in load_file(hf_hub_download(MODEL, "model.safetensors")).items()}
        save_file(weights, folder / "weights.safetensors")
        np.save(folder / "prose.npy", _prose())
        (folder / "model.jaxexport").write_bytes(_export(config, weights))
        if has_peer:
            _write_gguf(config, weights, folder)
    return folder
