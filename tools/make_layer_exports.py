#!/usr/bin/env python3
"""Export tiny models made of a framework's stock layers, to show how its exporter spells each kind of layer.

Usage: make_layer_exports.py flax|keras|torchax|torch-mlir|torch_xla FOLDER. It needs that framework and jax, and none
of callmodule. Each model gives FRAMEWORK-MODEL.jaxexport or .mlirbc, with its weights as constants, and
FRAMEWORK-MODEL.npz, with the inputs in0, in1, ... and the framework's own result out0.
"""

import os
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

BATCH, LENGTH, WIDTH, HIDDEN, CLASSES = 2, 7, 32, 40, 10
HEADS, KEY_HEADS, HEAD_WIDTH = 4, 2, 8
STABLEHLO_VERSION = "1.10.0"
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def weight(name, shape):
    """Return random values for a weight. Norms' scales and variances are positive."""
    if len(shape) == 1 and any(word in name for word in ("scale", "gamma", "var", "weight")):
        return RANDOM.uniform(0.5, 1.5, shape).astype(np.float32)
    return 0.2 * normal(*shape)


def example(model, channels_first=False):
    if model == "vision":
        return [normal(BATCH, 3, 12, 12) if channels_first else normal(BATCH, 12, 12, 3)]
    tokens, is_token = normal(BATCH, LENGTH, WIDTH), np.arange(LENGTH) < np.array([[LENGTH], [4]])
    return [tokens, is_token] if model == "encoder" else [tokens]


def save_arrays(path, inputs, result):
    np.savez(f"{path}.npz", **{f"in{index}": x for index, x in enumerate(inputs)}, out0=np.asarray(result))


def save_jax(path, function, inputs):
    # With no frames in the tracebacks, the locations name no files.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    exported = jax.export.export(jax.jit(function), platforms=["cpu"])(*inputs)
    Path(f"{path}.jaxexport").write_bytes(exported.serialize())


