"""The benchmark's models, exported with jax, and their inputs."""

import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import export


def minilm():
    """all-MiniLM-L6-v2 with mean pooling: 90 MB of real weights."""
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def layer_norm(x, name):
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def layer(x, bias, name):
        split = (*x.shape[:2], 12, 32)
        q, k, v = (dense(x, f"{name}.attention.self.{part}").reshape(split) for part in ("query", "key", "value"))
        scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) * 32**-0.5 + bias)
        context = jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape)
        x = layer_norm(x + dense(context, f"{name}.attention.output.dense"), f"{name}.attention.output.LayerNorm")
        hidden = jax.nn.gelu(dense(x, f"{name}.intermediate.dense"), approximate=False)
        return layer_norm(x + dense(hidden, f"{name}.output.dense"), f"{name}.output.LayerNorm")

    def encode(ids, mask):
        word, position, kind = (
            jnp.asarray(weights[f"embeddings.{n}_embeddings.weight"]) for n in ("word", "position", "token_type")
        )
        x = layer_norm(word[ids] + jax.lax.slice_in_dim(position, 0, ids.shape[1]) + kind[0], "embeddings.LayerNorm")
        bias = jnp.where(mask[:, None, None, :] > 0, 0.0, -1e9)
        for index in range(6):
            x = layer(x, bias, f"encoder.layer.{index}")
        kept = mask[..., None].astype(jnp.float32)
        return (x * kept).sum(1) / jnp.maximum(kept.sum(1), 1e-9)

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, s", constraints=["s <= 512"]), jnp.int32)
    return encode, [spec, spec]


def tiny():
    return lambda a, b: jnp.sin(a + b), [jax.ShapeDtypeStruct(export.symbolic_shape("b, 8"), jnp.float32)] * 2


# Each with four shapes. Warm calls are timed at the first and the last.
MODELS = {
    "minilm": (minilm, [(1, 16), (2, 33), (4, 64), (8, 128)]),
    "tiny": (tiny, [(4, 8), (5, 8), (6, 8), (7, 8)]),
}


def folder_of(name, work, torch_python):
    """The model's folder, which this fills if it is new."""
    folder = work / name
    if not (folder / "model.jaxexport").exists():
        if name in MODELS:
            write(name, folder)
        else:
            subprocess.run([torch_python, Path(__file__).with_name("torch_models.py"), name, folder], check=True)
    return folder


def write(name, folder):
    """The export, its ONNX forms if there are any, and the inputs."""
    build, shapes = MODELS[name]
    function, specs = build()
    exported = export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*specs)
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for index, shape in enumerate(shapes):
        if name == "minilm":
            inputs = [random.integers(30522, size=shape, dtype=np.int32), np.ones(shape, np.int32)]
        else:
            inputs = [random.standard_normal(shape, np.float32) for _ in specs]
        for position, array in enumerate(inputs):
            np.save(folder / f"inputs{index}-{position:02}.npy", array)
    if name == "minilm":
        for theirs, ours in (("model", "model"), ("model_quantized", "modelint8")):
            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{theirs}.onnx"), folder / f"{ours}.onnx")
    (folder / "model.jaxexport").write_bytes(exported.serialize())
