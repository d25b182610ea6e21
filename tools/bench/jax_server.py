"""The serving baseline: callmodule's own HTTP stack, calling `jax.jit(exported.call)` for each request.

Usage: jax_server.py MODEL PORT
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import uvicorn

from callmodule._core.signature import Spec
from callmodule._server import http
from callmodule._server.admission import Queue
from callmodule._server.metrics import Metrics
from callmodule._server.service import Service
from callmodule._server.settings import Settings

function = jax.jit(jax.export.deserialize(bytearray(Path(sys.argv[1]).read_bytes())).call)
# A thread for each client, so that one client's compile does not hold up the others.
pool = ThreadPoolExecutor(16)


async def infer(inputs):
    return [await asyncio.get_running_loop().run_in_executor(pool, lambda: np.asarray(function(*inputs)))]


model = SimpleNamespace(
    inputs=[Spec(name, ("b", "s"), np.dtype(np.int32)) for name in ("arg0", "arg1")],
    outputs=[Spec("result", ("b", 384), np.dtype(np.float32))],
)
version = SimpleNamespace(number=None, runner=model, scheduler=SimpleNamespace(infer=infer))
served = SimpleNamespace(name="m", queue=Queue(Settings()), versions=[version], version=lambda number: version)
uvicorn.run(
    http.create(Service({"m": served}, Settings(), Metrics())), port=int(sys.argv[2]), log_level="error", lifespan="off"
)
