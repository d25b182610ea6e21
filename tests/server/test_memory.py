"""The limit on what all requests hold."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import exported
from servers import publish, request, serving
from tritonclient.grpc import service_pb2

from callmodule._server.memory import Memory, Share
from callmodule._server.refusals import Refusal
from callmodule._server.transports import grpc_intake

MIB = 1 << 20


def test_small_requests_have_room_of_their_own_which_also_ends():
    memory = Memory(lambda: 2 * MIB)
    large, *small = (Share(memory) for _ in range(34))
    large.hold(32 * MIB)
    for share in small[:-1]:
        share.hold(MIB)
    for size in (1000, 2 * MIB):
        with pytest.raises(Refusal, match="hold more than"):
            small[-1].hold(size)
    for share in (large, *small):
        share.release()
    assert (memory.held, memory.held_by_small) == (0, 0)


def test_answers_past_the_limit_take_turns():
    async def answer(share):
        share.hold(4 * MIB)
        await asyncio.sleep(0)
        await share.make_room(100 * MIB)
        await asyncio.sleep(0.01)
        seen.append(memory.held // (100 * MIB))
        share.release()

    async def answer_all():
        await asyncio.gather(*(answer(Share(memory)) for _ in range(4)))

    memory, seen = Memory(lambda: MIB), []
    asyncio.run(answer_all())
    assert (seen, memory.held) == ([1] * 4, 0)


def test_reads_that_make_the_process_grow_are_refused_and_streams_come_last(monkeypatch):
    class Upload:
        async def read(self):
            await asyncio.sleep(0.2)
            return b"whole"

    async def take(intake, is_stream):
        under_way.append(is_stream)
        try:
            async with intake.read(Upload(), is_stream) as data:
                return data
        except Refusal as refusal:
            return refusal.status
        finally:
            under_way.remove(is_stream)

    async def flood():
        intake = grpc_intake.Intake(Memory(lambda: 4 * MIB))
        stream = asyncio.create_task(take(intake, True))
        await asyncio.sleep(0.05)
        return await asyncio.gather(stream, *(take(intake, False) for _ in range(4)))

    under_way = []
    monkeypatch.setattr(grpc_intake, "resident_bytes", lambda: 30 * MIB * under_way.count(False))
    assert asyncio.run(flood()) == [b"whole", b"whole", b"whole", 503, 503]


def test_clients_that_pause_do_not_all_get_to_send_at_once():
    class Paused:
        async def read(self):
            begun.append(self)
            await asyncio.Event().wait()

    async def take(intake):
        async with intake.read(Paused(), False):
            pass

    async def flood():
        intake = grpc_intake.Intake(Memory(lambda: 4 * MIB))
        reads = [asyncio.create_task(take(intake)) for _ in range(120)]
        for _ in range(20):
            await asyncio.sleep(0.02)
        return sum(read.cancel() for read in reads)

    begun = []
    assert asyncio.run(flood()) == 120 and 16 <= len(begun) < 40


@pytest.fixture
def server(tmp_path):
    models = {"same/1/m": exported(lambda x: x + 1, "n"), "wide/1/m": exported(lambda x: jnp.tile(x, 2 * MIB), "1")}
    models |= {"small/1/m": models["same/1/m"], "small/callmodule.toml": "limits.max_body = 1_300_000"}
    publish(tmp_path / "models", models)
    with serving(tmp_path, {}, "--repository", tmp_path / "models", "--max-body", 4 * MIB, "--grpc-port", 0) as running:
        yield running
        running.until(lambda: held(running) == 0)
    assert "Traceback" not in running.log


def held(server):
    return float(re.search(r"\ncallmodule_held_bytes (\S+)", server.send("/metrics")[1])[1])


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_flood_of_grpc_messages_stays_near_the_limit(server, is_streamed):
    tensor = {"name": "arg0", "datatype": "FP32", "shape": [10**6]}
    message = service_pb2.ModelInferRequest(model_name="same", inputs=[tensor], raw_input_contents=[bytes(4 * 10**6)])
    data, before, path = message.SerializeToString(), server.peak_memory(), "/inference.GRPCInferenceService/Model"
    with grpc.insecure_channel(server.grpc_address) as channel:
        if is_streamed:
            streams = [channel.stream_stream(path + "StreamInfer", None, len)(iter([data])) for _ in range(120)]
            sizes = list(ThreadPoolExecutor(120).map(sum, streams))
        else:
            calls = [channel.unary_unary(path + "Infer", None, len).future(data) for _ in range(120)]
            assert {call.code().name for call in calls} <= {"OK", "UNAVAILABLE"}
            sizes = [call.result() for call in calls if not call.exception()]
    # A busy machine reaches nearly five times the limit. Reading every message at once takes over seven.
    assert max(sizes) > 4 * 10**6 and server.peak_memory() - before < 6 * 64 * MIB


@pytest.mark.slow
def test_answers_that_nobody_reads_count_and_other_models_are_not_starved(server):
    body, before = json.dumps(request([2], binary_data_output=True)), server.peak_memory()
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(server.connect())) for _ in range(40)]
        for connection in connections[:5]:
            connection.request("POST", "/v2/models/wide/infer", body)
        server.until(lambda: held(server) > 40 * MIB)
        assert server.infer("small", np.zeros(250_000)).sum() == 250_000
        for connection in connections[5:]:
            connection.request("POST", "/v2/models/wide/infer", body)
        server.until(lambda: server.metric("requests_in_flight", "wide") >= 30)
        assert server.infer("same", [1]) == 2
        answers = ThreadPoolExecutor(40).map(lambda each: each.getresponse().read()[-4:], connections)
        assert set(answers) == {np.float32(2).tobytes()}
    assert server.peak_memory() - before < 2 * 64 * MIB
