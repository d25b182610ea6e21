"""Each pass keeps the values of its example. The lit suite checks the text."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pass_reference
import pytest
from helpers import ROOT, assert_close, refused, run_in_plain_jaxlib
from jax._src.lib import lapack

from callmodule._compiler.passes import catalog
from callmodule._compiler.passes.lift_weights import LiftWeights
from callmodule._compiler.passes.refine_shapes import RefineShapes
from callmodule._ir import parsing
from callmodule._xla import mlir

X, Y = np.float32([1, 2]), np.float32([3, 4.5])
W = np.float32([[1, 2], [3, 4]])
N = np.int32(2)
# The arguments before the pass, those after it, and the results. None where plain XLA cannot run the module.
CASES = {
    "validate": ([X], [X], [-X]),
    "inline-resources": (None, [X], [X + X]),
    "bind-platform": ([N, X], [X], [2, X]),
    "bind-dimensions": ([N, X], [X], [2]),
    "inline-calls": ([X], [X], [X]),
    "flatten-signature": (None, [X, N], [X, 2]),
    "forward-invariants": ([X, Y], [X, Y], [X + 3 * Y]),
    "fold-branches": ([X], [X], [-X]),
    "drop-assertions": ([X], [X], [-X]),
    "drop-shardings": ([X], [X], [-X]),
    "reset-boundary": ([X, Y], [X, Y], [X + Y]),
    "upgrade-kernels": (None, [np.float32([[4, 0], [2, 10]])], [[[2, 0], [1, 3]], 0]),
    "if-conversion": (None, [np.int32([0, 1, 2, -5])], [[10, -1, 2, -5]]),
    "lift-weights": ([X], [X, W.T], [X @ W.T]),
    "freeze-arguments": ([X, Y], [X], [X + Y]),
    "refine-shapes": ([X], [X], [-X]),
    "pad-convolutions": (*[[X.reshape(1, 2, 1), np.float32([1, 10, 100]).reshape(3, 1, 1)]] * 2, [[[[210], [21]]]]),
    "expose-checks": (None, [], [-X, -X]),
    "refuse-unsupported": ([X], [X], [X]),
}


def static(text):
    return mlir.refine(text.replace("?", "2").encode(), shardy=False) if "?" in text else text


@pytest.mark.parametrize("name", [name for name in catalog.PASSES if name != "isolate-assertions"])
def test_values_before_and_after(name):
    lapack._lapack.initialize()
    *arguments, expected = CASES[name]
    for text, given in zip((pass_reference.example(name)[1], pass_reference.rewritten(name)), arguments, strict=True):
        if given is not None:
            for result, wanted in zip(run_in_plain_jaxlib(static(text), *map(np.copy, given)), expected, strict=True):
                assert_close(result, wanted)


def test_isolated_assertions_give_the_verdicts_of_the_whole_module():
    """The pass leaves no result to compare."""
    for text in (pass_reference.example("isolate-assertions")[1], pass_reference.rewritten("isolate-assertions")):
        with parsing.opened(text.encode()) as module:
            RefineShapes(("tensor<8xf32>",)).run(module)
            assert "shape_assertion" not in str(module)
        with parsing.opened(text.encode()) as module, refused("n is 9"):
            RefineShapes(("tensor<9xf32>",)).run(module)


def test_the_recipe_computes_the_lifted_weights():
    with parsing.opened(pass_reference.example("lift-weights")[1].encode()) as module:
        lifted = LiftWeights(min_elements=4).run(module)
        assert_close(run_in_plain_jaxlib(lifted.recipe, *map(np.array, lifted.constants)), [W.T])


def test_the_pass_reference_is_current():
    assert (ROOT / "docs" / "passes.md").read_text() == pass_reference.reference(), "run tools/pass_reference.py"


def test_lit_suite():
    done = subprocess.run(
        [Path(sys.executable).with_name("lit"), "-v", ROOT / "lit"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("PASS: ") >= 25
