"""What a server that is left running must survive."""

import gzip
import itertools
import json
import os
import queue
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import jax.numpy as jnp
import numpy as np
import pytest
import tritonclient.grpc as rpc
from helpers import ROOT, assert_close, cli, exported, normal
from servers import halving, publish, request, serving

COLORS = (ROOT / "examples" / "colors.jaxexport").read_bytes()
ENDLESS = [np.inf]


def flipped(byte, bit):
    data = bytearray(COLORS)
    data[byte] ^= 1 << bit
    return bytes(data)


def opened(server, sent=b""):
    connection = socket.create_connection(server.address.split(":"), timeout=100)
    connection.sendall(sent)
    return connection


def posted(server, body, missing=0):
    body = json.dumps(body).encode()
    head = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n" % (len(body) + missing)
    return opened(server, head + body)


@pytest.mark.slow
def test_calls_past_the_timeout_get_504_and_are_stopped(tmp_path):
    with serving(tmp_path, {"m": halving()}, "--timeout", 2) as server, ThreadPoolExecutor(2) as pool:
        before = server.workers()
        assert [status for status, _ in pool.map(server.infer, "mm", [ENDLESS] * 2)] == [504, 504]
        assert server.infer("m", [3]) == 0.75
        server.logged("m is ready again on cpu")
        assert server.infer("m", [6]) == 0.75 and not set(before) & set(server.workers())
        assert server.metric("worker_restarts_total", "m", cause="stopped") == 1
        assert server.metric("compiles_total", "m") == 0


@pytest.mark.slow
def test_calls_whose_clients_have_gone_are_stopped_or_never_run(tmp_path):
    with serving(tmp_path, {"m": halving()}) as server:
        # They fill every thread, so the last one has to queue.
        endless = [posted(server, request(ENDLESS)) for _ in range(17)]
        server.until(lambda: server.metric("requests_in_flight", "m") == 17)
        with posted(server, request([3])):
            server.until(lambda: server.metric("requests_in_flight", "m") == 18)
        server.until(lambda: server.metric("requests_total", "m", status=499) == 1)
        with posted(server, request([5])) as patient:
            for connection in endless:
                connection.close()
            assert b'"data":[0.625]' in patient.makefile("rb").read()
        server.until(lambda: server.metric("worker_restarts_total", "m", cause="stopped") == 1)
        assert server.metric("calls_total", "m", device="cpu") == 1


@pytest.mark.slow
def test_other_requests_pass_endless_ones_and_outlive_a_killed_worker(tmp_path):
    with serving(tmp_path, {"m": halving()}) as server, ThreadPoolExecutor(3) as pool:
        endless = [pool.submit(server.infer, "m", ENDLESS) for _ in range(2)]
        server.until(lambda: server.metric("requests_in_flight", "m") == 2)
        assert server.infer("m", [3]) == 0.75
        deaths = 0
        while not all(future.done() for future in endless):
            (worker,) = server.workers()
            os.kill(worker, signal.SIGSEGV)
            deaths += 1
            server.until(lambda deaths=deaths: server.log.count("is ready again") == deaths)
            assert server.infer("m", [3]) == 0.75
        # Each was there at three deaths, and the last of them it had alone.
        assert deaths == 4 and all("died 3 times" in future.result()[1] for future in endless)
        assert server.metric("requests_total", "m", status=500) == 2 and "died of signal 11" in server.log


def test_a_worker_is_not_started_again_on_other_files_without_a_word(tmp_path):
    with serving(tmp_path, {"m": halving()}, "--poll", 0.05) as server:
        publish(tmp_path, {"m": halving(plus=10)})
        assert server.infer("m", [3]) == 0.75
        os.kill(*server.workers(), signal.SIGKILL)
        server.logged("its files have changed")
        server.until(lambda: server.send("/v2/models/m/ready")[0] == 200)
        assert server.infer("m", [3]) == 10.75


def test_damaged_versions_fail_once_and_leave_the_rest_serving(tmp_path):
    publish(tmp_path, {"m/1/model": COLORS, "m/2/model": flipped(820, 3), "lost/1/model": flipped(3035, 7)})
    with serving(tmp_path, {"m": None, "lost": None}, "--poll", 0.05) as server:
        publish(tmp_path, {"m/3/model": flipped(3035, 7)})
        server.logged("version 3 of m cannot be served")
        # A pipe stands for a reader that hangs, so that the crash comes with every jaxlib.
        before = server.workers()
        os.mkfifo(tmp_path / "m" / "4")
        server.until(lambda: set(server.workers()) - set(before))
        os.kill(*set(server.workers()) - set(before), signal.SIGSEGV)
        server.logged("version 4 of m cannot be served: its process died of signal 11")
        time.sleep(0.5)
        assert sorted(re.findall(r"version (\d of \w+) cannot", server.log)) == [
            "1 of lost",
            "2 of m",
            "3 of m",
            "4 of m",
        ]
        assert [server.metric("load_failures_total", name) for name in ("m", "lost")] == [3, 1]
        assert server.send("/v2/models/m/infer", request([[0.9, 0.1, 0.2]]))[1]["model_version"] == "1"
        assert server.infer("lost", [[0, 0, 0]]) == (503, "the model lost could not be loaded")
        assert "damaged" in server.index()["lost", "1"]


