"""What the benchmark's fresh processes measure with."""

import time

import numpy as np


def seconds(call, inputs, count=1):
    start = time.perf_counter()
    for _ in range(count):
        call(*inputs)
    return (time.perf_counter() - start) / count


def warm(call, inputs):
    """The median over about a second, of groups of calls long enough to time."""
    once = min(seconds(call, inputs) for _ in range(3))
    group = max(1, int(1e-3 / once))
    return np.median([seconds(call, inputs, group) for _ in range(max(7, int(1 / once / group)))])


def resident_memory():
    return _bytes_of("VmRSS")


def private_memory():
    return _bytes_of("RssAnon")


def _bytes_of(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))
