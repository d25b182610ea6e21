"""For each op that can keep rows apart: when it does, and where the rows are in its results.

A rule is asked only if some operand has rows or counts them. It gives one fact for all the results, or raises Unproven.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.analysis.facts import ROWS, Fact, Rows, Unproven, counts_rows, is_free, require
from callmodule._compiler.analysis.folding import ELEMENTWISE, Elements
from callmodule._core.sizes import ONE, ZERO, Size, constant

AS_VALUE = "uses the size as a value"


class Site(NamedTuple):
    """An op, with what is known of its operands."""

    op: ir.Op
    facts: Sequence[Fact]
    elements: Callable[[ir.Value], Elements]

    def rows(self, *positions: int) -> Rows:
        """Require that these operands all have rows, on the same axis."""
        found = [self.facts[position] for position in positions]
        require(all(isinstance(fact, Rows) or is_free(fact) for fact in found), AS_VALUE)
        rows = [fact for fact in found if isinstance(fact, Rows)]
        require(rows and len(rows) == len(found) and len({fact.axis for fact in rows}) == 1)
        return rows[0]

    def free(self, *positions: int) -> None:
        for fact in (self.facts[position] for position in positions):
            require(is_free(fact), "mixes rows" if isinstance(fact, Rows) else AS_VALUE)

    def sizes(self, position: int) -> Elements:
        return self.elements(self.op.operands[position])

    def sizes_with(self, position: int, rows: Rows, expected: Size) -> None:
        """Require that a vector of sizes has `expected` for the axis of the rows, and counts them nowhere else."""
        sizes = self.sizes(position)
        require(sizes[rows.axis] == expected, "does not take the rows whole")
        require(not any(counts_rows(size) for axis, size in enumerate(sizes) if axis != rows.axis), AS_VALUE)

    def rank(self, position: int) -> int:
        return int(self.op.operands[position].type.rank)


def _elementwise(site: Site) -> Rows:
    scalars = [position for position in range(len(site.facts)) if site.rank(position) == 0]
    site.free(*scalars)
    return site.rows(*(position for position in range(len(site.facts)) if position not in scalars))


def _bitcast(site: Site) -> Rows:
    rows = site.rows(0)
    require(rows.axis < site.op.result.type.rank)
    return rows


def _row_axis(shape: Elements) -> Rows:
    """The one axis of a shape that is a multiple of the number of rows."""
    axes = [axis for axis, size in enumerate(shape) if counts_rows(size)]
    require(len(axes) == 1, "makes a shape without exactly one axis of rows")
    size = shape[axes[0]]
    if (linear := size.as_linear(ROWS)) is None or linear[1] != ZERO:
        raise Unproven("makes an axis that is not a multiple of the rows")
    return Rows(axes[0], size)


def _broadcast(site: Site) -> Rows:
    result, mapping = _row_axis(site.sizes(1)), ir.integers(site.op, "broadcast_dimensions")
    if is_free(site.facts[0]):
        require(result.axis not in mapping or site.op.operands[0].type.shape[mapping.index(result.axis)] == 1)
    else:
        rows = site.rows(0)
        require(Rows(mapping[rows.axis], rows.size) == result)
    return result


def _iota(site: Site) -> Rows:
    result = _row_axis(site.sizes(0))
    require(ir.integer(site.op, "iota_dimension") != result.axis, "uses a row's position as a value")
    return result


def _reshape(site: Site) -> Rows:
    """The rows stay apart if the axes before them, or the axes from them on, keep their number of elements."""
    rows, shape = site.rows(0), site.sizes(1)
    result, old = _row_axis(shape), site.op.operands[0].type.shape
    before, after = old[: rows.axis], old[rows.axis + 1 :]
    new_before, new_rest = (math.prod(part, start=ONE) for part in (shape[: result.axis], shape[result.axis :]))
    same_before = min(before, default=0) >= 0 and constant(math.prod(before)) == new_before
    same_after = min(after, default=1) > 0 and rows.size * constant(math.prod(after)) == new_rest
    require(same_before or same_after)
    return result


def _transpose(site: Site) -> Rows:
    rows = site.rows(0)
    return rows._replace(axis=ir.integers(site.op, "permutation").index(rows.axis))


def _along(attribute: str) -> Callable[[Site], Rows]:
    """For an op that works along the axes in `attribute`, on operands of one rank."""

    def rule(site: Site) -> Rows:
        rows, op = site.rows(*range(len(site.facts))), site.op
        is_list = attribute.endswith("s")
        axes = (
            ir.integers(op, attribute) if is_list else [ir.integer(op, attribute) if attribute in op.attributes else -1]
        )
        require(rows.axis not in [axis % site.rank(0) for axis in axes])
        return rows

    return rule


def _on_last_axes(site: Site, count: int = 1) -> Rows:
    rows = site.rows(0)
    site.free(*range(1, len(site.facts)))
    require(rows.axis < site.rank(0) - count)
    return rows


def _reduce(site: Site) -> Rows:
    count, axes = len(site.op.results), ir.integers(site.op, "dimensions")
    rows = site.rows(*range(count))
    site.free(*range(count, 2 * count))
    require(rows.axis not in axes)
    return rows._replace(axis=rows.axis - sum(axis < rows.axis for axis in axes))


def _reduce_window(site: Site) -> Rows:
    count, op = len(site.op.results), site.op
    rows = site.rows(*range(count))
    site.free(*range(count, len(site.facts)))
    if op.name == ir.CUSTOM_CALL:
        *windows, padding = (site.sizes(position) for position in range(2 * count, 2 * count + 5))
    else:
        names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
        windows = [tuple(map(constant, ir.integers(op, name))) for name in names if name in op.attributes]
        padding = tuple(map(constant, ir.integers(op, "padding"))) or (ZERO,) * 2 * site.rank(0)
    require(all(window[rows.axis] == ONE for window in windows))
    require(padding[2 * rows.axis] == padding[2 * rows.axis + 1] == ZERO)
    return rows


def _dot(site: Site) -> Rows:
    numbers = ir.dot_numbers(site.op)
    batch = [numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions]
    summed = [numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions]
    own = [[axis for axis in range(site.rank(side)) if axis not in batch[side] + summed[side]] for side in (0, 1)]
    if not any(map(is_free, site.facts)):
        left, right = site.rows(0), site.rows(1)
        require(left.axis in batch[0] and batch[1][batch[0].index(left.axis)] == right.axis)
        return left._replace(axis=batch[0].index(left.axis))
    side = int(is_free(site.facts[0]))
    rows = site.rows(side)
    require(rows.axis in own[side])
    return rows._replace(axis=len(batch[0]) + side * len(own[0]) + own[side].index(rows.axis))


def _convolution(site: Site) -> Rows:
    rows = site.rows(0)
    site.free(*range(1, len(site.facts)))
    numbers = ir.convolution_numbers(site.op)
    require(rows.axis == numbers.input_batch_dimension and ir.integer(site.op, "batch_group_count") == 1)
    return rows._replace(axis=numbers.output_batch_dimension)


def _slice(site: Site) -> Rows:
    rows = site.rows(0)
    for position, expected in ((1, ZERO), (2, rows.size), (3, ONE)):
        site.sizes_with(position, rows, expected)
    return rows


def _update_slice(site: Site) -> Rows:
    """Along the rows the update is as large as the operand, so it starts at 0 whatever its index is."""
    rows = site.rows(0, 1)
    require(rows == site.facts[1], "does not take the rows whole")
    site.free(*(2 + axis for axis in range(site.rank(0)) if axis != rows.axis))
    return rows


def _pad(site: Site) -> Rows:
    rows = site.rows(0)
    site.free(1)
    for position, name in enumerate(("edge_padding_low", "edge_padding_high", "interior_padding"), 2):
        if name in site.op.attributes:
            require(ir.integers(site.op, name)[rows.axis] == 0)
        else:
            site.sizes_with(position, rows, ZERO)
    return rows


def _gather(site: Site) -> Rows:
    numbers = ir.gather_numbers(site.op)
    offsets, paired = numbers.offset_dims, numbers.start_indices_batching_dims
    is_dynamic = len(site.facts) == 3
    if is_free(site.facts[1]):
        rows = site.rows(0)
        require(is_dynamic, "does not take the rows whole")
        site.sizes_with(2, rows, rows.size)
        dropped = numbers.collapsed_slice_dims + numbers.operand_batching_dims
        require(rows.axis not in dropped)
        return rows._replace(axis=offsets[rows.axis - sum(axis < rows.axis for axis in dropped)])
    rows, vector_axis = site.rows(1), numbers.index_vector_dim
    site.free(*range(2, len(site.facts)))
    if rows.axis in paired:
        require(site.rows(0).axis == numbers.operand_batching_dims[paired.index(rows.axis)])
    else:
        site.free(0)
    require(rows.axis != vector_axis)
    others = [axis for axis in range(site.op.result.type.rank) if axis not in offsets]
    return rows._replace(axis=others[rows.axis - (vector_axis < rows.axis)])


def _scatter(site: Site) -> Rows:
    count, numbers = len(site.op.results), ir.scatter_numbers(site.op)
    rows, updates = site.rows(*range(count)), site.rows(*range(count + 1, 2 * count + 1))
    windows, batching = numbers.update_window_dims, numbers.input_batching_dims
    require(rows.size == updates.size and rows.axis not in numbers.scattered_dims_to_operand_dims)
    if rows.axis in batching:
        indices, vector_axis = site.rows(count), numbers.index_vector_dim
        require(indices.axis == numbers.scatter_indices_batching_dims[batching.index(rows.axis)])
        others = [axis for axis in range(site.rank(count + 1)) if axis not in windows]
        require(updates.axis == others[indices.axis - (vector_axis < indices.axis)])
    else:
        site.free(count)
        dropped = numbers.inserted_window_dims + batching
        require(rows.axis not in dropped)
        require(updates.axis == windows[rows.axis - sum(axis < rows.axis for axis in dropped)])
    return rows


RULES: dict[str, Callable[[Site], Rows]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("top_k", "topk", "dynamic_top_k"), _on_last_axes),
    **dict.fromkeys(("reduce_window", "dynamic_reduce_window"), _reduce_window),
    **dict.fromkeys(("convolution", "dynamic_conv"), _convolution),
    **dict.fromkeys(("gather", "dynamic_gather"), _gather),
    **dict.fromkeys(("pad", "dynamic_pad"), _pad),
    "bitcast_convert": _bitcast,
    "cholesky": lambda site: _on_last_axes(site, 2),
    "concatenate": _along("dimension"),
    "dot": _on_last_axes,
    "dot_general": _dot,
    "dynamic_broadcast_in_dim": _broadcast,
    "dynamic_iota": _iota,
    "dynamic_reshape": _reshape,
    "dynamic_update_slice": _update_slice,
    "fft": lambda site: _on_last_axes(site, len(ir.integers(site.op, "fft_length"))),
    "real_dynamic_slice": _slice,
    "reduce": _reduce,
    "reverse": _along("dimensions"),
    "scatter": _scatter,
    "sort": _along("dimension"),
    "transpose": _transpose,
}
