#!/usr/bin/env python3
"""Check that time and memory grow in step with the job, and that many shapes leave them flat. It needs Linux.

Usage: scaling.py [ops] [functions] [arguments] [weights] [shapes]     (default: all)
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import callmodule

T = "tensor<?x64xf32>"


def _main(count, lines, result, others=()):
    arguments = ", ".join(f"%a{index}: {T}" for index in range(count))
    return "\n".join([f"func.func @main({arguments}) -> {T} {{", *lines, f"return {result} : {T}", "}", *others])


def _chain(steps, others=(), arguments=1):
    lines = [f"%v{n + 1} = " + step.replace("$", f"%v{n}" if n else "%a0") for n, step in enumerate(steps)]
    return _main(arguments, lines, f"%v{len(steps)}", others)


def ops(count):
    return _chain([f"stablehlo.add $, %a0 : {T}"] * count)


def functions(count):
    bodies = [
        f"func.func private @f{n}(%x: {T}) -> {T} {{ %y = stablehlo.negate %x : {T}\n return %y : {T} }}"
        for n in range(count)
    ]
    return _chain([f"call @f{n}($) : ({T}) -> {T}" for n in range(count)], bodies)


def arguments(count):
    return _chain([f"stablehlo.add $, %a{n} : {T}" for n in range(count)], arguments=count)


def weights(megabytes):
    type_ = f"tensor<64x{megabytes * 4096}xf32>"
    data = np.random.default_rng(0).bytes(megabytes << 20).hex()
    product = f"stablehlo.dot %a0, %w : ({T}, {type_}) -> tensor<?x{megabytes * 4096}xf32>"
    return f"""func.func @main(%a0: {T}) -> tensor<?x{megabytes * 4096}xf32> {{
      %w = stablehlo.constant dense<"0x{data}"> : {type_}
      %r = {product}
      return %r : tensor<?x{megabytes * 4096}xf32>
    }}"""


USUAL = {ops: 4000, functions: 400, arguments: 200, weights: 40}


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def _measure(path):
    """In a process of its own: the CPU seconds to load, and the peak and lasting memory that this added."""
    callmodule.load(ops(1).encode(), cache_dir=False)
    before, start = _megabytes("VmRSS"), time.process_time()
    model = callmodule.load(path, cache_dir=False)
    model._runner.engine.weights.resident()
    print(json.dumps([time.process_time() - start, _megabytes("VmHWM") - before, _megabytes("VmRSS") - before]))


def growth(build):
    from callmodule._formats import convert

    for count in (USUAL[build], 10 * USUAL[build]):
        with tempfile.NamedTemporaryFile() as file:
            file.write(convert.artifact(build(count).encode(), "1.0.0"))
            file.flush()
            seconds, peak, lasting = json.loads(
                subprocess.check_output([sys.executable, __file__, "--measure", file.name])
            )
        print(
            f"{count:>6} {build.__name__:<10} load {seconds:5.2f} s of CPU, peak +{peak} MiB, then +{lasting} MiB",
            flush=True,
        )


def shapes():
    with tempfile.TemporaryDirectory() as cache:
        model = callmodule.load(ops(1).encode(), cache_dir=cache)
        for rows in range(1, 5001):
            if model(np.ones((rows, 64), np.float32)).min() != 2:
                raise RuntimeError(f"a wrong result at {rows} rows")
            if rows % 1000 == 0:
                mappings = len(Path("/proc/self/maps").read_text().splitlines())
                print(f"{rows:>6} shapes     {_megabytes('VmRSS')} MiB, {mappings} mappings", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        _measure(sys.argv[2])
    else:
        builders = {build.__name__: build for build in USUAL}
        for name in sys.argv[1:] or [*builders, "shapes"]:
            shapes() if name == "shapes" else growth(builders[name])
