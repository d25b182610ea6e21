"""The zoo's networks, as torchax and as torch.onnx export them. Usage: torch_zoo.py NAME FOLDER

It writes NAME.jaxexport, NAME.onnx and NAME.npz, which has the inputs in0... and PyTorch's result out0. It needs torch,
torchax, transformers, onnx, jax and flatbuffers, and none of callmodule, so it can run in an environment of its own.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import torch
import torchax.export
import transformers as hf


def published(name, **options):
    return hf.AutoModel.from_pretrained(name, dtype=torch.float32, **options)


def untrained(config):
    """A published architecture with random weights, and batch norms that have seen a batch."""
    model = hf.AutoModel.from_config(config)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_parameters()
            module.momentum = 1.0
    model.train()(image(4))
    return model


def image(batch=1, size=224):
    return torch.randn(batch, 3, size, size)


def tokens(batch, length):
    return torch.randint(1000, 20000, (batch, length), dtype=torch.int32)


def text(batch, length):
    return {"input_ids": tokens(batch, length), "attention_mask": torch.ones(batch, length, dtype=torch.int32)}


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NETWORKS = {
    "resnet50": lambda: (published("microsoft/resnet-50"), {"pixel_values": image()}),
    "mobilenet_v2": lambda: (untrained(hf.MobileNetV2Config()), {"pixel_values": image()}),
    "dinov2": lambda: (
        published("facebook/dinov2-small", attn_implementation="eager"),
        {"pixel_values": image(1, 518)},
    ),
    "whisper_encoder": lambda: (published("openai/whisper-tiny").encoder, {"input_features": torch.randn(1, 80, 3000)}),
    "wav2vec2": lambda: (published("facebook/wav2vec2-base-960h"), {"input_values": torch.randn(1, 48000)}),
    "minilm_1x16": lambda: (published(MINILM), text(1, 16)),
    "minilm_8x128": lambda: (published(MINILM), text(8, 128)),
    "smollm2_64": lambda: (published(SMOLLM, use_cache=False, attn_implementation="eager"), text(1, 64)),
    "regnet": lambda: (untrained(hf.RegNetConfig()), {"pixel_values": image()}),
}


class FirstResult(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


@torch.no_grad()
def export(path, make):
    torch.manual_seed(0)
    model, inputs = make()
    model, example = FirstResult(model, list(inputs)).eval(), tuple(inputs.values())
    arrays = {f"in{index}": tensor.numpy() for index, tensor in enumerate(example)}
    np.savez(f"{path}.npz", **arrays, out0=model(*example).numpy())
    torch.onnx.export(model, example, f"{path}.onnx", input_names=list(arrays), dynamo=False)
    weights, function = torchax.export.exported_program_to_jax(torch.export.export(model.eval(), example))
    exported = jax.export.export(jax.jit(lambda *xs: function(weights, (xs, {}))), platforms=["cpu"])(*arrays.values())
    Path(f"{path}.jaxexport").write_bytes(exported.serialize())


if __name__ == "__main__":
    export(Path(sys.argv[2], sys.argv[1]), NETWORKS[sys.argv[1]])
