"""Convolutions and pooling, in one and two dimensions."""

import math
from collections.abc import Sequence

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32
from callmodule._compiler.kernels import calls, formulas, panels, views
from callmodule._compiler.kernels.calls import Argument, Call, Result
from callmodule._compiler.kernels.programs import Program
from callmodule._compiler.kernels.views import Unfit, View
from callmodule._compiler.passes.layouts import stored
from callmodule._compiler.passes.layouts.store_weight_layouts import store_kernel
from callmodule._ir import array_ops as ops

_LEAST_CHANNELS = 4
_MOST_POOLED = 1 << 12
"""The kernel adds the elements of a window's line one after another, so a longer line would lose digits."""
_LEAST_REDUCED = 1 << 12
_STILL = [1, 0, 1, 1, 1, 1, 1, 0]
"""The sweep of an axis that is not there."""
_POOLINGS = {("add", "0.0"): 0, ("maximum", "-inf"): 1}


def has_kernel(op: ir.Op) -> bool:
    """Whether a float32 convolution is of a kind that our kernels take."""
    return op.operands[1].type.rank in (3, 4) and ir.integer(op, "batch_group_count") == 1


def is_depthwise(op: ir.Op) -> bool:
    """Whether its groups are so small that each stays in its own lanes."""
    numbers, shape = ir.convolution_numbers(op), op.operands[1].type.shape
    inputs, groups = shape[numbers.kernel_input_feature_dimension], ir.integer(op, "feature_group_count")
    return (
        groups > 1 and shape[numbers.kernel_output_feature_dimension] == inputs * groups and not panels.WIDTH % inputs
    )


def matrix_count(op: ir.Op) -> int:
    """A convolution's weights are so many matrices of [taps * inputs, outputs]."""
    return 1 if is_depthwise(op) else ir.integer(op, "feature_group_count")


