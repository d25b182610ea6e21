from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler import evaluating
from callmodule._compiler.analysis.fixed import FLOAT32, Fixed, is_float32
from callmodule._core.dtypes import Array
from callmodule._ir import array_ops as ops
from callmodule._ir import parsing

_STEPS = ("add", "subtract", "multiply", "divide")
_SCALINGS = ("stablehlo.multiply", "stablehlo.divide")
_LARGEST_SCALE = 2.0**40
"""With more, a term could overflow where the sum does not. Terms of both signs then give NaN."""
_LEAST_SCALE = 2.0**-60
"""With less, other than 0, a weight could underflow where the result does not."""


@dataclass(frozen=True)
class FoldScales:
    """Folds a batch norm, or any constant scale for each output channel, into the weight of the op before it.

    It follows the additions, subtractions, multiplications and divisions by constants that come after a float32
    convolution or product, and leaves one addition. This changes rounding, and where an overflow happens. A scale that
    is infinite, NaN, huge or tiny, as after a division by zero, is not folded.
    """

    name: ClassVar[str] = "fold-scales"

    def run(self, module: ir.Module) -> None:
        fixed, replaced = Fixed(), list[ir.Op]()
        for op in filter(is_float32, fixed.products(module, "convolution", "dot_general")):
            channels = _channel_axes(op)
            if channels is None or len(ir.users(op.operands[1])) > 1:
                ir.decline(op, "its weight has other users, or not one axis of output channels")
                continue
            steps = _steps(op.result, channels[1], fixed)
            if not any(step.name in _SCALINGS and not _is_by_one(step) for step in steps):
                ir.decline(op, "no constant scale follows it")
            elif not _is_moderate(op.result, steps, channels[1], fixed):
                ir.decline(op, "its scale is huge or tiny, or not known to be finite")
            else:
                _fold(op, steps, *channels, fixed)
                replaced += [op, *steps]
        # CSE removes only the end of a dead chain, and the rest would keep the old weight in memory.
        for op in reversed(replaced):
            op.erase()
        parsing.run_native(module, "cse")


def _channel_axes(op: ir.Op) -> tuple[int, int] | None:
    """The axis of the output channels in the weight, and in the result."""
    if op.name == "stablehlo.convolution":
        numbers = ir.convolution_numbers(op)
        return numbers.kernel_output_feature_dimension, numbers.output_feature_dimension
    dot = ir.dot_numbers(op)
    free = set(range(op.operands[1].type.rank)).difference(dot.rhs_batching_dimensions, dot.rhs_contracting_dimensions)
    return (free.pop(), op.result.type.rank - 1) if len(free) == 1 else None


def _is_by_one(step: ir.Op) -> bool:
    return any(ir.number_of(operand) == 1 for operand in step.operands)


def _steps(value: ir.Value, axis: int, fixed: Fixed) -> list[ir.Op]:
    """The chain of ops that each combine the one before with a constant for each channel."""
    steps: list[ir.Op] = []
    while len(users := ir.users(value)) == 1 and users[0].name.removeprefix("stablehlo.") in _STEPS:
        (step,), is_first = users, users[0].operands[0] == value
        if not is_first and step.name in ("stablehlo.subtract", "stablehlo.divide"):
            break
        if step.parent != ir.defining(value).parent or _source(step.operands[int(is_first)], axis, fixed) is None:
            break
        steps.append(step)
        value = step.result
    return steps


def _source(value: ir.Value, axis: int | None, fixed: Fixed) -> ir.Value | None:
    """The fixed value that `value` is a broadcast of, if it varies along `axis` alone."""
    while (op := ir.producer_named(value, "broadcast_in_dim", "dynamic_broadcast_in_dim")) is not None:
        mapping = ir.integers(op, "broadcast_dimensions")
        value, axis = op.operands[0], mapping.index(axis) if axis in mapping else None
    if value not in fixed:
        return None
    is_narrow = all(size == 1 for index, size in enumerate(value.type.shape) if index != axis)
    return value if is_narrow or ir.number_of(value) is not None else None


def _is_moderate(value: ir.Value, steps: list[ir.Op], axis: int, fixed: Fixed) -> bool:
    scale: Array = np.ones(1, np.float64)
    for step in steps:
        if step.name in _SCALINGS:
            source = _source(step.operands[int(step.operands[0] == value)], axis, fixed)
            assert source is not None
            number = ir.number_of(source)
            if (factor := evaluating.array_of(source, {}) if number is None else np.float32(number)) is None:
                return False
            with np.errstate(all="ignore"):
                scale = scale * factor.ravel() if step.name == "stablehlo.multiply" else scale / factor.ravel()
            if not ((scale == 0) | ((abs(scale) >= _LEAST_SCALE) & (abs(scale) <= _LARGEST_SCALE))).all():
                return False
        value = step.result
    return True


def _fold(op: ir.Op, steps: list[ir.Op], weight_axis: int, axis: int, fixed: Fixed) -> None:
    """The new ops go at the end of the chain, where all its constants have been computed."""
    weight, last = op.operands[1], steps[-1]
    count, value = weight.type.shape[weight_axis], op.result
    with ir.before(last):
        scale, shift = ir.splat(1, [count], FLOAT32), None
        for step in steps:
            source = _source(step.operands[int(step.operands[0] == value)], axis, fixed)
            assert source is not None
            name, vector, value = step.name.removeprefix("stablehlo."), _vector(source, count), step.result
            if name in ("multiply", "divide"):
                scale, shift = ops.apply(name, scale, vector), shift and ops.apply(name, shift, vector)
            else:
                shift = ops.apply(name, shift or ir.splat(0, [count], FLOAT32), vector)
        result = op.clone(ip=ir.mlir.InsertionPoint(last)).operation.result
        with ir.before(ir.defining(result)):
            scaled = ops.apply("multiply", weight, ops.broadcast(scale, [weight_axis], weight.type.shape))
        ir.defining(result).operands[1] = scaled
        if shift is not None:
            result = ops.apply("add", result, ops.broadcast_like(shift, [axis], result))
        last.result.replace_all_uses_with(ir.cast(result, last.result.type))


def _vector(source: ir.Value, count: int) -> ir.Value:
    if (number := ir.number_of(source)) is not None:
        return ir.splat(number, [count], FLOAT32)
    return ops.broadcast(ops.reshape(source, [ir.element_count(source.type) or 0]), [0], [count])
