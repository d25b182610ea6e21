"""The large cases of the kernels' table, beside XLA's own kernels and the machine's peak."""

import runpy
import statistics
import time
from pathlib import Path

import numpy as np

import callmodule
from bench import peak

TABLE = Path(__file__).parents[2] / "tests" / "kernel_cases.py"
SECONDS_IN_A_TURN = 0.1


def _seconds(model, inputs):
    times, end = [], time.perf_counter() + SECONDS_IN_A_TURN
    while (start := time.perf_counter()) < end:
        model(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(rounds):
    """{case: {row: a figure for each round}}. The arrays are on the device, so that no copy is timed."""
    table, cases = {}, runpy.run_path(str(TABLE))
    for name, case in cases["TIMED"].items():
        inputs = list(map(callmodule.to_device, case.inputs()))
        ours, theirs = (cases["loaded"](case, strict_numerics=strict) for strict in (False, True))
        np.testing.assert_allclose(ours(*inputs), theirs(*inputs), 1e-3, 1e-3, err_msg=name)
        turns = [
            (_seconds(ours, inputs), _seconds(theirs, inputs), peak.multiply_adds_a_second()) for _ in range(rounds)
        ]
        table[name] = dict(zip(("callmodule", "xla", "peak"), zip(*turns, strict=True), strict=True))
        table[name]["multiply_adds"] = case.multiply_adds
    return table
