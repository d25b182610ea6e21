"""The shapes of convolutions and pooling."""

from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.analysis.shapes import reducers
from callmodule._compiler.analysis.shapes.formulas import floor_divide
from callmodule._compiler.analysis.shapes.sites import Dims, Site
from callmodule._compiler.passes.layouts import stored
from callmodule._core.sizes import ONE, ZERO, Size, constant


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    window: Size
    stride: Size
    input_dilation: Size
    window_dilation: Size
    low: Size
    high: Size

    @property
    def reach(self) -> Size:
        return (self.window - ONE) * self.window_dilation + ONE

    def steps(self, size: Size) -> Size:
        padded = self.low + (size - ONE) * self.input_dilation + ONE + self.high
        return floor_divide(padded - self.reach, self.stride) + ONE

    def is_cumulative(self, size: Size) -> bool:
        """Whether the window has the size of the axis, and takes all before each element, all after it, or just all."""
        edges = ((size - ONE, ZERO), (ZERO, size - ONE), (ZERO, ZERO))
        return self[:4] == (size, ONE, ONE, ONE) and (self.low, self.high) in edges

    def sees_padding(self, size: Size) -> bool:
        """Whether the window of a real result can hold what pads a bucket."""
        if self.high != ZERO:
            return True
        return self.low == ZERO if self.is_cumulative(size) and self.window.variables else bool(self.low.variables)


def sweeps(site: Site) -> list[Sweep]:
    """For each spatial axis of a convolution, or for each axis of a pooling."""
    op = site.op
    if op.name == ir.CUSTOM_CALL:
        *columns, padding = (site.sizes(len(op.operands) - back) for back in (5, 4, 3, 2, 1))
        return list(map(Sweep, *columns, padding[::2], padding[1::2]))
    if "window_dimensions" in op.attributes:
        windows = tuple(map(constant, ir.integers(op, "window_dimensions")))
    else:
        windows = tuple(site.operands[1][axis] for axis in ir.convolution_numbers(op).kernel_spatial_dimensions)
    fixed = ir.window(op)
    columns = [
        tuple(map(constant, column)) for column in (fixed.strides, fixed.input_dilations, fixed.window_dilations)
    ]
    is_dynamic = op.name == "stablehlo.dynamic_conv"
    padding = site.sizes(2) if is_dynamic else tuple(constant(amount) for edge in fixed.padding for amount in edge)
    return list(map(Sweep, windows, *columns, padding[::2], padding[1::2]))


def _steps(site: Site, sweep: Sweep, size: Size) -> Size:
    # The formula for the steps does not hold for an empty input or window.
    site.findings.at_least(size, ONE)
    site.findings.at_least(sweep.window, ONE)
    if not (ir.operation_name(site.op).endswith("reduce_window") and sweep.is_cumulative(size)):
        site.keep_exact("has a window whose size or step varies", *sweep[:4])
    return sweep.steps(size)


def convolution(site: Site) -> Dims:
    numbers, (image, kernel, *_) = ir.convolution_numbers(site.op), site.operands
    groups, batch_groups = (constant(ir.integer(site.op, f"{kind}_group_count")) for kind in ("feature", "batch"))
    batch, features = image[numbers.input_batch_dimension], kernel[numbers.kernel_output_feature_dimension]
    summed = kernel[numbers.kernel_input_feature_dimension] * groups
    site.require(0, numbers.input_feature_dimension, summed)
    if groups != ONE or batch_groups != ONE:
        site.keep_exact("splits the axis into groups", summed, features, batch if batch_groups != ONE else ONE)
    if stored.is_marked(site.op.operands[1], "not-finite"):
        spatial = (image[axis] for axis in numbers.input_spatial_dimensions)
        site.keep_exact("has a weight that is not finite, which zeros would make NaN", *spatial)
    result = {
        numbers.output_batch_dimension: floor_divide(batch, batch_groups),
        numbers.output_feature_dimension: features,
    }
    axes = zip(sweeps(site), numbers.input_spatial_dimensions, numbers.output_spatial_dimensions, strict=True)
    result |= {target: _steps(site, sweep, image[source]) for sweep, source, target in axes}
    return tuple(result[axis] for axis in sorted(result))


def reduce_window(site: Site) -> Dims:
    shape, found = site.match_shapes(range(len(site.op.results))), sweeps(site)
    reducers.require_identity(site, *shape)
    for sweep, size in zip(found, shape, strict=True):
        if not reducers.is_plain(site.op) and sweep.sees_padding(size):
            site.keep_exact("has a reducer of its own, whose windows would reach the padding", size)
    return tuple(_steps(site, sweep, size) for sweep, size in zip(found, shape, strict=True))


def select_and_scatter(site: Site) -> Dims:
    shape, adds = site.operands[0], ir.reducer_name(site.op, region=1) == "add"
    for axis, (sweep, size) in enumerate(zip(sweeps(site), shape, strict=True)):
        site.require(1, axis, _steps(site, sweep, size))
        if sweep.high != ZERO or not adds:
            site.keep_exact("could select the padding", size)
    return shape
