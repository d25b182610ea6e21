"""Artifacts from old and new producers, with the results of their original functions."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, refused

import callmodule
from callmodule._ir import parsing
from callmodule._xla import mlir

CASES = Path(os.environ.get("CALLMODULE_TEST_CASES", DATA / "cases"))


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted(CASES.iterdir()), ids=lambda folder: folder.name)
@pytest.mark.parametrize("start", ["cold", "from the cache"])
def test_case(folder, start):
    case = json.loads((folder / "case.json").read_text())
    try:
        for _ in range(1 if start == "cold" else 2):
            model = callmodule.load(folder / case["artifact"])
            for call in case["calls"]:
                check(model, folder, case, call)
    except callmodule.CallModuleError as error:
        if ("jax-0.12.1" in folder.name or "orbax" in folder.name) and parsing.is_newer(
            "1.22.0", mlir.newest_version()
        ):
            assert "StableHLO 1.22.0" in str(error)
            pytest.skip("this jaxlib is too old to read the artifact")
        expected = [call["error"] for call in case["calls"][:1] if "error" in call]
        assert any(words in str(error) for words in [*case.get("may_refuse", ()), *expected])
    else:
        assert len(model.devices) == case.get("devices", 1)
        assert start == "cold" or model.stats.compiles == 0


def check(model, folder, case, call):
    inputs = [np.load(folder / name) for name in call["inputs"]]
    if "input_names" in case:
        inputs = [inputs[case["input_names"].index(spec.name)] for spec in model.inputs]
    if "error" in call:
        with refused(None) as caught:
            model.call_flat(*inputs)
        assert call["error"] in str(caught.value)
        return
    results = dict(zip((spec.name for spec in model.outputs), model.call_flat(*inputs), strict=True))
    for name, file in zip(case.get("output_names", results), call["outputs"], strict=True):
        np.testing.assert_allclose(results[name], np.load(folder / file), call["rtol"], call["atol"], strict=True)
