"""MiniLM on a stream of random shapes, through callmodule with automatic buckets and through ONNX Runtime.

Each runs in a process of its own, and the two take turns with the same calls.
"""

import contextlib
import itertools
import multiprocessing
import threading
import time

import numpy as np

from bench import runtimes

RANGES = {"b": (1, 8), "s": (8, 128)}
SETTLING_CALLS = (4000, 12000)
"""The totals at which the stream is measured again. Tighter buckets are compiled as they pay off."""
CALLS_IN_A_TURN = 40


def _calls(seed, count):
    random = np.random.default_rng(seed)
    shapes = random.integers(*zip(*RANGES.values(), strict=True), (count, len(RANGES)), endpoint=True)
    return [(random.integers(30522, size=shape, dtype=np.int32), np.ones(shape, np.int32)) for shape in shapes]


def _warmed_up(folder, waits):
    """`waits` gets an entry for each compile that a call waits for."""
    import callmodule
    from callmodule._runtime import compiling

    model, compile_for = (
        callmodule.load(folder / "model.jaxexport", buckets="auto", cache_dir=False),
        compiling.compile_for,
    )
    model.warmup(**{name: range(least, most + 1) for name, (least, most) in RANGES.items()})

    def counted(*arguments):
        waits.extend([1] * (threading.current_thread() is threading.main_thread()))
        return compile_for(*arguments)

    compiling.compile_for = counted
    return model


def _work(runtime, folder, pipe):
    waits = []
    call = _warmed_up(folder, waits) if runtime == "callmodule" else runtimes.onnxruntime(folder / "model")
    for seed, count in iter(pipe.recv, None):
        calls, start = _calls(seed, count), time.perf_counter()
        results = [call(*inputs) for inputs in calls]
        seconds = time.perf_counter() - start
        compiles = 0
        if runtime == "callmodule":
            # What compiles in the background counts against us, and must not slow the peer's turn.
            call._runner.engine.later.wait()
            seconds, compiles = time.perf_counter() - start, call.stats.compiles
        pipe.send((seconds / count, np.concatenate(results), compiles, len(waits)))


def measure(folder, rounds):
    """{phase: figures}, with the seconds of a call in each turn of each runtime."""
    context, pipes, figures = multiprocessing.get_context("spawn"), {}, {}
    with contextlib.ExitStack() as stack:
        for runtime in ("callmodule", "onnxruntime"):
            pipes[runtime], theirs = context.Pipe()
            process = context.Process(target=_work, args=(runtime, folder, theirs))
            process.start()
            stack.callback(process.kill)
            theirs.close()

        def turn(runtime, seed, count=CALLS_IN_A_TURN):
            pipes[runtime].send((seed, count))
            return pipes[runtime].recv()

        def phase(first_seed):
            found = {runtime: [] for runtime in pipes}
            for seed in range(first_seed, first_seed + rounds):
                turns = {runtime: turn(runtime, seed) for runtime in list(pipes)[:: -1 if seed % 2 else 1]}
                np.testing.assert_allclose(turns["callmodule"][1], turns["onnxruntime"][1], 1e-3, 1e-3)
                for runtime, (seconds, *_) in turns.items():
                    found[runtime].append(seconds)
            return found | {"compiles": turns["callmodule"][2], "waits": turns["callmodule"][3]}

        for runtime in pipes:
            turn(runtime, 0, 1)
        figures["Just after `warmup`"] = phase(1000)
        for before, total in itertools.pairwise((0, *SETTLING_CALLS)):
            turn("callmodule", total - 1, total - before)
            figures[f"After {total:,} more calls"] = phase(total)
    return figures
