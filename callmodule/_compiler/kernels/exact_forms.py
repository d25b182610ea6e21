"""Finding the smallest form that holds every bit of a float32 weight."""

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.kernels import forms
from callmodule._compiler.kernels.forms import Floats, Form, Scaled
from callmodule._core import dtypes
from callmodule._core.dtypes import Array
from callmodule._ir import evaluating

_LEAST_GROUP = 16
"""For fewer terms, the scales would take as much room as the codes save."""
_SAMPLE = 64
"""Most weights are ruled out by so many of their elements."""


def smallest(matrices: ir.Value) -> Form:
    source = ir.looking_through(matrices, *forms.REARRANGING)
    if (product := ir.producer_named(source, "multiply")) is not None:
        return _scaled(matrices, product) or Floats("f32")
    return Floats(next((name for name in ("bf16", "f16") if _fits(source, name)), "f32"))


def _bits(array: Array) -> Array:
    return array.view(np.uint32)


def _survives(array: Array, element_type: str) -> bool:
    """Whether each float32 comes back from that type with all its bits."""

    def holds(part: Array) -> bool:
        if element_type == "bf16":
            return not np.bitwise_or.reduce(_bits(part), axis=None) & 0xFFFF
        return np.array_equal(_bits(part.astype(dtypes.from_mlir(element_type)).astype(np.float32)), _bits(part))

    with np.errstate(all="ignore"):
        return holds(array.flat[:: array.size // _SAMPLE + 1]) and holds(array)


def _fits(value: ir.Value, element_type: str) -> bool:
    """Only stored values are looked at. One that is computed may get other last bits from XLA than from NumPy."""
    op = ir.defining(ir.looking_through(value, *forms.REARRANGING))
    if op.name == "stablehlo.concatenate":
        return all(_fits(each, element_type) for each in op.operands)
    if op.name == "stablehlo.convert":
        narrow = op.operands[0].type.element_type
        return str(narrow) == element_type or (element_type == "bf16" and getattr(narrow, "width", 64) <= 8)
    array = evaluating.array_of(op.result, {}) if op.name == ir.CONSTANT or ir.weight_of(op) is not None else None
    return array is not None and _survives(array, element_type)


def _scaled(matrices: ir.Value, product: ir.Op) -> Scaled | None:
    seen: dict[ir.Value, Array | None] = {}
    for position, operand in enumerate(product.operands):
        if (steps := evaluating.array_of(operand, seen)) is None or not _survives(steps, "i16"):
            continue
        steps, scales = (evaluating.array_of(forms.factor(matrices, at), seen) for at in (position, 1 - position))
        if steps is None or scales is None or abs(steps).max() > 255:
            continue
        depth = steps.shape[-1]
        changes = (_bits(scales)[..., 1:] != _bits(scales)[..., :-1]).any(tuple(range(scales.ndim - 1)))
        group = int(np.gcd.reduce([depth, *np.flatnonzero(changes) + 1]))
        if group >= _LEAST_GROUP and np.ptp(steps.reshape(-1, group), axis=1).max() <= 255:
            return Scaled(position, group)
    return None
