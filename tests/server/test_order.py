"""A sequence's steps run in the order of their arrival, and none is answered from a wrong state.

The model appends a digit to its state, so an answer spells the steps that were taken.
"""

import contextlib
import gzip
import itertools
import json
import os
import queue
import signal
import threading

import grpc
import numpy as np
import pytest
from helpers import exported
from servers import publish, serving
from tritonclient.grpc import service_pb2, service_pb2_grpc

from callmodule._server.messages import Step
from callmodule._server.transports.skimming import Skimmer

LARGE, TOO_LARGE = 1 << 17, 1 << 19
IDS = itertools.count(1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    digits = exported(lambda x, state: (state * 10 + x.max(),) * 2, "n", "")
    publish(folder, {"m/1/model": digits, "m/callmodule.toml": 'state.arg1 = "result1"\nlimits.max_queue = 4'})
    flags = ["--grpc-port", 0, "--max-body", 2 << 20, "--bucket", f"n=1,{LARGE}"]
    with serving(folder, {"m": None}, *flags) as running, grpc.insecure_channel(running.grpc_address) as channel:
        running.stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        running.stub.ServerLive(service_pb2.ServerLiveRequest())  # Calls that wait for a connection go in any order.
        yield running


def body(id_, digit, size=1, start=False, name="arg0", shape=None, form="json"):
    """With its headers. As Triton's client does, it puts the parameters last."""
    data = {"parameters": {"binary_data_size": 4 * size}} if form == "binary" else {"data": [float(digit)] * size}
    inputs = [{"name": name, "datatype": "FP32", "shape": [shape or size], **data}]
    text = json.dumps({"inputs": inputs, "parameters": {"sequence_id": id_, "sequence_start": start}}).encode()
    if form == "binary":
        return text + np.full(size, digit, "f").tobytes(), {"Inference-Header-Content-Length": len(text)}
    return (gzip.compress(text, 1), {"Content-Encoding": "gzip"}) if form == "gzip" else (text, {})


def message(id_, digit, size=1, start=False, name="arg0", shape=None):
    return service_pb2.ModelInferRequest(
        model_name="m",
        inputs=[{"name": name, "datatype": "FP32", "shape": [shape or size]}],
        raw_input_contents=[np.full(size, digit, "f").tobytes()],
        parameters={"sequence_id": {"int64_param": id_}, "sequence_start": {"bool_param": start}},
    )


def post(server, data, headers, path="m", upto=None):
    """Sends the body, or its first bytes, and does not wait."""
    connection = server.connect()
    connection.request("POST", f"/v2/models/{path}/infer", data[:upto], {**headers, "Content-Length": len(data)})
    return connection


def answer(connection):
    """The digits, or None for an error."""
    with contextlib.closing(connection):
        found = json.load(connection.getresponse())
    return found["outputs"][0]["data"][0] if "outputs" in found else None


def digits_of(response):
    return np.frombuffer(response.raw_output_contents[0], "f")[0] if response.raw_output_contents else None


def step(server, *arguments, **options):
    return answer(post(server, *body(*arguments, **options)))


def started(server):
    id_ = next(IDS)
    assert step(server, id_, 1, start=True) == 1
    return id_


@contextlib.contextmanager
def sender(server, route):
    """A function that sends a step, and gives a function that waits for its answer."""
    waiting = queue.Queue()

    def over_http(*arguments, **options):
        connection = post(server, *body(*arguments, **options, form=route))
        return lambda: answer(connection)

    def unary(*arguments, **options):
        call = server.stub.ModelInfer.future(message(*arguments, **options))
        return lambda: None if call.exception() else digits_of(call.result())

    def streamed(*arguments, **options):
        waiting.put(message(*arguments, **options))
        return next_in_stream

    def next_in_stream():
        with contextlib.suppress(grpc.RpcError):
            return digits_of(next(responses).infer_response)

    responses = server.stub.ModelStreamInfer(iter(waiting.get, None)) if route == "stream" else []
    try:
        yield {"unary": unary, "stream": streamed}.get(route, over_http)
    finally:
        waiting.put(None)
        with contextlib.suppress(grpc.RpcError):
            list(responses)


@contextlib.contextmanager
def frozen_worker(server):
    (worker,) = server.workers()
    os.kill(worker, signal.SIGSTOP)
    try:
        yield lambda count: server.until(lambda: server.metric("requests_in_flight", "m") == count)
    finally:
        os.kill(worker, signal.SIGCONT)


every_route = pytest.mark.parametrize("route", ["json", "binary", "gzip", "unary", "stream"])


@every_route
def test_a_small_step_does_not_overtake_a_large_one(server, route):
    with sender(server, route) as send:
        steps = [send(id_ := next(IDS), 1, LARGE, start=True), send(id_, 2), send(id_, 3, LARGE), send(id_, 4)]
        assert [each() for each in steps] == [1, 12, 123, 1234]


@pytest.mark.parametrize("is_new_first", [True, False])
def test_steps_keep_their_order_between_a_new_connection_and_an_old_one(server, is_new_first):
    for _ in range(10):
        old = post(server, *body(id_ := next(IDS), 1, start=True))
        old.getresponse().read()
        connections = [server.connect(), old] if is_new_first else [old, server.connect()]
        for connection, (data, _) in zip(connections, [body(id_, 2, 1000), body(id_, 3)], strict=True):
            connection.request("POST", "/v2/models/m/infer", data)
        assert list(map(answer, connections)) == [12, 123]
        server.infer("m", [0], sequence_id=id_, sequence_end=True)


def test_a_step_does_not_overtake_those_that_wait_in_a_stream(server):
    id_ = started(server)
    all_sent = threading.Event()

    def messages():
        yield from (message(id_, digit) for digit in (2, 3, 4))
        all_sent.set()

    with frozen_worker(server) as until_in_flight:
        responses = server.stub.ModelStreamInfer(messages())
        assert all_sent.wait(60)
        until_in_flight(1)
        # A message counts once the server has read it. It reads at least one during each call that follows them.
        for _ in range(10):
            server.stub.ServerLive(service_pb2.ServerLiveRequest())
        last = post(server, *body(id_, 5))
        until_in_flight(2)
    assert [*(digits_of(each.infer_response) for each in responses), answer(last)] == [12, 123, 1234, 12345]


@every_route
@pytest.mark.parametrize("fault", [{"shape": 2}, {"name": "unknown"}, {"size": TOO_LARGE + 1}], ids=str)
def test_a_refused_start_ends_the_old_sequence(server, route, fault):
    with sender(server, route) as send:
        assert send(id_ := next(IDS), 1, start=True)() == 1
        assert send(id_, 2, start=True, **fault)() is None
    assert step(server, id_, 3) is None


def test_a_stream_whose_first_message_is_too_large_ends_the_old_sequence(server):
    id_ = started(server)
    with sender(server, "stream") as send:
        assert send(id_, 2, TOO_LARGE + 1, start=True)() is None
    assert step(server, id_, 3) is None


def test_a_start_that_is_never_parsed_ends_its_own_sequence_and_no_other(server):
    other = started(server)
    faults = [
        lambda text: (text.replace(b"[2.0]", b"[2.0,,"), {}),
        lambda text: (text.replace(b"true", b'"yes"'), {}),
        lambda text: (text, {"Inference-Header-Content-Length": 20}),
        lambda text: (gzip.compress(text)[:-4], {"Content-Encoding": "gzip"}),
        lambda text: (text.replace(b"[2.0]", b"[%b2]" % (b"2," * (2 << 20))), {}),
        lambda text: (text, {}, "m/versions/7"),
    ]
    for fault in faults:
        id_ = started(server)
        assert answer(post(server, *fault(body(id_, 2, start=True)[0]))) is None
        assert step(server, id_, 3) is None
    assert answer(post(server, b"{no sequence", {})) is None
    assert step(server, other, 2) == 12
    # This one could have been for any.
    assert answer(post(server, b"not gzip", {"Content-Encoding": "gzip"})) is None
    assert step(server, other, 3) is None


def test_a_full_queue_ends_a_sequence_whose_start_it_refuses(server):
    kept, restarted = started(server), started(server)
    with frozen_worker(server) as until_in_flight:
        others = [post(server, *body(next(IDS), 7, start=True)) for _ in range(4)]
        until_in_flight(4)
        assert [step(server, kept, 2), step(server, restarted, 2, start=True)] == [None, None]
    assert list(map(answer, others)) == [7] * 4
    assert [step(server, kept, 2), step(server, restarted, 3)] == [12, None]


@every_route
def test_a_step_that_was_sent_behind_a_refused_one_is_refused(server, route):
    id_ = started(server)
    with sender(server, route) as send:
        with frozen_worker(server) as until_in_flight:
            steps = [send(id_, 2), send(id_, 3, name="unknown"), send(id_, 4)]
            until_in_flight(1 if route == "stream" else 3)
        assert [each() for each in steps] == [12, None, None]
    assert step(server, id_, 5) is None


def test_a_step_that_is_lost_in_the_line_ends_a_sequence_that_has_yet_to_start(server):
    id_ = started(server)
    with frozen_worker(server) as until_in_flight:
        steps = [post(server, *body(id_, digit, start=digit == 3)) for digit in (2, 3, 4)]
        until_in_flight(3)
        steps.pop().close()
        until_in_flight(2)
    assert [*map(answer, steps), step(server, id_, 5)] == [12, 3, None]


def test_an_upload_holds_up_its_own_sequence_until_it_arrives_or_is_lost(server):
    id_, other = started(server), started(server)
    data, headers = body(id_, 2, 100, form="binary")
    slow, behind = post(server, data, headers, upto=-10), post(server, *body(id_, 3))
    assert step(server, other, 2) == 12
    slow.send(data[-10:])
    assert [answer(slow), answer(behind)] == [12, 123]
    post(server, data, headers, upto=-10).close()
    assert [step(server, id_, 4), step(server, other, 3)] == [None, 123]


def test_an_upload_that_stalls_before_its_id_is_passed_and_then_refused(server):
    id_, other = started(server), started(server)
    data, headers = body(id_, 2)
    stalled, abandoned = post(server, data, headers, upto=10), post(server, data, headers, upto=10)
    assert [step(server, other, 2), step(server, id_, 3)] == [12, 13]
    abandoned.close()
    stalled.send(data[10:])
    assert [answer(stalled), step(server, id_, 4), step(server, other, 3)] == [None, None, 123]


def test_a_stream_that_is_closed_leaves_its_sequences_open(server):
    with sender(server, "stream") as send:
        assert send(id_ := next(IDS), 1, start=True)() == 1
    assert step(server, id_, 2) == 12


@pytest.mark.parametrize("id_", [1234, -5, 'a"}\\ é'])
@pytest.mark.parametrize("form", ["json", "binary", "gzip"])
def test_the_sequence_is_found_however_the_body_is_cut(id_, form):
    data, _ = body(id_, 1, start=True, form=form)
    for size in (1, 7, len(data)):
        skimmer = Skimmer(form == "gzip")
        for at in range(0, len(data), size):
            skimmer.feed(data[at : at + size])
        assert skimmer.step == Step(id_, True, False) and skimmer.is_whole
