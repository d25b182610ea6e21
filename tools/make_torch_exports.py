#!/usr/bin/env python3
"""Export real models with torch-mlir or torch_xla, as corpus cases with PyTorch's own results.

Usage: make_torch_exports.py torch-mlir|torch_xla FOLDER. It needs that producer and transformers, and none of
callmodule. tests/formats/test_cases.py runs such a folder if CALLMODULE_TEST_CASES names it.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from bench.torch_networks import DistilBert, ResNet


def with_torch_mlir(program, folder):
    from torch_mlir import fx

    with open(folder / "model.mlirbc", "wb") as file:
        fx.export_and_import(program, output_type="stablehlo").operation.write_bytecode(file)
    return "model.mlirbc"


def with_torch_xla(program, folder):
    os.environ["PJRT_DEVICE"] = "CPU"
    from torch_xla import stablehlo

    stablehlo.save_as_stablehlo(program, folder / "model")
    return "model"


@torch.no_grad()
def write_case(model, is_dynamic, export, folder):
    # torch-mlir cannot find a buffer that is not in the state dict.
    for module in model.modules():
        module._non_persistent_buffers_set.clear()
    example = tuple(map(torch.from_numpy, model.inputs(2)))
    shapes = tuple({0: torch.export.Dim.DYNAMIC} for _ in example) if is_dynamic else None
    folder.mkdir(parents=True, exist_ok=True)
    artifact, calls = export(torch.export.export(model, example, dynamic_shapes=shapes), folder), []
    for batch in (2, 3) if is_dynamic else (2,):
        inputs = model.inputs(batch)
        arrays = {"inputs": inputs, "outputs": [result.numpy() for result in model(*map(torch.from_numpy, inputs))]}
        files = {side: [f"{side}-{batch}-{index}.npy" for index in range(len(each))] for side, each in arrays.items()}
        for side, names in files.items():
            for name, array in zip(names, arrays[side], strict=True):
                np.save(folder / name, array)
        calls.append(files | {"rtol": 1e-4, "atol": 1e-4})
    (folder / "case.json").write_text(json.dumps({"artifact": artifact, "calls": calls}))


if __name__ == "__main__":
    producer, root = sys.argv[1:]
    for network in (ResNet, DistilBert):
        # torch_xla cannot export either with a dynamic batch.
        for is_dynamic in (False, True) if producer == "torch-mlir" else (False,):
            name = f"{producer}-{network.__name__}{'-dynamic' * is_dynamic}"
            export = with_torch_mlir if producer == "torch-mlir" else with_torch_xla
            write_case(network().eval(), is_dynamic, export, Path(root) / name)
