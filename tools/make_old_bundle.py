#!/usr/bin/env python3
"""Write tests/data/vN.bundle for the newest version of the format. An existing one is never replaced.

It must use what that version added. The bundles of the earlier versions have the other kinds of record.
"""

from pathlib import Path

import jax
import numpy as np

import callmodule
from callmodule._formats.bundles.manifest import VERSION

DATA = Path(__file__).parents[1] / "tests" / "data"

if __name__ == "__main__":
    path = DATA / f"v{VERSION}.bundle"
    if path.exists():
        raise SystemExit(f"{path.name} exists")
    jax.config.update("jax_traceback_in_locations_limit", 0)
    weight = np.arange(100 * 200, dtype=np.float32).reshape(100, 200) % 7 - 3
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 200"), np.float32)
    export = jax.export.export(jax.jit(lambda x: x @ jax.numpy.transpose(weight)), platforms=("cpu", "cuda"))(spec)
    model = callmodule.load(bytes(export.serialize()), cache_dir=False)
    model.warmup(b=2)
    model.save(path)
