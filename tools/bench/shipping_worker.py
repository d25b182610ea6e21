"""One fresh process of shipping.py. Usage: shipping_worker.py bundle|bound RUNTIME FOLDER CHECKPOINT RESULTS"""

import glob
import sys
import time

import numpy as np
import runtimes
from probes import private_memory, seconds

task, runtime, folder, checkpoint, results = sys.argv[1:]


def example(index, place=folder):
    return [np.load(path) for path in sorted(glob.glob(f"{glob.escape(place)}/inputs{index}-*.npy"))]


def bundle():
    if runtime == "callmodule":
        import callmodule

        call = callmodule.load(f"{folder}/model.bundle")
    else:
        call = runtimes.onnxruntime(f"{folder}/model")
    outputs = [call(*example(0))]
    figures = {"finished": time.time(), "memory": private_memory()}
    random = np.random.default_rng(0)
    shapes = [(1 + n // 128, 1 + n % 128) for n in random.choice(8 * 128, 24, replace=False)]
    calls = [(random.integers(30522, size=shape, dtype=np.int32), np.ones(shape, np.int32)) for shape in shapes]
    start = time.perf_counter()
    outputs += [call(*inputs) for inputs in calls]
    figures |= {"next": time.perf_counter() - start, "memory_after": private_memory()}
    return figures | {"outputs": np.concatenate(outputs)}


def bound():
    """Bound and baked calls alternate, since the machine's speed drifts."""
    import callmodule

    prefill_folder, figures = f"{folder}-prefill", {"finished": 0}
    decode = callmodule.load(f"{folder}/unbound.jaxexport", weights=checkpoint)
    outputs = decode(*example(0))[0]
    np.testing.assert_allclose(outputs, np.load(f"{folder}/expected0.npy"), 1e-3, 1e-3)
    figures["decode_memory"] = private_memory()
    prefill = callmodule.load(f"{prefill_folder}/unbound.jaxexport", weights=checkpoint)
    np.testing.assert_allclose(
        prefill(*example(0, prefill_folder))[0], np.load(f"{prefill_folder}/expected0.npy"), 1e-3, 1e-3
    )
    figures["both_memory"] = private_memory()
    for name, model, place in (("decode", decode, folder), ("prefill", prefill, prefill_folder)):
        baked, inputs = callmodule.load(f"{place}/model.jaxexport"), example(0, place)
        times = np.median([[seconds(call, inputs) for call in (model, baked)] for _ in range(60)], axis=0)
        figures[f"{name}_bound"], figures[f"{name}_baked"] = times
    return figures | {"outputs": outputs}


np.savez(results, **{"bundle": bundle, "bound": bound}[task]())
