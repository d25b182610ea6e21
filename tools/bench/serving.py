"""The server over HTTP on loopback: MiniLM under load and in its first requests, and what a request itself costs."""

import asyncio
import contextlib
import http.client
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import jax
import numpy as np

CLIENTS, LENGTHS, SENTENCES = 16, range(8, 65), 228
IDLE_SECONDS, FIRST_REQUESTS, TINY_REQUESTS = 30, 40, 5000
# {server: its arguments to Python, for a model and a port}
SERVERS = {
    "callmodule": lambda model, port: ["-m", "callmodule", "serve", f"m={model}", "--port", port],
    "jax": lambda model, port: [Path(__file__).with_name("jax_server.py"), model, port],
}


def request_for(ids):
    arrays = {"arg0": ids, "arg1": np.ones_like(ids)}
    inputs = [
        {"name": n, "datatype": "INT32", "shape": a.shape, "parameters": {"binary_data_size": a.nbytes}}
        for n, a in arrays.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = head + b"".join(array.tobytes() for array in arrays.values())
    lengths = f"Inference-Header-Content-Length: {len(head)}\r\nContent-Length: {len(body)}"
    return f"POST /v2/models/m/infer HTTP/1.1\r\nHost: localhost\r\n{lengths}\r\n\r\n".encode() + body


def sentences():
    """The ids of each, with the answer of the original function."""
    from bench import models

    ids = np.random.default_rng(0).integers(30522, size=(SENTENCES, 64), dtype=np.int32)
    lengths = np.resize(LENGTHS, SENTENCES)
    answers = np.asarray(jax.jit(models.minilm()[0])(ids, (np.arange(64) < lengths[:, None]).astype(np.int32)))
    return [(row[None, :length], answer) for row, length, answer in zip(ids, lengths, answers, strict=True)]


def _is_close(body, answer):
    return np.abs(np.frombuffer(body[-answer.nbytes :], np.float32) - answer).max() < 1e-3


async def _clients(port, requests, until, most):
    """The latency of each request that was answered in time. A wrong answer is an error."""
    latencies, sent = [], iter(range(most))

    async def client(choose):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            for _ in sent:
                (request, answer), start = choose(requests), time.perf_counter()
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"\ncontent-length: (\d+)", head)[1]))
                if head[9:12] != b"200":
                    raise RuntimeError(f"unexpected response: {head[:15]} {body[:200]}")
                if answer is not None and not _is_close(body, answer):
                    raise RuntimeError("a request got a wrong answer")
                latencies.append(time.perf_counter() - start)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(until - time.monotonic()):
            await asyncio.gather(*(client(random.Random(seed).choice) for seed in range(CLIENTS)))
    return latencies


def drive(port, requests, seconds, most=10**6):
    return asyncio.run(_clients(port, requests, time.monotonic() + seconds, most))


@contextlib.contextmanager
def running(kind, model, *flags):
    """A server from a cold start with an empty cache: its process, its port, and the seconds until it was ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.monotonic(), os.environ | {"CALLMODULE_CACHE_DIR": cache}
        process = subprocess.Popen(
            [sys.executable, *SERVERS[kind](model, str(port)), *flags], env=environment, stderr=subprocess.DEVNULL
        )
        try:
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() - start > 120:
                    raise RuntimeError(f"the server {kind} did not start")
                time.sleep(0.05)
            yield process, port, time.monotonic() - start
        finally:
            process.kill()
            process.wait()


def _is_ready(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/v2/health/ready", timeout=5).status == 200
    except OSError:
        return False


def _compiles(kind, port):
    if kind == "jax":
        return None
    return re.search(rb"compiles_total{.*", urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read())[0]


def first_requests(model):
    """Batches as a reranker gets them, one after another: how many took over a second, by the server's time at rest."""
    draw, slow = np.random.default_rng(1), {}
    shapes = list(zip(draw.integers(1, 17, FIRST_REQUESTS), draw.integers(8, 257, FIRST_REQUESTS), strict=True))
    for rest in (0, IDLE_SECONDS):
        with running("callmodule", model) as (_, port, _):
            time.sleep(rest)
            # No answer is kept for these, so only the status is checked.
            seconds = [drive(port, [(request_for(np.ones(s, np.int32)), None)], 120, most=1)[0] for s in shapes]
            slow[rest] = {"over_a_second": sum(each > 1 for each in seconds), "total": sum(seconds)}
    return slow


def cpu_for_a_request(model):
    """Of the server and its worker together, in seconds, for one client that sends JSON to the tiny model."""
    inputs = [{"name": f"arg{n}", "datatype": "FP32", "shape": [1, 8], "data": [0.1] * 8} for n in range(2)]
    body, used = json.dumps({"inputs": inputs}).encode(), []
    with running("callmodule", model) as (process, port, _):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        processes = [process.pid, *Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
        for _ in range(2):  # The first round is the warm-up.
            for _ in range(TINY_REQUESTS):
                connection.request("POST", "/v2/models/m/infer", body)
                if not np.allclose(json.load(connection.getresponse())["outputs"][0]["data"], np.sin(0.2)):
                    raise RuntimeError("a request got a wrong answer")
            stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in processes]
            used.append(sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK"))
    return (used[1] - used[0]) / TINY_REQUESTS


def measure(model, rounds):
    """16 clients, each sending one sentence of 8 to 64 tokens at a time."""
    good, figures = [(request_for(ids), answer) for ids, answer in sentences()], {}
    with contextlib.ExitStack() as stack:
        ports, windows = {}, {}
        for kind in SERVERS:
            _, ports[kind], startup = stack.enter_context(running(kind, model))
            figures[kind] = {"first_minute": len(drive(ports[kind], good, 60 - startup))}
            # Until every length has been seen, and what compiles in the background has settled.
            for request in good[: len(LENGTHS)]:
                drive(ports[kind], [request], 120, most=1)
            for _ in range(20):
                before = _compiles(kind, ports[kind])
                drive(ports[kind], good, 15)
                if _compiles(kind, ports[kind]) == before:
                    break
        for kind in list(ports) * rounds:
            windows.setdefault(kind, []).append(drive(ports[kind], good, 5))
            time.sleep(0.5)
    for kind, runs in windows.items():
        p50, p99 = np.percentile(np.concatenate(runs), [50, 99])
        figures[kind] |= {"throughput": statistics.median(map(len, runs)) / 5, "p50": p50, "p99": p99}
    return figures
