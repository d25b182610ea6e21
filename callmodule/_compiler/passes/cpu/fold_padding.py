import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.kernels import panels
from callmodule._compiler.passes import Pass


class FoldPadding(Pass):
    """Makes a `pad` before a float32 convolution or a pooling part of its window, so that the image is not copied.

    A window skips its padding, where zeros would make NaN of a weight that is not finite. So a convolution's weights
    must be in panels, which only finite ones are.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.convolution", "stablehlo.reduce_window"):
            if (pad := ir.producer_named(op.operands[0], "pad")) is None:
                continue
            rank, window = op.operands[0].type.rank, ir.window(op)
            if op.name == "stablehlo.convolution":
                axes = ir.convolution_numbers(op).input_spatial_dimensions
                identity = 0.0 if panels.are_behind(op.operands[1]) else None
            else:
                axes, identity = list(range(rank)), {"add": 0.0, "maximum": -np.inf}.get(ir.reducer_name(op))
                identity = identity if repr(ir.number_of(op.operands[1])) == repr(identity) else None
            edges = np.array([ir.integers(pad, f"edge_padding_{side}") for side in ("low", "high")], np.int64).T
            is_plain = window.is_plain and not any(ir.integers(pad, "interior_padding")) and (edges >= 0).all()
            is_on_window = not np.delete(edges, axes, 0).any() and ir.element_count(pad.operands[0].type)
            if identity is None or ir.number_of(pad.operands[1]) != identity or not (is_plain and is_on_window):
                ir.decline(op, "its padding is not what the window would add")
                continue
            op.operands[0] = pad.operands[0]
            op.attributes["padding"] = ir.dense(edges[axes] + np.array(window.padding, np.int64).reshape(-1, 2))
            ir.erase_unused(pad)