def with_flax(prefix):
    from flax import linen as nn

    def encoder(x, is_token):
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(HEADS)(x, mask=is_token[:, None, None, :]))
        hidden = nn.gelu(nn.Dense(HIDDEN)(x), approximate=False)
        return nn.LayerNorm()(x + nn.Dense(WIDTH)(hidden))

    def decoder(x):
        dense, y = partial(nn.DenseGeneral, use_bias=False), nn.RMSNorm()(x)
        q, k, v = (dense((heads, HEAD_WIDTH))(y) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
        x = x + dense(WIDTH, axis=(-2, -1))(jax.nn.dot_product_attention(q, k, v, is_causal=True))
        y = nn.RMSNorm()(x)
        x = x + dense(WIDTH)(nn.silu(dense(HIDDEN)(y)) * dense(HIDDEN)(y))
        return nn.softmax(dense(CLASSES)(nn.RMSNorm()(x)))

    def vision(x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(16, (3, 3), 2, use_bias=False)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        x = nn.relu6(nn.Conv(16, (3, 3), feature_group_count=16)(x))
        x = x + nn.Conv(16, (3, 3), feature_group_count=4)(x)
        x = nn.GroupNorm(4)(nn.avg_pool(x, (2, 2)))
        x = nn.hard_swish(nn.ConvTranspose(8, (4, 4), (2, 2))(x))
        return nn.Dense(CLASSES)(x.mean((1, 2)))

    for layers in (encoder, decoder, vision):

        class Model(nn.Module):
            @nn.compact
            def __call__(self, *inputs, layers=layers):
                return layers(*inputs)

        path, inputs = f"{prefix}-{layers.__name__}", example(layers.__name__)
        shapes = jax.eval_shape(Model().init, jax.random.key(0), *inputs)
        function = partial(Model().apply, jax.tree.map_with_path(lambda keys, x: weight(keys[-1].key, x.shape), shapes))
        result = function(*inputs)
        save_jax(path, function, inputs)
        save_arrays(path, inputs, result)
        if layers is encoder:
            save_jax(f"{path}-any", function, jax.export.symbolic_args_specs(inputs, ["b, n, _", "b, n"]))
            save_arrays(f"{path}-any", inputs, result)


def with_keras(prefix):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers as nn

    def encoder(x, is_token):
        attention = nn.MultiHeadAttention(HEADS, HEAD_WIDTH)
        x = nn.LayerNormalization()(x + attention(x, x, attention_mask=is_token[:, None, :]))
        hidden = nn.Dense(HIDDEN, "gelu")(x)
        return nn.LayerNormalization()(x + nn.Dense(WIDTH)(hidden))

    def decoder(x):
        dense, y = partial(nn.Dense, use_bias=False), nn.RMSNormalization()(x)
        x = x + nn.GroupQueryAttention(HEAD_WIDTH, HEADS, KEY_HEADS, use_bias=False)(y, y, use_causal_mask=True)
        y = nn.RMSNormalization()(x)
        x = x + dense(WIDTH)(dense(HIDDEN, "silu")(y) * dense(HIDDEN)(y))
        return nn.Softmax()(dense(CLASSES)(nn.RMSNormalization()(x)))

    def vision(x):
        x = nn.ReLU()(nn.BatchNormalization()(nn.Conv2D(16, 3, 2, "same", use_bias=False)(x)))
        x = nn.MaxPooling2D(3, 2, "same")(x)
        x = nn.ReLU(6)(nn.DepthwiseConv2D(3, padding="same")(x))
        x = x + nn.Conv2D(16, 3, padding="same", groups=4)(x)
        x = nn.GroupNormalization(4)(nn.AveragePooling2D(2, 1)(x))
        x = nn.Conv2DTranspose(8, 4, 2, "same", activation="hard_swish")(x)
        return nn.Dense(CLASSES)(nn.GlobalAveragePooling2D()(x))

    for layers in (encoder, decoder, vision):
        path, inputs = f"{prefix}-{layers.__name__}", example(layers.__name__)
        symbols = [keras.Input(batch_shape=x.shape, dtype=x.dtype.name) for x in inputs]
        model = keras.Model(symbols, layers(*symbols))
        model.set_weights([weight(each.name, each.shape) for each in model.weights])
        save_jax(path, lambda *xs, model=model: model(list(xs)), inputs)
        save_arrays(path, inputs, model(inputs))


def torch_models():
    import torch
    from torch import nn
    from torch.nn import functional

    def eager_attention(q, k, v):
        """Attend as the transformers library does, with its way of repeating the keys' heads."""
        grouped = (BATCH, KEY_HEADS, HEADS // KEY_HEADS, LENGTH, HEAD_WIDTH)
        k, v = (x[:, :, None].expand(grouped).reshape(q.shape) for x in (k, v))
        positions = torch.arange(LENGTH)
        mask = torch.where(positions <= positions[:, None], 0.0, torch.finfo(q.dtype).min)
        scores = torch.matmul(q, k.transpose(2, 3)) * HEAD_WIDTH**-0.5 + mask[None, None]
        return torch.matmul(functional.softmax(scores, -1, dtype=torch.float32), v)

    class Attention(nn.Module):
        def __init__(self, key_heads, bias):
            super().__init__()
            self.qkv = nn.ModuleList(nn.Linear(WIDTH, n * HEAD_WIDTH, bias) for n in (HEADS, key_heads, key_heads))
            self.out = nn.Linear(WIDTH, WIDTH, bias)

        def forward(self, x, attend, **options):
            heads = (linear(x).view(BATCH, LENGTH, -1, HEAD_WIDTH).transpose(1, 2) for linear in self.qkv)
            return self.out(attend(*heads, **options).transpose(1, 2).reshape(x.shape))

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = Attention(HEADS, bias=True)
            self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
            self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

        def forward(self, x, is_token):
            mask = is_token[:, None, None, :]
            x = self.norms[0](x + self.attention(x, functional.scaled_dot_product_attention, attn_mask=mask))
            return self.norms[1](x + self.mlp(x))

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.stock, self.eager = (Attention(KEY_HEADS, bias=False) for _ in range(2))
            self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-6) for _ in range(4))
            self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
            self.down, self.head = nn.Linear(HIDDEN, WIDTH, bias=False), nn.Linear(WIDTH, CLASSES, bias=False)

        def forward(self, x):
            y = self.norms[0](x)
            x = x + self.stock(y, functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
            x = x + self.eager(self.norms[1](x), eager_attention)
            y = self.norms[2](x)
            x = x + self.down(functional.silu(self.gate(y)) * self.up(y))
            return self.head(self.norms[3](x)).softmax(-1)

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    vision = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
        nn.ReLU6(),
        Residual(nn.Conv2d(16, 16, 3, padding=1, groups=4)),
        nn.AvgPool2d(2, 1),
        nn.GroupNorm(4, 16),
        nn.ConvTranspose2d(16, 8, 4, 2, 1),
        nn.Hardswish(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, CLASSES),
    )
    return {"encoder": Encoder(), "decoder": Decoder(), "vision": vision}


def with_torch(save, prefix):
    import torch

    torch.set_grad_enabled(False)
    for name, model in torch_models().items():
        for key, tensor in model.eval().state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(torch.from_numpy(weight(key, tensor.shape)))
        path, inputs = f"{prefix}-{name}", example(name, channels_first=True)
        tensors = tuple(map(torch.from_numpy, inputs))
        save(path, torch.export.export(model, tensors), inputs)
        save_arrays(path, inputs, model(*tensors))


def save_torchax(path, program, inputs):
    import torchax.export

    weights, function = torchax.export.exported_program_to_jax(program)
    save_jax(path, lambda *xs: function(weights, (xs, {})), inputs)


def save_torch_mlir(path, program, inputs):
    from torch_mlir import fx
    from torch_mlir.passmanager import PassManager

    module = fx.export_and_import(program, output_type="stablehlo")
    PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
    with open(f"{path}.mlirbc", "wb") as file:
        module.operation.write_bytecode(file)


def save_torch_xla(path, program, inputs):
    os.environ["PJRT_DEVICE"] = "CPU"
    from torch_xla.stablehlo import VariableType, exported_program_to_stablehlo

    bundle = exported_program_to_stablehlo(program)._bundle
    (function,) = bundle.stablehlo_funcs
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, function.bytecode)
        main = ir.SymbolTable(module.operation)["main"]
        block, old = main.entry_block, len(function.meta.input_locations)
        # torch_xla's main takes the weights and the inputs in an order of its own.
        types = [mlir.ir_attribute(x).type for x in inputs]
        arguments = [block.add_argument(each, ir.Location.unknown()) for each in types]
        with ir.InsertionPoint.at_block_begin(block):
            for index, source in enumerate(function.meta.input_locations):
                if source.type_ == VariableType.INPUT_ARG:
                    value = arguments[source.position]
                elif source.type_ == VariableType.PARAMETER:
                    value = mlir.ir_constant(np.asarray(bundle.state_dict[source.name]))
                else:
                    value = mlir.ir_constant(np.asarray(bundle.additional_constants[source.position]))
                block.arguments[index].replace_all_uses_with(value)
        for _ in range(old):
            block.erase_argument(0)
        main.function_type = ir.TypeAttr.get(ir.FunctionType.get(types, main.type.results))
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        Path(f"{path}.mlirbc").write_bytes(stablehlo.serialize_portable_artifact(module, STABLEHLO_VERSION))


FRAMEWORKS = {
    "flax": with_flax,
    "keras": with_keras,
    "torchax": partial(with_torch, save_torchax),
    "torch-mlir": partial(with_torch, save_torch_mlir),
    "torch_xla": partial(with_torch, save_torch_xla),
}

if __name__ == "__main__":
    framework, folder = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    FRAMEWORKS[framework](Path(folder, framework))
