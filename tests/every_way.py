"""Every dtype and rank, through every way of calling, against NumPy. test_every_way.py runs this as a script.

Usage: every_way.py with-jax|without-jax FOLDER
"""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PRELUDES = {"with-jax": "import jax", "without-jax": "import sys; sys.modules['jax'] = None"}
exec(PRELUDES[sys.argv[1]])

import numpy as np  # noqa: E402

import callmodule  # noqa: E402
from callmodule._core import dtypes  # noqa: E402
from callmodule._runtime.dispatch.merging import Merger  # noqa: E402
from callmodule._runtime.dispatch.padding import Call  # noqa: E402

FOLDER = Path(sys.argv[2])
# By rank: the module's sizes, and the shapes to call it with. The last has more rows than a small call.
SHAPES = {"": [()], "?x": [(3,), (0,), (40_000,)], "?x2x": [(3, 2), (0, 2)]}
SERVED = {"i1": "BOOL", "f16": "FP16", "bf16": "BF16", "f32": "FP32", "f64": "FP64"}
SERVED |= {f"{u}i{bits}": f"{u.upper()}INT{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
generator, checked = np.random.default_rng(0), 0


def module(sizes, element):
    array, flags = f"tensor<{sizes}{element}>", f"tensor<{sizes}i1>"
    return f"""func.func @main(%x: {array}, %y: {array}, %first: {flags}) -> ({array}, {flags}) {{
      %chosen = stablehlo.select %first, %x, %y : {flags}, {array}
      %same = stablehlo.compare EQ, %chosen, %y : ({array}, {array}) -> {flags}
      return %chosen, %same : {array}, {flags}
    }}""".encode()


def values(shape, dtype):
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    if dtypes.is_integer(dtype):
        low, high = dtypes.integer_range(dtype)
        return np.asarray(generator.integers(low, high, shape, "u8" if low == 0 else "i8", endpoint=True)).astype(dtype)
    real, imaginary = generator.uniform(1, 6, (2, *shape))
    sign = 1 if "e8m0" in dtype.name else generator.choice([-1, 1], shape)
    return np.asarray(sign * real + 1j * imaginary if dtype.kind == "c" else sign * real).astype(dtype)


def arguments(shape, dtype):
    return [values(shape, dtype), values(shape, dtype), values(shape, np.dtype(bool))]


def check(way, given, results):
    global checked
    x, y, first = given
    chosen = np.where(first, x, y)
    for result, expected in zip(results, (chosen, np.asarray(chosen == y)), strict=True):
        found, wanted = ((array.dtype, array.shape, array.tobytes()) for array in (np.asarray(result), expected))
        assert found == wanted, f"{way}, {x.dtype}{list(x.shape)}: expected {expected}, got {np.asarray(result)}"
    checked += 1


def in_this_process(data, shapes, dtype):
    model, restarted = callmodule.load(data), callmodule.load(data, compile_on_call=False)
    for shape in shapes:
        for turn in ("first", "second", "third"):
            given = arguments(shape, dtype)
            check(f"{turn} call", given, model(*given))
            check(f"{turn} call from the disk cache", given, restarted(*given))
            check(f"{turn} call on the device", given, model.on_device()(*map(callmodule.to_device, given)))
        bound = model.bind({0: given[0]})
        for turn in ("first", "second"):
            given[1:] = arguments(shape, dtype)[1:]
            check(f"{turn} bound call", given, bound(*given[1:]))
    padded = callmodule.load(data, buckets="auto")
    for shape in shapes[:2] * 2:
        given = arguments(shape, dtype)
        check("padded call", given, padded(*given))
    if shapes[0]:
        merged(
            padded._runner.dispatcher.planner, [arguments((rows, *shapes[0][1:]), dtype) for rows in (1, 2)], shapes[0]
        )


def merged(planner, calls, shape):
    plans = [planner.plan(planner.engine.request(given)) for given in calls]
    bucket = planner.plan(planner.engine.request([shape] * 3)).padded
    assert bucket.shapes[0][0] == 4
    outcomes = Merger(planner, 64, False).run(planner.engine.executable(bucket), list(map(Call, plans, calls)))
    for given, results in zip(calls, outcomes, strict=True):
        check("merged call", given, results)


def send(address, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=100)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response, response.read()


def infer(address, calls, is_binary):
    """One request with the arguments of several calls."""
    given = [array for arrays in calls for array in arrays]
    inputs = [
        {"name": f"arg{index}", "shape": array.shape, "datatype": SERVED[dtypes.to_mlir(array.dtype)]}
        | ({"parameters": {"binary_data_size": array.nbytes}} if is_binary else {"data": array.ravel().tolist()})
        for index, array in enumerate(given)
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": is_binary}}).encode()
    body = head + b"".join(array.tobytes() for array in given if is_binary)
    length = "Inference-Header-Content-Length"
    response, answer = send(address, "/v2/models/m/infer", body, {length: str(len(head))})
    assert response.status == 200, answer
    at, results = int(response.getheader(length, len(answer))), []
    wanted = [dtype for arrays in calls for dtype in (arrays[0].dtype, np.dtype(bool))]
    for output, dtype in zip(json.loads(answer[:at])["outputs"], wanted, strict=True):
        size = output["parameters"]["binary_data_size"] if is_binary else 0
        flat = np.frombuffer(answer[at : at + size], dtype) if is_binary else np.array(output["data"], dtype)
        results.append(flat.reshape(output["shape"]))
        at += size
    return list(zip(results[::2], results[1::2], strict=True))


def side_by_side(kinds):
    """One module that does what `module` does for each kind, since each served model takes a process."""
    functions, parameters, calls, types = [], [], [], []
    for n, (sizes, element) in enumerate(kinds):
        array, flags = f"tensor<{sizes}{element}>", f"tensor<{sizes}i1>"
        functions.append(module(sizes, element).decode().replace("@main", f"private @f{n}"))
        parameters.append(f"%x{n}: {array}, %y{n}: {array}, %first{n}: {flags}")
        types.append(f"{array}, {flags}")
        calls.append(f"%r{n}:2 = call @f{n}(%x{n}, %y{n}, %first{n}) : ({array}, {array}, {flags}) -> ({types[-1]})")
    results, types = ", ".join(f"%r{n}#0, %r{n}#1" for n in range(len(kinds))), ", ".join(types)
    main = [f"func.func @main({', '.join(parameters)}) -> ({types}) {{", *calls, f"return {results} : {types}", "}"]
    return "\n".join(main + functions)


def served():
    kinds = [(sizes, element) for element in SERVED for sizes in SHAPES]
    (FOLDER / "m").write_text(side_by_side(kinds))
    (FOLDER / "sitecustomize.py").write_text(PRELUDES[sys.argv[1]])
    command = [sys.executable, "-m", "callmodule", "serve", f"m={FOLDER / 'm'}", "--port", "0", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": str(FOLDER)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            address = re.search(r"http://(\S+)", server.stderr.readline())[1]
            while send(address, "/v2/health/ready")[0].status != 200:
                time.sleep(0.05)
            requests = [
                ([arguments(SHAPES[sizes][:2][at], dtypes.from_mlir(element)) for sizes, element in kinds], is_binary)
                for at in (0, -1)
                for is_binary in (True, False, True, False)
            ]
            with ThreadPoolExecutor(4) as pool:
                for (calls, _), answers in zip(requests, pool.map(lambda r: infer(address, *r), requests), strict=True):
                    for given, results in zip(calls, answers, strict=True):
                        check("served call", given, results)
        finally:
            server.kill()


for element in dtypes.NAMES:
    dtype = dtypes.from_mlir(element)
    for sizes, shapes in SHAPES.items():
        in_this_process(module(sizes, element), shapes, dtype)
served()
print(checked, "calls;", "with" if sys.modules["jax"] else "without", "jax")
