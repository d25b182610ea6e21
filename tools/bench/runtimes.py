"""Each runtime as its documentation shows it, NumPy in and NumPy out. Each imports only what it needs.

`stem` is the path of the model's files without a suffix.
"""

import sys

import numpy as np


def callmodule(stem, cache, variant=""):
    import callmodule

    return callmodule.load(f"{stem}.jaxexport", cache_dir=cache, **({"precision": variant} if variant else {}))


def jax(stem, cache, variant=""):
    import jax

    if variant == "cached":
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with open(f"{stem}.jaxexport", "rb") as file:
        function = jax.jit(jax.export.deserialize(bytearray(file.read())).call)

    def call(*inputs):
        result = function(*inputs)
        return [np.asarray(array) for array in result] if isinstance(result, tuple | list) else np.asarray(result)

    return call


def onnxruntime(stem, cache=None, variant=""):
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{stem}{variant}.onnx", providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    if "input_ids" not in names:
        return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))

    def encode(ids, mask):
        wide = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (hidden,) = session.run(None, {name: array.astype(np.int64) for name, array in wide.items()})
        return (hidden * mask[..., None].astype(np.float32)).sum(1) / mask.sum(1, keepdims=True, dtype=np.float32)

    return encode


def openvino(stem, cache=None):
    # The package imports its converter if it can, and that starts telemetry.
    sys.modules["openvino.tools.ovc"] = None
    import openvino

    core = openvino.Core()
    # Without the first hint, it computes in bfloat16 on a CPU that has it.
    hints = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = core.compile_model(core.read_model(f"{stem}.onnx"), "CPU", hints)
    return lambda *inputs: model(inputs).to_tuple()