def _in_groups(view: View, groups: int) -> View:
    """Its last axis is split, and the groups come first."""
    *sizes, last = map(views.size_of, view.axes)
    order = views.dense(view.base, [*sizes, groups, last // groups]).grouped(
        [-2], *([at] for at in range(len(sizes))), [-1]
    )
    return views.through(order, view)


def _argument(view: View) -> Argument:
    """Of a view of [groups, rows, columns]. With one group there is no batch axis."""
    return Argument(view.base, view.offset, [views.stride_of(axis) for axis in view.axes[not view.axes[0] :]])


def _images(value: ir.Value, *groups: Sequence[int]) -> View:
    view = views.view_of(value).grouped(*groups)
    is_plain = max(map(len, view.axes)) <= 1 and views.is_adjacent(view.axes[-1])
    return view if is_plain else views.in_order(value, *groups)


def _sweeps(
    op: ir.Op, images: View, axes: Sequence[int], sizes: Sequence[int], steps: Sequence[int]
) -> dict[str, list[int]]:
    """As `windows.h` reads them. `axes` count among those that the op's window lists."""
    window, found = ir.window(op), [_STILL]
    for at, axis, size, count in zip(axes, images.axes[1:-1], sizes, steps, strict=True):
        moves = (window.strides[at], window.window_dilations[at], window.input_dilations[at], window.padding[at][0])
        found.append([views.size_of(axis), views.stride_of(axis), count, size, *moves])
    return {"down": found[-2], "across": found[-1]}


def _planned(op: ir.Op, kernel: str, sums: View, operands: Sequence[View], attributes: dict[str, list[int]]) -> Call:
    """`sums` is the op's result as [groups, pixels, channels]."""

    def call(program: Program, result: Result) -> Call:
        if result.reordering is None and max(map(len, result.view.axes)) > 1:
            result = Result(views.dense(result.view.base, sizes), result.view)
        arguments = list(map(_argument, [*operands, *program.inputs, result.view]))
        return Call(kernel, sizes[sizes[0] == 1 :], arguments, attributes | program.attributes, result.reordering)

    sizes = list(map(views.size_of, sums.axes))
    return calls.with_epilogue(op, sums.axes, call)


def _pad_image(op: ir.Op) -> None:
    """The kernels skip a window's padding, which is the same as zeros only for weights that are known to be finite."""
    window, numbers, (image, kernel) = ir.window(op), ir.convolution_numbers(op), op.operands
    sizes = zip(numbers.input_spatial_dimensions, numbers.kernel_spatial_dimensions, strict=True)
    if any(image.type.shape[own] < kernel.type.shape[other] for own, other in sizes):
        raise Unfit("its weights may not be finite, and XLA skips the padding of an image smaller than they are")
    rank = image.type.rank
    edges, gaps = [(0, 0)] * rank, [0] * rank
    for at, axis in enumerate(numbers.input_spatial_dimensions):
        edges[axis], gaps[axis] = window.padding[at], window.input_dilations[at] - 1
    op.operands[0] = ops.pad(op.operands[0], 0, edges, gaps)
    ir.drop_attributes(op, "padding", "lhs_dilation")


def convolution(op: ir.Op) -> Call:
    if not has_kernel(op):
        raise Unfit("it has batch groups, or neither one nor two spatial axes")
    if stored.is_marked(op.operands[1], "not-finite"):
        raise Unfit("it has a weight that is not finite")
    if any(ir.integers(op, "window_reversal")):
        store_kernel(op)
    if not panels.are_behind(op.operands[1]):
        _pad_image(op)
    numbers, (image, kernel), groups = ir.convolution_numbers(op), op.operands, matrix_count(op)
    taps, inputs = numbers.kernel_spatial_dimensions, numbers.kernel_input_feature_dimension
    axes = [numbers.input_batch_dimension, *numbers.input_spatial_dimensions, numbers.input_feature_dimension]
    images = _images(ops.convert(image, FLOAT32), *([at] for at in axes))
    matrix = [*taps, inputs], [numbers.kernel_output_feature_dimension]
    view = views.view_of(kernel).grouped(*matrix)
    weights = panels.operands(_in_groups(view if panels.are_behind(kernel) else _images(kernel, *matrix), groups))
    steps = [op.result.type.shape[at] for at in numbers.output_spatial_dimensions]
    attributes = _sweeps(op, images, range(len(taps)), [kernel.type.shape[at] for at in taps], steps)
    attributes |= {"channels": [kernel.type.shape[inputs]], **weights.attributes}
    pixels = [numbers.output_batch_dimension, *numbers.output_spatial_dimensions]
    sums = _in_groups(views.whole(op.result).grouped(pixels, [numbers.output_feature_dimension]), groups)
    window, each_pixel = ir.window(op), images.grouped(range(len(taps) + 1), [-1])
    is_pointwise = window.is_plain and not any(map(any, window.padding)) and set(window.strides) == {1}
    if (
        is_pointwise
        and not is_depthwise(op)
        and len(each_pixel.axes[0]) <= 1
        and all(kernel.type.shape[at] == 1 for at in taps)
    ):
        numbers_of_product = {"depth": attributes["channels"], **weights.attributes}
        return _planned(op, "product", sums, [_in_groups(each_pixel, groups), *weights.parts], numbers_of_product)
    operands = [_in_groups(images.grouped([0], [-1]), groups), *weights.parts]
    return _planned(op, "depthwise" if is_depthwise(op) else "convolution", sums, operands, attributes)


def _is_largest(op: ir.Op) -> int | None:
    """As the kernel's attribute. None if the op takes neither plain sums nor maxima."""
    return _POOLINGS.get((ir.reducer_name(op), str(formulas.number_in(op.operands[1]))))


def pooling(op: ir.Op) -> Call:
    is_largest = _is_largest(op)
    window, sizes, shape = ir.window(op), ir.integers(op, "window_dimensions"), op.result.type.shape
    if is_largest is None or set(window.input_dilations) != {1}:
        raise Unfit("it is no plain sum or maximum")
    moving = [at for at, size in enumerate(sizes) if (size, window.strides[at], window.padding[at]) != (1, 1, (0, 0))]
    if not 1 <= len(moving) <= 2 or moving[-1] - moving[0] > 1 or math.prod(shape[moving[-1] + 1 :]) < _LEAST_CHANNELS:
        raise Unfit("its window does not move along one or two axes that have channels after them")
    if max(sizes) > _MOST_POOLED or any(max(window.padding[at]) > sizes[at] // 2 + 1 for at in moving):
        raise Unfit("its window is too large, or cumulative")
    channels = range(moving[-1] + 1, len(shape))
    images = _images(op.operands[0], range(moving[0]), *([at] for at in moving), channels)
    attributes = _sweeps(op, images, moving, [sizes[at] for at in moving], [shape[at] for at in moving])
    sums = views.whole(op.result).grouped([], range(channels.start), channels)
    return _planned(op, "pooling", sums, [images.grouped([], [0], [-1])], attributes | {"largest": [is_largest]})


def global_pooling(op: ir.Op) -> Call:
    """A reduction, as one window over each image."""
    operand, reduced = op.operands[0], sorted(ir.integers(op, "dimensions"))
    is_largest = _is_largest(op)
    if is_largest is None or not 1 <= len(reduced) <= 2 or reduced[-1] - reduced[0] > 1:
        raise Unfit("it is no plain sum or maximum along one or two neighbouring axes")
    shape, first = operand.type.shape, reduced[0]
    images = views.view_of(operand).grouped(range(first), *([at] for at in reduced), range(reduced[-1] + 1, len(shape)))
    channels = images.axes[-1]
    if max(map(len, images.axes)) > 1 or not views.is_adjacent(channels) or views.size_of(channels) < panels.WIDTH:
        raise Unfit("its result is not applied to each element again, and it has too few channels to be pooling")
    source = ir.producer(images.base)
    is_fusible = source is not None and ir.operation_name(source) in ir.ELEMENTWISE and len(ir.users(images.base)) == 1
    if is_fusible or math.prod(shape) < _LEAST_REDUCED or max(shape[at] for at in reduced) > _MOST_POOLED:
        raise Unfit("it is small, too long for pooling, or fused with the op before it")
    sweeps = [
        [views.size_of(axis), views.stride_of(axis), 1, views.size_of(axis), 1, 1, 1, 0] for axis in images.axes[1:-1]
    ]
    down, across = [_STILL, *sweeps][-2:]
    sums = views.whole(op.result).grouped([], range(first), range(first, op.result.type.rank))
    attributes = {"down": down, "across": across, "largest": [is_largest]}
    return _planned(op, "pooling", sums, [images.grouped([], [0], [-1])], attributes)
