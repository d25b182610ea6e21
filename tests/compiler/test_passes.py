"""Each pass keeps the values of its example. The lit suite checks the text."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pass_reference
import pytest
import scipy.special
from helpers import DATA, ROOT, assert_close, refused, run_in_plain_jaxlib
from jax._src.lib import lapack

import callmodule
from callmodule._compiler import pipeline
from callmodule._compiler.passes import catalog
from callmodule._compiler.passes.lift_weights import LiftWeights
from callmodule._compiler.passes.refine_shapes import RefineShapes
from callmodule._core import signature
from callmodule._ir import parsing
from callmodule._runtime import kernels
from callmodule._xla import mlir

X, Y = np.float32([1, 2]), np.float32([3, 4.5])
W = np.float32([[1, 2], [3, 4]])
N = np.int32(2)
ROW, IMAGE = np.ones((1, 128), np.float32), np.arange(6, dtype=np.float32).reshape(1, 2, 3)
WIDE = np.arange(32, dtype=np.float32).reshape(8, 4) / 32
# The arguments before the pass, those after it, and the results. None where plain XLA cannot run the module.
CASES = {
    "validate": ([X], [X], [-X]),
    "inline-resources": (None, [X], [X + X]),
    "choose-entry": (None, [X], [-X]),
    "drop-foreign-attributes": (None, [X], [-X]),
    "inline-globals": (None, [X], [X + Y]),
    "legalize-mhlo": (None, [X], [-X]),
    "legalize-shapes": (None, [X], [X + 1]),
    "lower-quantized": (None, [np.uint8([0, 255])], [[-64, 63.5]]),
    "declare-meshes": (None, [X], [-X]),
    "drop-marks": (None, [X], [-X]),
    "expand-deprecated": (None, [W], [[4, 6]]),
    "expand-ragged-dots": (None, [W, np.int32([1, 0])], [[[1, 2], [0, 0]]]),
    "expand-gemms": (None, [np.float32([[1, 0], [0, -1]]), W], [[[1, 2], [0, 0]]]),
    "expose-sizes": (None, [X, N], [X, [2]]),
    "hide-padding": (None, [X, np.int32(1), N], [[1]]),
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
    "mask-padding": ([X], [np.float32([1, 2, np.nan, 9]), np.int32([2])], [3]),
    "map-rows": (None, [np.stack([X, Y]), W], [[-X @ W, -Y @ W], [-W, -W]]),
    "slice-gathers": ([W], [W], [W[1]]),
    "round-products": ([X, Y], [X, Y], [X * Y + X]),
    "skip-results": (None, [X], [False, -X]),
    "freeze-arguments": ([X, Y], [X], [X + Y]),
    "pin-size-arithmetic": ([X], [X], [2 / 7]),
    "refine-shapes": ([X], [X], [-X]),
    "crop-first": (None, [IMAGE, np.ones((1, 3, 1), np.float32)], [[[[12], [0]]]]),
    "clamp-nested-starts": (None, [W.ravel(), np.int32(7)], [[4]]),
    "copy-shared-targets": (*[[X[None], N]] * 2, [[1, 1]]),
    "flatten-products": (*[[W[None], W]] * 2, [[W @ W]]),
    "pair-channels": (*[[np.float64([[X]]), np.float64([[Y]])]] * 2, [[[X * Y]]]),
    "guard-divisions": (None, [], [[3, -1]]),
    "order-scans": (None, [X], [[1, 3]]),
    "guard-reductions": (None, [ROW, np.float32(10)], [[138]]),
    "expose-checks": (None, [], [-X, -X]),
    "refuse-unsupported": ([X], [X], [X]),
    "channels-last": (*[[IMAGE, W[None]]] * 2, [-W.T @ IMAGE]),
    "mark-kernels": (*[[X.reshape(1, 2, 1)]] * 2, [[[[21]]]]),
    "merge-products": ([ROW], [ROW], [[[128, 256]], [[256, 128]]]),
    "store-lower-precision": ([ROW], [ROW], [[[128, 256]]]),
    "store-weight-layouts": ([ROW], [ROW], [[[128, 256]]]),
    "store-panels": ([ROW], [ROW], [[[128, 256]]]),
    "unroll-loops": ([X], [X], [-X]),
    "drop-identities": ([X, Y], [X, Y], [X]),
    "expand-batch-norms": (*[[W, X, Y]] * 2, [(W - Y) / np.sqrt(X + 0.5) * X + Y]),
    "fold-padding": ([X], [X], [[1, 3]]),
    "generalize-products": (*[[IMAGE.reshape(3, 1, 2), W]] * 2, [IMAGE.reshape(3, 1, 2) @ W]),
    "keep-tables": ([X], [X], [[np.cos(X)] * 3]),
    "recompose-erfc": ([X], [X], [scipy.special.erfc(X)]),
    "widen-products": ([ROW], [ROW], [[[128, 256]]]),
    "use-kernels": (*[[WIDE[:2], WIDE, WIDE[:, 0]]] * 2, [np.tanh(WIDE[:2] @ WIDE.T + WIDE[:, 0])]),
}


def static(text):
    return mlir.refine(text.replace("?", "2").encode(), shardy=False) if "?" in text and "bounds" not in text else text


@pytest.mark.parametrize(
    "name", [name for name in catalog.PASSES if name not in ("isolate-assertions", "pad-to-bounds")]
)
def test_values_before_and_after(name):
    lapack._lapack.initialize()
    kernels.register_own()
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


def test_padding_to_a_bound_keeps_the_true_size():
    """Plain XLA runs neither a bounded argument nor an unrefined one."""
    model = callmodule.load(pass_reference.rewritten("pad-to-bounds").encode())
    assert [model(np.ones(size)) for size in (0, 3, 4)] == [0, 3, 4]
    with refused("at most 4 long"):
        model(np.ones(5))


def test_the_recipe_computes_the_lifted_weights():
    with parsing.opened(pass_reference.example("lift-weights")[1].encode()) as module:
        lifted = LiftWeights(min_elements=4).run(module)
        assert_close(run_in_plain_jaxlib(lifted.recipes[0].module, *map(np.array, lifted.constants)), [W.T])


def test_the_pass_reference_is_current():
    assert (ROOT / "docs" / "passes.md").read_text() == pass_reference.reference(), "run tools/pass_reference.py"


@pytest.mark.slow
def test_lit_suite():
    done = subprocess.run(
        [Path(sys.executable).with_name("lit"), "-v", ROOT / "lit"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("PASS: ") >= 25


@pytest.mark.parametrize("case", ["jax-0.4.30-attention", "jax-0.5.3-conv", "wild-torch_mlir-mlp_dynamic"])
def test_the_module_is_valid_between_any_two_passes_of_the_pipeline(case, monkeypatch):
    run, seen = pipeline.run, []

    def verifying(passes, module):
        for each in passes:
            yield each
            parsing.verify(module)
            seen.append(each.name)

    monkeypatch.setattr(pipeline, "run", lambda passes, module: run(verifying(passes, module), module))
    (path,) = (DATA / "cases" / case).glob("model.*")
    model = callmodule.load(path, buckets="auto")
    model.warmup(dict.fromkeys(signature.dimensions(model.inputs), 12))
    order = ["validate", "inline-calls", "store-weight-layouts", "lift-weights", "channels-last", "guard-reductions"]
    assert [name for name in dict.fromkeys(seen) if name in order] == order
