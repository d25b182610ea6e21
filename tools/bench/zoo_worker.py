"""One fresh process of zoo.py. Usage: zoo_worker.py RUNTIME STEM CACHE RESULTS"""

import sys

import numpy as np
import runtimes
from probes import resident_memory, warm

runtime, stem, cache, results = sys.argv[1:]

with np.load(f"{stem}.npz") as arrays:
    inputs = [arrays[name] for name in arrays if name.startswith("in")]
call = getattr(runtimes, runtime)(stem, cache)
figures = {"seconds": warm(call, inputs), "memory": resident_memory()}
output = call(*inputs)
np.savez(results, output=output[0] if isinstance(output, tuple | list) else output, **figures)
