import itertools
import math
from collections.abc import Iterator, Sequence

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops

_MOST_TAPS = 49
_IDENTITIES = {"maximum": -math.inf, "minimum": math.inf, "add": 0.0}


class UnrollWindows(Pass):
    """Turns pooling and depthwise convolutions into elementwise ops on strided slices, which XLA vectorizes.

    It takes static float32 and float64 windows of up to 49 elements, and convolutions that have their channels last.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.reduce_window", "stablehlo.convolution"):
            is_pooling = op.name == "stablehlo.reduce_window"
            if not _is_simple(op) or not (_suits_pooling(op) if is_pooling else _is_depthwise(op)):
                ir.decline(op, "it is not pooling or a depthwise convolution, with a small plain window")
                continue
            with ir.before(op):
                ir.replace(op, [ops.barrier(_pool(op) if is_pooling else _convolve(op))])


def _suits_pooling(op: ir.Op) -> bool:
    name = ir.reducer_name(op)
    return (
        name in _IDENTITIES
        and ir.number_of(op.operands[1]) == _IDENTITIES[name]
        and 1 < math.prod(ir.integers(op, "window_dimensions")) <= _MOST_TAPS
    )


def _is_depthwise(op: ir.Op) -> bool:
    *taps, inputs, outputs = op.operands[1].type.shape
    rank, spatial = len(taps), list(range(1, len(taps) + 1))
    channels_last = (0, rank + 1, spatial, rank, rank + 1, list(range(rank)), 0, rank + 1, spatial)
    return (
        ir.convolution_numbers(op) == channels_last
        and (inputs, outputs, ir.integer(op, "batch_group_count")) == (1, ir.integer(op, "feature_group_count"), 1)
        and 0 < math.prod(taps) <= _MOST_TAPS
        and not any(ir.integers(op, "window_reversal"))
    )


def _is_simple(op: ir.Op) -> bool:
    values = (*op.operands, *op.results)
    is_float = {str(value.type.element_type) for value in values} in ({"f32"}, {"f64"})
    return (
        len(op.results) == 1 and is_float and all(ir.element_count(v.type) for v in values) and ir.window(op).is_plain
    )


def _taps(
    value: ir.Value, padding: float, sizes: Sequence[int], window: ir.Window, shape: list[int]
) -> Iterator[ir.Value]:
    """For each place in the window, what every window has there."""
    padded = ops.barrier(ops.pad(value, padding, window.padding))
    for place in itertools.product(*map(range, sizes)):
        starts = [index * dilation for index, dilation in zip(place, window.window_dilations, strict=True)]
        yield ops.strided(padded, starts, shape, window.strides)


def _pool(op: ir.Op) -> ir.Value:
    name, sizes = ir.reducer_name(op), ir.integers(op, "window_dimensions")
    taps = _taps(op.operands[0], _IDENTITIES[name], sizes, ir.window(op), op.result.type.shape)
    return _sum(list(taps)) if name == "add" else ops.fold(name, taps)


def _convolve(op: ir.Op) -> ir.Value:
    (image, kernel), shape, spatial = op.operands, op.result.type.shape, ir.window(op)
    window = ir.Window(
        [1, *spatial.strides, 1], [(0, 0), *spatial.padding, (0, 0)], [], [1, *spatial.window_dilations, 1]
    )
    sizes, channels = [1, *kernel.type.shape[:-2], 1], shape[-1]
    # XLA would take a constant factor out of the sum, which can then overflow.
    rows, terms = ops.barrier(ops.reshape(kernel, [math.prod(sizes), channels])), []
    for index, tap in enumerate(_taps(image, 0, sizes, window, shape)):
        terms.append(ops.apply("multiply", tap, ops.broadcast_to(ops.item(rows, index), shape)))
    return _sum(terms)


def _sum(terms: Sequence[ir.Value]) -> ir.Value:
    """It starts from a zero that XLA cannot drop, so that terms of -0 give +0, as in the op that it replaces."""
    zero = ops.spread(ops.barrier(ir.scalar(0, ir.dtype_of(terms[0].type))), terms[0])
    return ops.fold("add", [zero, *terms])
