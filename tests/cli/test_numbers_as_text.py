"""Numbers in a request's JSON and on the command line become the nearest value of their type, with their sign."""

import decimal
import json

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

from callmodule._cli import commands, inputs
from callmodule._core.signature import Spec
from callmodule._runtime.arguments import conform
from callmodule._server.inference import DATATYPES
from callmodule._server.transports import json_bodies
from callmodule.errors import ArgumentError

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32]


def from_request(texts, dtype, key="data"):
    entry = f'"name": "x", "datatype": "{DATATYPES[np.dtype(dtype)]}", "shape": [{len(texts)}]'
    return json_bodies.decode(f'{{"inputs": [{{{entry}, "{key}": [{", ".join(texts)}]}}]}}'.encode(), None)[0].inputs[
        "x"
    ]


def from_escaped_request(texts, dtype):
    return from_request(texts, dtype, key="d\\u0061ta")


def from_command_line(texts, dtype):
    spec = Spec("x", (len(texts),), np.dtype(dtype))
    return conform(inputs.gather([spec], [f"[{', '.join(texts)}]"])[0], spec)


READERS = [from_request, from_escaped_request, from_command_line]
every_reader = pytest.mark.parametrize("read", READERS)


@every_reader
@pytest.mark.parametrize("dtype", [*FLOATS, np.float64])
def test_a_zero_keeps_its_sign(read, dtype):
    texts = ["-0", "0", "-0.0", "-0e0", "0e-0", "1E-0", "-1e-999", "-0.5", "-Infinity", "-0"]
    assert read(texts, dtype).tobytes() == np.array(list(map(float, texts))).astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("read", "dtype"),
    [*((read, dtype) for read in READERS for dtype in FLOATS), (from_command_line, ml_dtypes.float8_e4m3fn)],
)
def test_a_number_near_a_tie_is_rounded_once(read, dtype):
    """Positive floats are in the order of their bits, and a tie goes to the even ones."""
    unsigned = f"u{np.dtype(dtype).itemsize}"
    largest = np.array(ml_dtypes.finfo(dtype).max, dtype).view(unsigned).item()
    bits = np.array([0, 1, largest - 1, *np.random.default_rng(0).integers(largest, size=200)], unsigned)
    texts, expected = [], []
    with decimal.localcontext(prec=300):
        for at, low, high in zip(bits, bits.view(dtype), (bits + 1).view(dtype), strict=True):
            tie = (decimal.Decimal(float(low)) + decimal.Decimal(float(high))) / 2
            for offset in map(decimal.Decimal, ("0", "1e-9", "-1e-9", "1e-30", "-1e-30")):
                texts += [f"{tie * (1 + offset):f}", f"{-tie * (1 + offset):e}"]
                nearest = high if offset > 0 or (offset == 0 and at % 2) else low
                expected += [nearest, -nearest]
    assert read(texts, dtype).tobytes() == np.array(expected, dtype).tobytes()


@every_reader
def test_large_integers(read):
    assert read([str(2**60 + 2**36 + 1), str(2**80 + 2**56 + 1)], np.float32).tolist() == [2**60 + 2**37, 2**80 + 2**57]
    for dtype in (np.int64, np.uint64, np.int8):
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        assert read([str(low), str(high), str(high - 1), "-0"], dtype).tolist() == [low, high, high - 1, 0]
        for wrong in (low - 1, high + 1, 1.5):
            with pytest.raises(ArgumentError):
                read([str(wrong), "1"], dtype)


@every_reader
@pytest.mark.parametrize("dtype", [*FLOATS, np.float64])
def test_a_number_never_becomes_an_infinity(read, dtype):
    for text in ("1e400", "-" + "9" * 400, *(["3.5e38"] if dtype != np.float64 else [])):
        with pytest.raises(ArgumentError, match="not fit"):
            read([text, "Infinity"], dtype)


@pytest.mark.parametrize("dtype", [*FLOATS, np.float64, np.int64, np.uint64])
def test_a_response_reads_back_bit_for_bit(dtype):
    array = np.frombuffer(np.random.default_rng(0).bytes(1 << 17), dtype)
    with np.errstate(invalid="ignore"):
        array = np.append(array[np.isfinite(array)], np.array([-0.0, 7.0385307e-26]).astype(dtype))
    text = b"".join(json_bodies.encode({}, {"y": array}, {None: False})[0])
    assert np.array(json.loads(text)["outputs"][0]["data"], dtype).tobytes() == array.tobytes()
    texts = json.loads(text, parse_float=str, parse_int=str)["outputs"][0]["data"]
    assert from_request(texts, dtype).tobytes() == array.tobytes()


def test_run_prints_integers_in_full_and_zeros_with_their_sign(tmp_path):
    types = "tensor<2xi64>, tensor<f32>, tensor<complex<f32>>"
    arguments = ", ".join(f"%{name}: {each}" for name, each in zip("abc", types.split(", "), strict=True))
    (tmp_path / "m.mlir").write_text(f"func.func @main({arguments}) -> ({types}) {{ return %a, %b, %c : {types} }}")
    words = ["run", str(tmp_path / "m.mlir"), f"[{2**53 + 1}, -1]", "-0", "-0"]
    assert f"max {2**53 + 1}" in CliRunner().invoke(commands, words).output
    outputs = json.loads(CliRunner().invoke(commands, [*words, "--json"]).output)["outputs"]
    assert [str(each["values"]) for each in outputs] == [f"[{2**53 + 1}, -1]", "-0.0", "(-0+0j)"]
