"""The benchmark's PyTorch models, as torchax and as torch.onnx export them. Usage: torch_models.py NAME FOLDER

It needs torch, torchax, transformers, onnx and jax, and none of callmodule, so it can run in an environment of its own.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import torch
import torchax.export
from torch_networks import AnySizeResNet, DecodeStep, Prefill

MODELS = {
    "resnet18-any-size": AnySizeResNet,
    "distilgpt2": DecodeStep,
    "distilgpt2-prefill": Prefill,
}


def spec_of(tensor, symbolic):
    shape = [symbolic.get(axis, size) for axis, size in enumerate(tensor.shape)]
    return jax.ShapeDtypeStruct(shape, tensor.numpy().dtype)


def unbound(model, weights, function, specs):
    """An export whose first argument is the weights, under the names of the published checkpoint."""
    params = {name: tensor.numpy() for name, tensor in model.named_parameters()}
    names = [next((name for name in params if np.array_equal(params[name], weight)), None) for weight in weights]

    def call(params, *inputs):
        return function([params.get(name, weight) for name, weight in zip(names, weights, strict=True)], (inputs, {}))

    return jax.export.export(jax.jit(call), platforms=["cpu"])(params, *specs)


@torch.no_grad()
def main(name, folder):
    model = MODELS[name]().eval()
    folder.mkdir(parents=True, exist_ok=True)
    for index, sizes in enumerate(model.calls):
        inputs = model.inputs(*sizes)
        for position, array in enumerate(inputs):
            np.save(folder / f"inputs{index}-{position:02}.npy", array)
        np.save(folder / f"expected{index}.npy", model(*map(torch.from_numpy, inputs))[0].numpy())
    example = tuple(map(torch.from_numpy, model.inputs(*model.traced)))
    names = [f"input{position}" for position in range(len(example))]
    torch.onnx.export(
        model,
        example,
        folder / "model.onnx",
        input_names=names,
        dynamic_axes=dict.fromkeys(names, model.axes),
        dynamo=False,
    )
    shapes = torch.export.ShapesCollection()
    for tensor in example:
        shapes[tensor] = dict.fromkeys(model.axes, torch.export.Dim.DYNAMIC)
    program = torch.export.export(model.eval(), example, dynamic_shapes=shapes.dynamic_shapes(model, example))
    weights, function = torchax.export.exported_program_to_jax(program)
    sizes = jax.export.symbolic_shape(", ".join(model.axes.values()), constraints=model.constraints)
    specs = [spec_of(tensor, dict(zip(model.axes, sizes, strict=True))) for tensor in example]
    exported = jax.export.export(jax.jit(lambda *inputs: function(weights, (inputs, {}))), platforms=["cpu"])(*specs)
    if isinstance(model, DecodeStep):
        (folder / "unbound.jaxexport").write_bytes(unbound(model.model, weights, function, specs).serialize())
    (folder / "model.jaxexport").write_bytes(exported.serialize())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
