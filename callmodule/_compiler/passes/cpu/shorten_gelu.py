from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import xxhash

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32
from callmodule._ir import array_ops as ops

_ERFC = {"c2f967b40f09e9ed", "b5f8e911c06c760a"}
"""The fingerprints of the ops that exports of JAX 0.10 and 0.12 have in place of a float32 `erfc`."""
_MOST_OPS = 200


@dataclass(frozen=True)
class ShortenGelu:
    """Computes an exact float32 GELU, `0.5 * x * erfc(-x / sqrt(2))`, with `1 - erf` in place of `erfc`.

    That takes a third of the arithmetic. The result is within `2e-7 * abs(x)`, so results that are tiny beside `x`
    lose their relative accuracy.
    """

    name: ClassVar[str] = "shorten-gelu"

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.negate"):
            if (found := _gelu(op)) is not None:
                argument, erfc = found
                with ir.before(ir.defining(erfc)):
                    erf = ir.create("chlo.erf", [argument], [argument.type]).result
                    erfc.replace_all_uses_with(ops.apply("subtract", ir.splat(1, erf.type.shape, FLOAT32), erf))


def _products(value: ir.Value, number: float | None) -> list[tuple[ir.Value, ir.Value]]:
    """Each product of `value` with that number, or with no number at all, and its other operand."""
    found = [
        (op.result, op.operands[int(op.operands[0] == value)])
        for op in ir.users(value)
        if op.name == "stablehlo.multiply"
    ]
    return [(product, other) for product, other in found if ir.number_of(other) == number]


def _gelu(negate: ir.Op) -> tuple[ir.Value, ir.Value] | None:
    """The argument and the result of the `erfc`, if this is the negation in a GELU."""
    if str(negate.result.type.element_type) != "f32" or ir.element_count(negate.result.type) is None:
        return None
    for argument, _ in _products(negate.result, float(np.float32(0.5**0.5))):
        for half, _ in _products(negate.operands[0], 0.5):
            for _, erfc in _products(half, None):
                if len(ir.users(erfc)) == 1 and _is_erfc(erfc, argument):
                    return argument, erfc
    return None


def _is_erfc(result: ir.Value, argument: ir.Value) -> bool:
    if (op := ir.producer(result)) is not None and op.name == "chlo.erfc":
        return op.operands[0] == argument
    return fingerprint(result, {argument: "x"}) in _ERFC


def fingerprint(value: ir.Value, known: dict[ir.Value, str]) -> str:
    """It names the ops and constants that compute `value` from those in `known`, which this adds to."""
    if value not in known:
        number, op = ir.number_of(value), ir.producer(value)
        if number is not None or op is None or len(known) > _MOST_OPS:
            return repr(number)
        known[value] = ""
        detail = ir.comparison(op) if op.name == "stablehlo.compare" else ""
        operands = [fingerprint(operand, known) for operand in op.operands]
        known[value] = xxhash.xxh3_64_hexdigest(repr([op.name, detail, operands]).encode())
    return known[value]
