"""Warm calls of real networks beside ONNX Runtime and OpenVINO, in fresh processes that take turns."""

import collections
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench import peak

IN_THE_MEAN = (
    "minilm_1x16",
    "minilm_8x128",
    "smollm2_64",
    "whisper_encoder",
    "dinov2",
    "wav2vec2",
    "resnet50",
    "mobilenet_v2",
)
NETWORKS = (*IN_THE_MEAN, "regnet")
TOLERANCE = 1e-3
"""As a share of the largest value in PyTorch's result."""


def stem_of(name, work, torch_python):
    """The path of the network's files without a suffix. This exports the network if it is new."""
    folder = work / "zoo"
    if not (folder / f"{name}.jaxexport").exists():
        folder.mkdir(exist_ok=True)
        subprocess.run([torch_python, Path(__file__).with_name("torch_zoo.py"), name, folder], check=True)
    return folder / name


def _run(runtime, stem, scratch):
    """One process's figures, once its output has agreed with PyTorch's."""
    worker, results = Path(__file__).with_name("zoo_worker.py"), Path(scratch, "results.npz")
    subprocess.run([sys.executable, worker, runtime, stem, Path(scratch, "cache"), results], check=True)
    with np.load(results) as found, np.load(f"{stem}.npz") as recorded:
        output, expected = found["output"], recorded["out0"]
        scale = np.abs(expected).max()
        np.testing.assert_allclose(
            output, expected, 0, TOLERANCE * scale, err_msg=f"{runtime} on {stem.name}", strict=True
        )
        error = np.abs(output - expected).max() / scale
        return {"seconds": float(found["seconds"]), "memory": float(found["memory"]), "error": float(error)}


def measure(stem, rounds):
    """{runtime: {row: a figure for each round}}, and the peak in each round, the multiply-adds and the first start.

    callmodule's first start fills a disk cache, so each of its rounds is a restart.
    """
    # ONNX Runtime runs next to both of the others, before the machine's speed has drifted.
    runtimes = ["callmodule", "onnxruntime", *["openvino"] * bool(importlib.util.find_spec("openvino"))]
    table, peaks = {runtime: collections.defaultdict(list) for runtime in runtimes}, []
    with tempfile.TemporaryDirectory(dir=stem.parents[1]) as scratch:
        first_start = _run("callmodule", stem, scratch)
        for turn in range(rounds):
            peaks.append(peak.multiply_adds_a_second())
            for runtime in runtimes[:: -1 if turn % 2 else 1]:
                for row, value in _run(runtime, stem, scratch).items():
                    table[runtime][row].append(value)
    multiply_adds = peak.multiply_adds(Path(f"{stem}.jaxexport"))
    return table | {"peak": peaks, "multiply_adds": multiply_adds, "first_start": first_start}
