"""One fresh process of the benchmark. Usage: worker.py RUNTIME FOLDER CACHE full|warm|start RESULTS

Each runtime is used as its documentation shows, NumPy in and NumPy out, and imports only what it needs.
"""

import glob
import sys
import time

import numpy as np

runtime, folder, cache, extent, results = sys.argv[1:]
runtime, _, variant = runtime.partition("_")


def callmodule_():
    import callmodule

    return callmodule.load(f"{folder}/model.jaxexport", cache_dir=cache, **({"precision": variant} if variant else {}))


def jax_():
    import jax

    if variant == "cached":
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with open(f"{folder}/model.jaxexport", "rb") as file:
        function = jax.jit(jax.export.deserialize(bytearray(file.read())).call)

    def call(*inputs):
        result = function(*inputs)
        return [np.asarray(array) for array in result] if isinstance(result, tuple | list) else np.asarray(result)

    return call


def tensorflow_():
    import tensorflow as tf
    from tensorflow.compiler.tf2xla.python import xla

    with open(f"{folder}/module.mlirbc", "rb") as file:
        options = {"module": file.read(), "version": 10, "platforms": ["CPU", "CUDA", "TPU"]}
    function = tf.function(
        lambda *inputs: xla.call_module(inputs, Tout=[tf.float32], Sout=[None], **options)[0], jit_compile=True
    )
    return lambda *inputs: function(*inputs).numpy()


def onnxruntime_():
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{folder}/model{variant}.onnx", providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    if "input_ids" not in names:
        return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))

    def encode(ids, mask):
        wide = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (hidden,) = session.run(None, {name: array.astype(np.int64) for name, array in wide.items()})
        return (hidden * mask[..., None].astype(np.float32)).sum(1) / mask.sum(1, keepdims=True, dtype=np.float32)

    return encode


def seconds(call, inputs, count=1):
    start = time.perf_counter()
    for _ in range(count):
        call(*inputs)
    return (time.perf_counter() - start) / count


def warm(call, inputs):
    """The median over about a second, of groups of calls long enough to time."""
    once = min(seconds(call, inputs) for _ in range(3))
    group = max(1, int(1e-3 / once))
    return np.median([seconds(call, inputs, group) for _ in range(max(7, int(1 / once / group)))])


def example(index):
    return [np.load(path) for path in sorted(glob.glob(f"{glob.escape(folder)}/inputs{index}-*.npy"))]


call = globals()[runtime + "_"]()
outputs = [call(*example(0))]
figures = {"finished": time.time()}
if extent != "start":
    examples = list(map(example, range(4) if extent == "full" else (0, 3)))
    figures["further"] = np.median([seconds(call, inputs) for inputs in examples[1:]])
    with open("/proc/self/status") as status:
        figures["memory"] = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmRSS"))
    figures["small"], figures["large"] = warm(call, examples[0]), warm(call, examples[-1])
    outputs += [call(*inputs) for inputs in examples[1:]]
np.savez(results, *(output[0] if isinstance(output, tuple | list) else output for output in outputs), **figures)
