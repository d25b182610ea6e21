"""Start-up, further shapes, memory and warm calls, in fresh processes that take turns."""

import collections
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS = {
    "cold": "Process start to first result, empty cache",
    "restart": "The same with a warm disk cache",
    "further": "First call at a further shape",
    "memory": "Resident memory after 4 shapes",
    "small": "Warm call, smallest shape",
    "large": "Warm call, largest shape",
}


LEAST_COSINES = {
    "callmodule": 0.99999,
    "callmodule_bfloat16": 0.9999,
    "callmodule_int4": 0.85,
    "callmodule_int8": 0.995,
    "onnxruntime_int8": 0.9,
}


def _start(runtime, folder, cache, extent):
    """One process's figures and outputs."""
    results = folder / "results.npz"
    command = [sys.executable, Path(__file__).with_name("worker.py"), runtime, folder, cache, extent, results]
    started = time.time()
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(f"{runtime} failed:\n{process.stderr[-2000:]}")
    with np.load(results) as found:
        figures = {key: float(found[key]) for key in found if key in ROWS}
        outputs = [found[key] for key in found if key.startswith("arr_")]
        return figures | {"cold": float(found["finished"]) - started}, outputs


def _run(runtime, folder, cache, extent, expected):
    """One process's figures. `expected` takes the first outputs that it sees, and all later ones must agree."""
    figures, outputs = _start(runtime, folder, cache, extent)
    for index, output in enumerate(outputs):
        np.testing.assert_allclose(output, expected.setdefault(index, output), 1e-3, 1e-3, err_msg=runtime)
    return figures


def measure(folder, rounds):
    """{row: {runtime: a figure for each round}}, in seconds and bytes."""
    work, has_onnx = folder.parent, (folder / "model.onnx").exists() and importlib.util.find_spec("onnxruntime")
    # The closest peer runs next to callmodule, before the machine's speed has drifted.
    runtimes = [*["onnxruntime"] * bool(has_onnx), "callmodule", "jax"]
    # PyTorch's own outputs, where the model came from there.
    expected = dict(enumerate(map(np.load, sorted(folder.glob("expected*.npy")))))
    table = {row: collections.defaultdict(list) for row in ROWS}
    with tempfile.TemporaryDirectory(dir=work) as jax_cache:
        _run("jax_cached", folder, jax_cache, "start", expected)
        for turn in range(rounds):
            with tempfile.TemporaryDirectory(dir=work) as cache:
                for runtime in runtimes[:: -1 if turn % 2 else 1]:
                    for row, value in _run(runtime, folder, cache, "full", expected).items():
                        table[row][runtime].append(value)
                for runtime, used in (("callmodule", cache), ("jax_cached", jax_cache)):
                    table["restart"][runtime].append(_run(runtime, folder, used, "start", expected)["cold"])
    # A peer restarts with its cache or without one, whichever is faster.
    restart = table["restart"] = table["cold"] | table["restart"]
    restart["jax"] = min(restart["jax"], restart.pop("jax_cached"), key=statistics.median)
    return table


def precisions(folder, rounds):
    """{runtime: {row: a figure for each round}} of warm calls, and the least cosine of a row to JAX's float32 one."""
    runtimes = [name for name in LEAST_COSINES if importlib.util.find_spec(name.partition("_")[0])]
    table = {runtime: collections.defaultdict(list) for runtime in runtimes}
    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        expected = np.concatenate(_start("jax", folder, cache, "warm")[1])
        for turn in range(rounds):
            for runtime in runtimes[:: -1 if turn % 2 else 1]:
                figures, outputs = _start(runtime, folder, cache, "warm")
                rows = np.concatenate(outputs).astype(np.float64)
                cosines = (rows * expected).sum(1) / np.linalg.norm(rows, axis=1) / np.linalg.norm(expected, axis=1)
                if not cosines.min() >= LEAST_COSINES[runtime]:
                    raise RuntimeError(f"{runtime} has a cosine of {cosines.min()}")
                for row, value in (figures | {"cosine": cosines.min()}).items():
                    table[runtime][row].append(value)
    return table


def comparison(rounds):
    """`compare` on 10 million float32 values that are on the device, beside NumPy's check of the same."""
    import callmodule

    expected = np.random.default_rng(0).standard_normal(10_000_000, np.float32)
    actual = expected * np.float32(1 + 1e-6)
    on_device = [callmodule.to_device(array) for array in (expected, actual)]
    if not callmodule.compare(*on_device) or callmodule.compare(on_device[0], callmodule.to_device(actual + 1)):
        raise RuntimeError("compare gave a wrong verdict")
    checks = {
        "callmodule": lambda: callmodule.compare(*on_device),
        "numpy": lambda: np.testing.assert_allclose(actual, expected, rtol=1e-4),
    }
    times = collections.defaultdict(list)
    for _ in range(3 * rounds):
        for name, check in checks.items():
            start = time.perf_counter()
            check()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}
