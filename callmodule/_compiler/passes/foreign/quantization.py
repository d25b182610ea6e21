"""What a quantized type says, and the arithmetic that StableHLO's specification gives for it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from callmodule import _ir as ir
from callmodule._core import dtypes
from callmodule._core.dtypes import DType
from callmodule._ir import array_ops as ops

_UNIFORM = re.compile(
    r"!quant\.uniform<(?P<sign>[iu])(?P<bits>2|4|8|16|32)(?:<(?P<least>-?\d+):(?P<most>-?\d+)>)?"
    r":(?P<expressed>\w+)(?::(?P<axis>\d+))?, \{?(?P<pairs>[^{}<>]+)\}?>"
)
_I64, _F32, _F64 = map(np.dtype, ("int64", "float32", "float64"))


class Quantization(NamedTuple):
    """An integer stands for `(stored - zero) * scale`, with one pair for the tensor or for each place on `axis`."""

    stored: DType
    expressed: DType
    least: int
    most: int
    axis: int | None
    scales: tuple[float, ...]
    zeros: tuple[int, ...]

    @property
    def reach(self) -> int:
        """How far from its zero point a stored integer can be."""
        return max(abs(end - zero) for end in dtypes.integer_range(self.stored) for zero in self.zeros)


def is_quantized(type_: ir.Type) -> bool:
    return "!quant." in str(type_)


def quantization_of(type_: ir.Type) -> Quantization | None:
    if (found := _UNIFORM.search(str(type_))) is None:
        return None
    stored, expressed = dtypes.from_mlir(_stored_name(found)), dtypes.from_mlir(found["expressed"])
    least, most = map(int, found.group("least", "most")) if found["least"] else dtypes.integer_range(stored)
    pairs = [pair.strip().partition(":") for pair in found["pairs"].split(",")]
    scales, zeros = tuple(_float(scale) for scale, _, _ in pairs), tuple(int(zero or 0) for _, _, zero in pairs)
    return Quantization(stored, expressed, least, most, int(found["axis"]) if found["axis"] else None, scales, zeros)


def _stored_name(found: re.Match[str]) -> str:
    return f"{'ui' if found['sign'] == 'u' else 'i'}{found['bits']}"


def _float(text: str) -> float:
    """MLIR prints the bits of a number that has no short decimal form."""
    return float(np.uint64(int(text, 16)).view(_F64) if text.startswith("0x") else text)


def stored_type(type_: ir.Type) -> ir.Type:
    text = _UNIFORM.sub(_stored_name, str(type_))
    if "!quant." in text:
        raise ir.ModuleError(f"{type_} is not supported: it must be uniform for a tensor or an axis, in 2 to 32 bits")
    stored: ir.Type = ir.mlir.Type.parse(text)
    return stored


def spread(numbers: Sequence[float], like: ir.Value, axis: int | None = None) -> ir.Value:
    """One number for all of `like`, or one for each place on `axis`, in its dtype."""
    dtype = ir.dtype_of(like.type)
    with np.errstate(over="ignore"):
        array = np.array(numbers).astype(dtype)
    along = [] if axis is None else [axis]
    return ops.spread(ir.constant(array if along else array.reshape(())), like, along)


def centered(value: ir.Value, how: Quantization, dtype: DType) -> ir.Value:
    """The stored integers less their zero point, in a `dtype` that holds them."""
    value = ops.convert(value, dtype)
    return ops.apply("subtract", value, spread(how.zeros, value, how.axis)) if any(how.zeros) else value


def dequantized(value: ir.Value, how: Quantization) -> ir.Value:
    steps = ops.convert(centered(value, how, _F32 if how.reach <= 2**24 else _I64), how.expressed)
    return ops.apply("multiply", steps, spread(how.scales, steps, how.axis))


def dequantized_apart(value: ir.Value, how: Quantization) -> ir.Value:
    """`dequantized`, rounded before the next op reads it. Merged with that op, it would move the result's ties."""
    real = _rounded(dequantized(value, how))
    # This changes no value, and costs less than a barrier.
    return ops.apply("maximum", real, spread([-2 * how.reach * max(how.scales)], real))


def _rounded(value: ir.Value) -> ir.Value:
    """XLA computes bfloat16 in float32, and skips the rounding between two ops."""
    if str(value.type.element_type) != "bf16":
        return value
    exponent, mantissa = (ir.mlir.Attribute.parse(f"{bits} : i32") for bits in (8, 7))
    return ir.emit("reduce_precision", [value], value.type, exponent_bits=exponent, mantissa_bits=mantissa)


def quantized(value: ir.Value, how: Quantization) -> ir.Value:
    steps = _rounded(_in_steps(_rounded(value), how))
    if any(how.zeros):
        steps = _rounded(ops.apply("add", steps, spread(how.zeros, steps, how.axis)))
    return ops.convert(ops.apply("round_nearest_even", saturated(steps, how)), how.stored)


def saturated(value: ir.Value, how: Quantization) -> ir.Value:
    return ops.apply("clamp", spread([how.least], value), value, spread([how.most], value))


def _in_steps(value: ir.Value, how: Quantization) -> ir.Value:
    """The value over its scale. XLA would multiply by a rounded reciprocal, which moves ties."""
    if how.expressed == _F64:
        return ops.apply("divide", ops.barrier(value), ops.barrier(spread(how.scales, value, how.axis)))
    # No quotient of narrower floats is so near a tie that float64's error moves it. A barrier would do too, but
    # weights that are quantized in the module could then not be computed once.
    wide, scales = ops.convert(value, _F64), np.array(how.scales).astype(how.expressed).astype(_F64).tolist()
    return ops.convert(ops.apply("divide", wide, spread(scales, wide, how.axis)), how.expressed)