def test_a_load_that_hangs_is_given_up(tmp_path):
    os.mkfifo(tmp_path / "m")
    assert "no progress" in cli("serve", f"m={tmp_path / 'm'}", "--port", 0, "--load-timeout", 1, status=1).stderr


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "m": exported(lambda x: jnp.stack([jnp.nansum(x), jnp.isnan(x).sum()]), "n, 1"),
        "huge": exported(lambda x: jnp.sort(x[:, None] * x, stable=False)[:, 0], "n"),
    }
    flags = ["--max-queue", 8, "--warmup", "nn=4", "--bucket", "bb=2", "--bucket", "n=auto"]
    with serving(tmp_path_factory.mktemp("models"), models, *flags) as running:
        yield running


def spelled(shape, data):
    return b'{"inputs": [{"name": "arg0", "datatype": "FP32", "shape": %a, "data": [%b]}]}' % (shape, data)


@pytest.mark.slow
def test_bodies_take_a_small_multiple_of_their_size(server):
    many = b"[0]," * 15_000_000 + b"[0]"
    bombs = [spelled([1, 1], many), spelled([2, 15_000_001], many), b'{"inputs": [%b]}' % many]
    bombs = [gzip.compress(bomb) for bomb in bombs]
    assert len(bombs[0]) < 60_000
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(
            lambda bomb: server.send("/v2/models/m/infer", bomb, {"Content-Encoding": "gzip"}), bombs * 2
        )
        assert [status for status, _ in answers] == [400, 400, 413] * 2
        valid = pool.submit(server.send, "/v2/models/m/infer", spelled([6_000_000, 1], b"0.5," * 5_999_999 + b"NaN"))
        answered = 0
        while not valid.done():
            answered += server.send("/v2/health/live")[0] == 200
    assert valid.result()[1]["outputs"][0]["data"] == [2_999_999.5, 1]
    assert answered > 20 and server.peak_memory() < 450e6


@pytest.mark.slow
def test_silent_connections_are_closed_and_stalled_bodies_take_no_place(server):
    idle = [opened(server), opened(server, b"GET /v2 HTTP/1.1\r\nHo")]
    stalled = [posted(server, request([[1]]), missing=1) for _ in range(20)]
    assert server.infer("m", [[1], [2]]).tolist() == [3, 0] and server.metric("requests_in_flight", "m") == 0
    assert [connection.recv(1) for connection in idle] == [b"", b""]
    stalled[0].sendall(b" ")
    assert stalled[0].recv(12) == b"HTTP/1.1 200"
    for connection in idle + stalled:
        connection.close()


def test_our_own_failures_are_500_and_logged(server):
    status, message = server.infer("huge", np.ones(2**19))
    assert status == 500 and "memory" in message
    server.logged("failed with 500 .*huge.*memory")


def test_misspelt_names_are_reported(server):
    server.logged("--bucket")
    assert re.findall(r"Warning: (\S+ \S+) is ignored", server.log) == ["--warmup nn", "--bucket bb"]


def test_no_compiles_still_serves_what_the_disk_has(tmp_path):
    model = exported(lambda x: x * 2, "n")
    with serving(tmp_path, {"m": model}) as server:
        server.infer("m", normal(6))
        assert [server.metric(name, "m") for name in ("compiles_total", "cache_hits_total")] == [1, 0]
    with serving(tmp_path, {"m": model}, "--max-compiles", 0) as server:
        assert_close(server.infer("m", normal(6)), normal(6) * 2)
        assert server.infer("m", normal(10))[0] == 503
        assert [server.metric(name, "m") for name in ("compiles_total", "cache_hits_total")] == [0, 1]


@pytest.mark.slow
def test_sigterm_does_not_wait_for_an_idle_stream_and_leaves_no_traceback(tmp_path):
    answers = queue.Queue()
    with (
        serving(tmp_path, {"m": halving()}, "--grpc-port", 0) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        requests = itertools.chain(
            [rpc.service_pb2.ModelInferRequest(model_name="absent", id="7")], iter(answers.get, None)
        )
        stream = rpc.service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(requests)
        refusal = next(stream)
        assert refusal.infer_response.id == "7" and "no model" in refusal.error_message
        server.process.terminate()
        assert server.process.wait(50) == 0
        answers.put(None)
    assert "Traceback" not in server.log
