#!/usr/bin/env python3
"""Write tests/data/vN.bundle for the newest version of the format. An existing one is never replaced.

It must use what that version added. The bundles of the earlier versions have the other kinds of record.
"""

from pathlib import Path

import callmodule
from callmodule._formats.bundles.manifest import VERSION

DATA = Path(__file__).parents[1] / "tests" / "data"

if __name__ == "__main__":
    path = DATA / f"v{VERSION}.bundle"
    if path.exists():
        raise SystemExit(f"{path.name} exists")
    source, inputs = DATA / "cases/wild-torch_mlir-decoder/model.mlir", {"x": "b, s, 8", "past": "b, p, 8"}
    model = callmodule.load(source, inputs=inputs, buckets={"b": [4], "s": [8], "p": "auto"}, cache_dir=False)
    model.warmup(p=4)
    model.save(path)
