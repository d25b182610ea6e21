"""Numbers and lists of them on the command line. What they mean depends on the input that they are for."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from callmodule._core import decimals, dtypes
from callmodule._core.signature import Spec
from callmodule.errors import ArgumentError

_NOT_JSON = re.compile(r"\b(True|False|nan|inf)\b|(?<![0-9])\.(?=[0-9])|\.(?![0-9])")


@dataclass(frozen=True)
class Literal:
    text: str
    """In JSON."""

    @classmethod
    def parse(cls, word: str) -> "Literal | None":
        text = _NOT_JSON.sub(_as_json, word)
        try:
            return cls(text) if isinstance(json.loads(text), int | float | list) else None
        except (ValueError, RecursionError):
            return None

    def for_input(self, spec: Spec) -> Any:
        """For a float input, the numbers keep the sign of `-0`, and will round to the values nearest to their text."""
        as_written = json.loads(self.text, parse_int=str.encode, parse_float=str.encode, parse_constant=str.encode)
        nested = np.array(as_written, object)
        texts = nested.reshape(-1).tolist()
        if spec.dtype == np.uint64 and not re.search('[A-Za-z."]', self.text):
            # Left to itself, NumPy takes floats for a list with both small numbers and ones past int64.
            with contextlib.suppress(OverflowError, TypeError, ValueError):
                return np.array(json.loads(self.text), np.uint64)
        if not (dtypes.is_float(spec.dtype) or spec.dtype.kind == "c") or set(map(type, texts)) != {bytes}:
            return json.loads(self.text)
        doubles = np.array(list(map(float, texts)))
        if np.count_nonzero(np.isinf(doubles)) > self.text.count("Infinity"):
            raise ArgumentError(f"{spec.name} has a number that does not fit any float")
        real = np.empty(0, spec.dtype).real.dtype
        return decimals.safe_to_round(doubles, real, lambda: texts).reshape(nested.shape).tolist()


def _as_json(found: re.Match[str]) -> str:
    if found[0] == ".":
        return "0." if found.string[found.end() :][:1].isdigit() else ".0"
    return {"True": "true", "False": "false", "nan": "NaN", "inf": "Infinity"}[found[0]]
