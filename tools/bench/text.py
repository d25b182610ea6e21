"""SmolLM2's tokens a second through the server, beside llama.cpp's own library, which needs no server."""

import contextlib
import http.client
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench import llama, serving

PEERS = {"float32": "float32", "int8": "Q8_0", "int4": "Q4_0"}
TASKS = {"1 sequence": (1, 16, 128), "8 sequences": (8, 16, 128), "A prompt of 512 tokens": (1, 512, 1)}
"""How many sequences, the tokens of each prompt, and how many follow it."""


def _complete(port, prompt, most):
    """How many tokens it got. It reads them as a stream, as a chat's client does."""
    options = {"max_tokens": most, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"model": "m", "prompt": prompt, **options}))
        *_, last, end = [line for line in connection.getresponse() if line.strip()]
    if end.strip() != b"data: [DONE]":
        raise RuntimeError(f"the stream ended with {end}")
    return json.loads(last.removeprefix(b"data: "))["usage"]["completion_tokens"]


def _ours(port, prompts, most):
    with ThreadPoolExecutor(len(prompts)) as clients:
        start = time.perf_counter()
        counts = list(clients.map(lambda prompt: _complete(port, prompt, most), prompts))
        return time.perf_counter() - start, counts


@contextlib.contextmanager
def _peer(path):
    command = [sys.executable, Path(__file__).with_name("text_worker.py"), path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as process:

        def seconds_for(prompts, counts):
            print(json.dumps([prompts, counts]), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield seconds_for


def measure(work, rounds, torch_python):
    """{precision: {task: {runtime: its tokens a second in each round}}}."""
    folder, table = llama.folder_in(work, has_peer=True), {}
    if not (bundle := folder / "model.bundle").exists():
        subprocess.run([torch_python, "-m", "callmodule", "export", llama.MODEL, "-o", bundle], check=True)
    prose = np.load(folder / "prose.npy").ravel()
    # No two prompts begin with the same token, so no cache is reused.
    starts = iter(np.random.default_rng(0).permutation(np.unique(prose[:-512], return_index=True)[1]).tolist() * 9)
    for precision, kind in PEERS.items():
        flags = [] if precision == "float32" else ["--precision", precision]
        table[precision] = {task: {"callmodule": [], "llama": []} for task in TASKS}
        with serving.running("callmodule", bundle, *flags) as (_, port, _), _peer(folder / f"{kind}.gguf") as peer:
            for turn in range(rounds + 1):
                for task, (count, length, most) in TASKS.items():
                    prompts = [prose[(at := next(starts)) : at + length].tolist() for _ in range(count)]
                    # A text may end early, and the peer then generates as many tokens.
                    seconds, counts = _ours(port, prompts, most)
                    times = {"callmodule": seconds, "llama": peer(prompts, counts)}
                    for runtime, taken in times.items() if turn else ():
                        table[precision][task][runtime].append((sum(counts) if most > 1 else length) / taken)
    return table
