"""One fresh process of the benchmark. Usage: worker.py RUNTIME FOLDER CACHE full|warm|start RESULTS"""

import glob
import sys
import time

import numpy as np
import runtimes
from probes import resident_memory, seconds, warm

runtime, folder, cache, extent, results = sys.argv[1:]
runtime, _, variant = runtime.partition("_")


def example(index):
    return [np.load(path) for path in sorted(glob.glob(f"{glob.escape(folder)}/inputs{index}-*.npy"))]


call = getattr(runtimes, runtime)(f"{folder}/model", cache, variant)
outputs = [call(*example(0))]
figures = {"finished": time.time()}
if extent != "start":
    examples = list(map(example, range(4) if extent == "full" else (0, 3)))
    figures["further"] = np.median([seconds(call, inputs) for inputs in examples[1:]])
    figures["memory"] = resident_memory()
    figures["small"], figures["large"] = warm(call, examples[0]), warm(call, examples[-1])
    outputs += [call(*inputs) for inputs in examples[1:]]
np.savez(results, *(output[0] if isinstance(output, tuple | list) else output for output in outputs), **figures)
