"""TensorFlow's ops around a JAX function, against the results that TensorFlow gave. tools/make_tf_glue.py made both."""

import numpy as np
import pytest
from helpers import DATA, assert_close, cli, needs_stablehlo, normal, refused
from servers import serving

import callmodule

GLUE = DATA / "saved_models" / "glue"
RECORDED = dict(np.load(GLUE / "results.npz"))
pytestmark = needs_stablehlo("1.25.1")
FAMILIES = sorted({key.partition(".")[0] for key in RECORDED} - {"x"})


@pytest.mark.slow
@pytest.mark.parametrize("buckets", [None, "auto"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tensorflows_results(family, buckets):
    model, wrong = callmodule.load(GLUE, signature=family, buckets=buckets), []
    for index in range(3) if buckets is None else (2, 1):
        for key, result in model(x=RECORDED[f"x.{index}"]).items():
            expected = RECORDED[f"{family}.{index}.{key}"]
            is_alike = (result.shape, result.dtype) == (expected.shape, expected.dtype)
            wrong += [(index, key)] * (not is_alike or not np.allclose(result, expected, 1e-4, 1e-5, equal_nan=True))
    assert wrong == []


def test_a_refusal_lists_the_ops_of_every_function():
    with refused("need TensorFlow: MatrixDeterminant, RandomUniform"):
        callmodule.load(GLUE, signature="missing")


def test_an_assertion_on_sizes_is_kept():
    with refused("TensorFlow's assertion .* height must be >= target"):
        callmodule.load(GLUE, signature="images")(normal(1, 2, 6))


def test_padding_never_cuts():
    with refused("Pad takes no negative amount"):
        callmodule.load(GLUE, signature="shaping")(normal(1, 10, 6))


def test_a_default_stands_in_for_an_input(tmp_path):
    model, x = callmodule.load(GLUE, signature="default"), normal(1, 3, 6)
    model.save(tmp_path / "m")
    for each in (model, callmodule.load(GLUE, signature="default"), callmodule.load(tmp_path / "m")):
        assert_close(each(x)["00"], x * 6)
        assert_close(each(x=x, gain=-1)["00"], x * -2)
    assert "36" in cli("run", tmp_path / "m", [[[6] * 6]]).stdout
    with serving(tmp_path, {"m": None}) as server:
        request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1, 6], "data": [1] * 6}]}
        assert server.send("/v2/models/m/infer", request)[1]["outputs"][0]["data"] == [6] * 6
