#!/usr/bin/env python3
"""Write tests/data/vN.bundle for the current version of the format. An existing one is never replaced.

It has every kind of record. tests/test_bundles.py has the function that it must compute.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import callmodule
from callmodule._formats.bundles.manifest import VERSION

TABLE = np.sin(np.arange(512, dtype=np.float32)).reshape(16, 32)
MATRIX = np.cos(np.arange(1024, dtype=np.float32)).reshape(32, 32)


def function(params, x, gain):
    y = x @ TABLE @ params["matrix"].T * gain
    return {"mean": y.mean(1), "sign": jax.lax.platform_dependent(cpu=lambda: jnp.int32(1), tpu=lambda: jnp.int32(-1))}


if __name__ == "__main__":
    path = Path(__file__).parents[1] / "tests" / "data" / f"v{VERSION}.bundle"
    if path.exists():
        raise SystemExit(f"{path.name} exists")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps this machine's paths out of the file.
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, s, 16", constraints=["s <= 100"]), np.float32)
    exported = jax.export.export(jax.jit(function), platforms=["cpu", "tpu"])({"matrix": MATRIX}, x, np.float32(1))
    options = {"buckets": {"b": [2], "s": "auto"}, "strict_numerics": True, "cache_dir": False}
    model = callmodule.load(exported.serialize(vjp_order=1), weights={"matrix": MATRIX}, **options).bind({"arg2": 3})
    model.warmup(s=4)
    model.save(path)
