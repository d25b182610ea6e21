"""Importing jax changes how jaxlib's arrays behave, so the differential test runs both with it and without."""

import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["with-jax", "without-jax"])
def test_every_dtype_and_rank_through_every_way_of_calling(mode, tmp_path):
    command = [sys.executable, ROOT / "tests" / "every_way.py", mode, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"2552 calls; {mode.replace('-', ' ')}\n"
