"""Weights in the layout that the kernels read: [..., columns / 16, depth, 16], or as `forms.run_of` varies that.

The module computes the matrix back from its panels, so it keeps its meaning. A kernel takes the panels, and then
nothing uses those ops.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.kernels import forms, views
from callmodule._compiler.kernels.forms import Form, Scaled
from callmodule._compiler.kernels.views import Piece, Unfit, View
from callmodule._compiler.passes.layouts import stored
from callmodule._ir import array_ops as ops
from callmodule._ir.sized import sizes_of

WIDTH = 16
_FORM = "callmodule.form"
"""On the mark of a restored weight: the form's number, its group, and how many parts it has."""


def store(form: Form, matrices: ir.Value, layer: ir.Value | None = None) -> ir.Value:
    """Fixed matrices of [..., columns, depth], as they come back from their panels.

    With `layer`, it is only that entry of the first axis.
    """
    *_, columns, depth = matrices.type.shape
    parts, layers = _in_panels(form, matrices, WIDTH), [] if layer is None else [layer]
    restored = form.restored([forms.first(_by_columns(_entry(part, layer)), -2, columns) for part in parts], depth)
    marked = stored.mark("restored", restored, *parts, *layers)[0]
    group = form.group if isinstance(form, Scaled) else depth
    ir.defining(marked).attributes[_FORM] = ir.axes([form.number, group, len(parts)])
    return marked


def _in_panels(form: Form, matrices: ir.Value, width: int) -> list[ir.Value]:
    found = []
    for part in form.parts(matrices):
        part, run = forms.padded(part, -2, width), forms.run_of(part)
        *leading, columns, length = part.type.shape
        part = _swapped(part, [*leading, columns // width], width, length // run, run)
        found.append(ops.reshape(part, [*leading, columns // width, length // run, width * run]))
    return stored.mark("panels", *found)


def _by_columns(panels: ir.Value) -> ir.Value:
    (*leading, count, runs, _), run = panels.type.shape, forms.run_of(panels)
    return ops.reshape(_swapped(panels, [*leading, count], runs, WIDTH, run), [*leading, count * WIDTH, runs * run])


def _swapped(value: ir.Value, leading: Sequence[int], outer: int, inner: int, run: int) -> ir.Value:
    shape = [*leading, outer, inner, *[run] * (run > 1)]
    return ops.move_axis(ops.reshape(value, shape), len(leading), len(leading) + 1)


def _entry(stack: ir.Value, layer: ir.Value | None) -> ir.Value:
    if layer is None:
        return stack
    starts, shape = [layer, *[ir.scalar(0, ir.dtype_of(layer.type))] * (stack.type.rank - 1)], stack.type.shape[1:]
    return ops.reshape(ops.dynamic_slice(stack, starts, [1, *shape]), shape)


def rows(form: Form, table: ir.Value, indices: ir.Value, width: int) -> ir.Value:
    """Those of a fixed table that indices of [..., 1] name. The table is stored in panels of so many of its rows."""
    (count, depth), last, leading = table.type.shape, indices.type.rank - 1, sizes_of(indices)[:-1]
    row, found = ops.apply("clamp", 0, ops.as_index(indices), count - 1), []
    numbers = ir.gather_attribute(ir.GatherNumbers([last, last + 1], [0], [], [], [0, 2], last))
    for part in _in_panels(form, table, width):
        sizes = [part.type.shape[1], run := forms.run_of(part)]
        place = [ops.apply("divide", row, width), ops.apply("multiply", ops.apply("remainder", row, width), run)]
        type_ = ir.tensor_type((*(ir.shape_of(indices.type) or ())[:-1], *sizes), ir.dtype_of(part.type))
        attributes = {"dimension_numbers": numbers, "slice_sizes": ir.axes([1, *sizes])}
        runs = ir.emit("gather", [part, ops.concatenate(place, last)], type_, **attributes)
        found.append(ops.reshape(runs, [*leading, math.prod(sizes)]))
    return form.restored(found, depth)


class Operands(NamedTuple):
    parts: list[View]
    """The axes of each are the batch, the panels, and a panel's elements; or those of a plain matrix."""
    attributes: dict[str, list[int]]
    """For the kernel."""
    layer: ir.Value | None = None
    """Which entry of the first axis of the parts' bases."""


def are_behind(value: ir.Value) -> bool:
    """Whether a weight was stored in panels. A convolution's is then finite."""
    return stored.is_marked(ir.looking_through(value, "reshape", "transpose"), "restored")


def operands(weights: View) -> Operands:
    """For a view whose axes are the batch, the depth and the columns. One that is not in panels is read as it lies."""
    if (found := _in_storage(weights)) is not None:
        return found
    if str(weights.base.type.element_type) != "f32":
        raise Unfit("its integers are not a stored weight")
    return Operands([weights], {"form": [0]})


def _in_storage(weights: View) -> Operands | None:
    if weights.offset or not stored.is_marked(weights.base, "restored"):
        return None
    *_, columns, depth = weights.base.type.shape
    if weights.axes[1:] != views.dense(weights.base, [columns, depth]).axes[::-1]:
        return None
    mark, parts = ir.defining(weights.base), list[View]()
    number, group, count = ir.integers(mark, _FORM)
    layer = mark.operands[1 + count] if len(mark.operands) > 1 + count else None
    if any(piece.stride % (depth * columns) for piece in weights.axes[0]) or (layer is not None and layer.type.rank):
        return None
    for part in list(mark.operands)[1 : 1 + count]:
        if not stored.is_marked(part, "panels"):
            return None
        shape = [part.type.shape[-3], math.prod(part.type.shape[-2:])]
        batch = tuple(Piece(size, stride // (depth * columns) * math.prod(shape)) for size, stride in weights.axes[0])
        base = ir.defining(part).operands[len(parts)]
        parts.append(View(base, (batch, *views.dense(base, shape).axes)))
    attributes = {"form": [number], "group": [group]}
    if layer is not None:
        apart = [math.prod(part.base.type.shape[1:]) for part in parts]
        attributes["stack"] = [parts[0].base.type.shape[0], apart[0], apart[-1]]
    return Operands(parts, attributes, layer)
