from collections.abc import Sequence

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops

Edge = tuple[int, int]


class CropFirst(Pass):
    """Slices off what the negative padding of a static convolution, window or `pad` crops, so that none is left.

    Before jaxlib 0.12.1, XLA can read the cropped elements in place of the padding, or abort.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.convolution", "stablehlo.reduce_window", "stablehlo.pad"):
            amounts = [
                n for name in ("padding", "edge_padding_low", "edge_padding_high") for n in ir.integers(op, name)
            ]
            if min(amounts, default=0) >= 0:
                ir.decline(op, "it crops nothing")
            elif not (ir.element_count(op.operands[0].type) and ir.element_count(op.results[0].type)):
                ir.decline(op, "it is dynamic or empty")
            else:
                with ir.before(op):
                    (_crop_pad if op.name == "stablehlo.pad" else _crop_window)(op)


def _crop_pad(op: ir.Op) -> None:
    edges = list(zip(ir.integers(op, "edge_padding_low"), ir.integers(op, "edge_padding_high"), strict=True))
    steps = [gap + 1 for gap in ir.integers(op, "interior_padding")]
    op.operands[0], edges = _cropped(op.operands[0], edges, steps)
    op.attributes["edge_padding_low"], op.attributes["edge_padding_high"] = map(ir.axes, zip(*edges, strict=True))


def _crop_window(op: ir.Op) -> None:
    window, rank = ir.window(op), op.operands[0].type.rank
    is_convolution = op.name == "stablehlo.convolution"
    moving = ir.convolution_numbers(op).input_spatial_dimensions if is_convolution else list(range(rank))
    edges, steps = [(0, 0)] * rank, [1] * rank
    for axis, edge, step in zip(moving, window.padding, window.input_dilations, strict=True):
        edges[axis], steps[axis] = edge, step
    for index in range(len(op.results)):
        op.operands[index], left = _cropped(op.operands[index], edges, steps)
    op.attributes["padding"] = ir.dense(np.array([left[axis] for axis in moving], np.int64))


def _cropped(value: ir.Value, edges: Sequence[Edge], steps: Sequence[int]) -> tuple[ir.Value, list[Edge]]:
    """The elements that stay, and the padding that they then need. They lie `steps` apart."""
    starts, shape, left = [], [], []
    for size, (low, high), step in zip(value.type.shape, edges, steps, strict=True):
        before, after = (max(-(amount // step), 0) for amount in (low, high))
        kept = max(size - before - after, 0)
        starts.append(before if kept else 0)
        shape.append(kept)
        # A cut between two elements leaves part of their gap, which becomes padding.
        left.append((low + before * step, high + after * step) if kept else (low + (size - 1) * step + 1 + high, 0))
    return ops.strided(value, starts, shape), left
