"""SmolLM2's perplexity and its decode step in each precision, beside llama.cpp where that is installed."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import llama

PEERS = {"float32": "float32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
"""llama.cpp's name for each precision."""
MOST_DRIFT = 0.05
"""Between the mean loss of single steps and that of the same tokens in one call."""


def _run(runtime, precision, folder, cache, task):
    kind = PEERS[precision] if runtime == "llama" else precision
    command = [sys.executable, Path(__file__).with_name("language_worker.py"), runtime, kind, folder, cache, task]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(f"{runtime} failed:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout)


def measure(work, rounds):
    """{precision: {runtime: its perplexity, and its seconds and memory in each round}}."""
    has_peer, table = bool(importlib.util.find_spec("llama_cpp")), {}
    folder, runtimes = llama.folder_in(work, has_peer), ["callmodule", *["llama"] * has_peer]
    for precision in PEERS:
        with tempfile.TemporaryDirectory(dir=work) as cache:
            found = {
                each: _run(each, precision, folder, cache, "score") | {"seconds": [], "memory": []} for each in runtimes
            }
            for turn in range(rounds):
                for runtime in runtimes[:: -1 if turn % 2 else 1]:
                    figures = _run(runtime, precision, folder, cache, "decode")
                    if not abs(figures.pop("loss") - found[runtime]["loss"]) < MOST_DRIFT:
                        raise RuntimeError(f"{runtime}'s steps in {precision} do not agree with its whole passage")
                    for row, value in figures.items():
                        found[runtime][row].append(value)
        table[precision] = found
    return table
