import functools
import math
from collections.abc import Callable, Sequence

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.foreign.bounded import varying_axes, with_padding, with_sizes
from callmodule._ir import array_ops as ops
from callmodule._ir import sized
from callmodule._ir.sized import Size, combine

# XLA gets these right, or refuses them.
_LEFT_TO_XLA = {
    *ir.ELEMENTWISE,
    *("batch_norm_grad", "batch_norm_inference", "batch_norm_training", "bitcast_convert", "broadcast"),
    *("broadcast_in_dim", "case", "concatenate", "custom_call", "dot", "dot_general", "dynamic_reshape"),
    *("get_dimension_size", "if", "optimization_barrier", "pad", "return", "reverse", "set_dimension_size"),
    *("sort", "transpose", "tuple", "while"),
}


class HidePadding(Pass):
    """Keeps what lies between a bounded size and its bound out of the results, where XLA does not.

    Indices are clamped to the true size, windows end there, and a sum counts its initial value once. With `strict`, an
    op that could still see the padding is an error.
    """

    strict: bool = False

    def run(self, module: ir.Module) -> None:
        _refuse_narrowed_loops(module)
        found = [op for op in ir.walk(module) if any(ir.bounds_of(value.type) for value in op.operands)]
        if not found:
            ir.decline(ir.main(module), "no op reads a bounded size")
        for op in found:
            name = op.name.partition(".")[2]
            if all(map(_has_greatest_shape, op.operands)):
                with ir.before(op):
                    _share_sizes(op, _linked_axes(op, name))
            if name in _RULES and all(map(_has_greatest_shape, (*op.operands, *op.results))):
                with ir.before(op):
                    _RULES[name](op)
            elif self.strict and name not in _LEFT_TO_XLA:
                raise _unsupported(op)


def _refuse_narrowed_loops(module: ir.Module) -> None:
    """If main's arguments need refinement, that makes a bounded value static for good where a loop starts it so."""
    if all(ir.element_count(type_) is not None for type_ in ir.body(ir.main(module)).arguments.types):
        return
    for loop in ir.walk(module, "stablehlo.while"):
        for start, type_ in zip(loop.operands, loop.results.types, strict=True):
            if ir.bounds_of(type_) and ir.element_count(start.type) is not None:
                raise _unsupported(loop)


def _unsupported(op: ir.Op) -> ir.ModuleError:
    return ir.ModuleError(f"this {op.name} cannot work on a bounded size; export it with static shapes", op.location)


def _has_greatest_shape(value: ir.Value) -> bool:
    """Others get theirs from refinement."""
    return ir.element_count(value.type) is not None or min(ir.bounds_of(value.type) or [-1]) >= 0


def _linked_axes(op: ir.Op, name: str) -> list[dict[int, int]]:
    """For each size that several operands give the result, the axis of each of those operands."""
    if name == "dot_general":
        return [dict(enumerate(pair)) for pair in zip(*ir.dot_numbers(op)[:2], strict=True)]
    if name not in (*ir.ELEMENTWISE, "concatenate", "reduce", "sort"):
        return []
    arrays = [position for position, value in enumerate(op.operands) if value.type.rank]
    joined = ir.integer(op, "dimension") if name == "concatenate" else None
    return [dict.fromkeys(arrays, axis) for axis in range(op.operands[arrays[0]].type.rank) if axis != joined]


def _share_sizes(op: ir.Op, links: list[dict[int, int]]) -> None:
    """To XLA, a static axis that meets a bounded one takes its size. Refinement would make both static."""
    for link in links:
        varying = [at for at, axis in link.items() if op.operands[at].type.shape[axis] < 0]
        for position in sorted(link.keys() - varying) if varying else ():
            value, size = op.operands[position], sized.size_of(op.operands[varying[0]], link[varying[0]])
            sizes = _varying(sized.sizes_of(value)) | {link[position]: size}
            op.operands[position] = with_sizes(with_padding(value), sizes)


def _sizes(values: Sequence[ir.Value]) -> list[Size]:
    """The true shape of arrays that have the same. One that is only declared to be bounded has all of its bound."""
    columns = zip(*map(sized.sizes_of, values), strict=True)
    return [functools.reduce(functools.partial(combine, "minimum"), column) for column in columns]


def _varying(sizes: Sequence[Size]) -> dict[int, Size]:
    return {axis: size for axis, size in enumerate(sizes) if not isinstance(size, int)}


def _on_padded(op: ir.Op, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """The results of the same op on static arrays."""
    types = [sized.type_of(ir.array_type(each).shape, ir.dtype_of(each)) for each in op.results.types]
    return list(ir.rebuild(op, list(map(with_padding, operands)), types).results)


def _finish(op: ir.Op, values: Sequence[ir.Value], sizes: Sequence[Size]) -> None:
    """Replace the op with static values that are cut to these sizes, along the axes that vary.

    To XLA, an axis that is as long as an operand's bound varies too, whatever the result's type says.
    """
    bounds = {ir.array_type(each.type).shape[at] for each in op.operands for at in varying_axes(each.type)} - {1}
    cut = []
    for value, type_ in zip(values, op.results.types, strict=True):
        whole = {axis for axis in _varying(sizes) if type_.shape[axis] in bounds}
        cut.append(ir.cast(with_sizes(value, {at: sizes[at] for at in sorted({*varying_axes(type_), *whole})}), type_))
    ir.replace(op, cut)


def _inside(starts: Sequence[ir.Value], sizes: Sequence[Size], part: Sequence[Size]) -> list[ir.Value]:
    """Where a part starts, once it is moved inside the true shape."""
    return [
        sized.as_scalar(combine("maximum", combine("minimum", ops.as_index(start), combine("subtract", size, own)), 0))
        for start, size, own in zip(starts, sizes, part, strict=True)
    ]


def _count_of_steps(extent: Size, stride: int) -> Size:
    return combine("divide", combine("maximum", combine("add", extent, stride - 1), 0), stride)


def _slice(op: ir.Op) -> None:
    lists = (ir.integers(op, name) for name in ("start_indices", "limit_indices", "strides"))
    counts = [
        _count_of_steps(combine("subtract", combine("minimum", size, limit), start), stride)
        for size, start, limit, stride in zip(sized.sizes_of(op.operands[0]), *lists, strict=True)
    ]
    _finish(op, _on_padded(op, list(op.operands)), counts)


def _dynamic_slice(op: ir.Op) -> None:
    value, *starts = op.operands
    sizes, part = sized.sizes_of(value), ir.integers(op, "slice_sizes")
    results = _on_padded(op, [value, *_inside(starts, sizes, part)])
    _finish(op, results, [combine("minimum", *pair) for pair in zip(sizes, part, strict=True)])


def _update_slice(op: ir.Op) -> None:
    value, update, *given = op.operands
    sizes, part = sized.sizes_of(value), sized.sizes_of(update)
    value, update, starts = with_padding(value), with_padding(update), _inside(given, sizes, part)
    shape, varying = value.type.shape, _varying(part)
    # The update's padding needs room past the end, or XLA would move the update back.
    value = ops.pad(value, 0, [(0, room * (axis in varying)) for axis, room in enumerate(update.type.shape)])
    update = ops.masked(update, varying, ops.dynamic_slice(value, starts, update.type.shape))
    _finish(op, [ops.strided(ops.update_slice(value, update, starts), [0] * len(shape), shape)], sizes)


def _gather(op: ir.Op) -> None:
    (value, indices), numbers, window = op.operands, ir.gather_numbers(op), ir.integers(op, "slice_sizes")
    sizes, batch = sized.sizes_of(value), sized.sizes_of(indices)
    for axis, paired in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        batch[paired] = combine("minimum", batch[paired], sizes[axis])
    indices = ops.as_index(with_padding(indices))
    lasts = [combine("subtract", sizes[axis], window[axis]) for axis in numbers.start_index_map]
    indices = ops.apply("minimum", indices, ops.per_index(lasts, indices, numbers.index_vector_dim))
    kept = [
        axis for axis in range(len(sizes)) if axis not in numbers.collapsed_slice_dims + numbers.operand_batching_dims
    ]
    shape = [size for axis, size in enumerate(batch) if axis != numbers.index_vector_dim]
    for at, axis in zip(numbers.offset_dims, kept, strict=True):
        shape.insert(at, combine("minimum", sizes[axis], window[axis]))
    ir.drop_attributes(op, *ir.INDEX_PROMISES)
    _finish(op, _on_padded(op, [value, indices]), shape)


def _scatter(op: ir.Op) -> None:
    count, numbers, operands = len(op.results), ir.scatter_numbers(op), list(op.operands)
    olds, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    sizes, given, indexed = _sizes(olds), _sizes(updates), numbers.scattered_dims_to_operand_dims
    window = [given[axis] for axis in numbers.update_window_dims]
    for axis in sorted(numbers.inserted_window_dims + numbers.input_batching_dims):
        window.insert(axis, 1)
    if not indexed or _varying(window).keys() & indexed:
        raise _unsupported(op)
    batch = sized.sizes_of(indices)
    spread = [size for axis, size in enumerate(given) if axis not in numbers.update_window_dims]
    for axis, size in zip([at for at in range(len(batch)) if at != numbers.index_vector_dim], spread, strict=True):
        batch[axis] = combine("minimum", batch[axis], size)
    # XLA drops an update that is not all inside the array, so one at -1 is dropped.
    indices = ops.as_index(with_padding(indices))
    lasts = [combine("subtract", sizes[axis], window[axis]) for axis in indexed]
    fits = ir.compare("LE", indices, ops.per_index(lasts, indices, numbers.index_vector_dim))
    indices = ops.apply("select", fits, indices, -1)
    ir.drop_attributes(op, *ir.INDEX_PROMISES)
    news = _on_padded(op, [*olds, ops.masked(indices, _varying(batch), sized.as_scalar(-1)), *updates])
    _finish(
        op, [ops.masked(new, _varying(window), with_padding(old)) for new, old in zip(news, olds, strict=True)], sizes
    )


def _reduce(op: ir.Op) -> None:
    """XLA fills the padding with the initial value, which a sum would count each time."""
    name, start = ir.reducer_name(op), op.operands[-1]
    if name not in ir.IDENTITIES or ir.is_number(start, ir.IDENTITIES[name]):
        return
    total = ir.rebuild(op, [op.operands[0], ir.scalar(ir.IDENTITIES[name], ir.dtype_of(start.type))], op.results.types)
    sizes, value = sized.sizes_of(total.result), with_padding(total.result)
    start = ops.broadcast_to(ops.convert(start, ir.dtype_of(value.type)), value.type.shape)
    _finish(op, [ops.apply(name, value, start)], sizes)


def _count_of_windows(op: ir.Op, sizes: Sequence[Size]) -> list[Size]:
    counts = []
    for size, length, stride, edges, gap, dilation in zip(
        sizes, ir.integers(op, "window_dimensions"), *ir.window(op), strict=True
    ):
        extent = combine("add", sized.dilated(size, gap), sum(edges) - (length - 1) * dilation)
        counts.append(_count_of_steps(extent, stride))
    return counts


def _reduce_window(op: ir.Op) -> None:
    values, starts = list(op.operands)[: len(op.results)], list(op.operands)[len(op.results) :]
    sizes = _sizes(values)
    values = [
        ops.masked(with_padding(value), _varying(sizes), start) for value, start in zip(values, starts, strict=True)
    ]
    _finish(op, _on_padded(op, [*values, *starts]), _count_of_windows(op, sizes))


def _select_and_scatter(op: ir.Op) -> None:
    """A window past the true size must add nothing, and one inside it must not reach the padding."""
    value, source, start = op.operands
    sizes, edges = sized.sizes_of(value), ir.window(op).padding
    if ir.reducer_name(op, 1) != "add" or any(edges[axis][1] > 0 for axis in _varying(sizes)):
        raise _unsupported(op)
    zero = ir.scalar(0, ir.dtype_of(source.type))
    source = ops.masked(with_padding(source), _varying(_count_of_windows(op, sizes)), zero)
    _finish(op, _on_padded(op, [value, source, start]), sizes)


def _reshape(op: ir.Op) -> None:
    """XLA would choose by itself which of the axes that it splits one into varies."""
    value, varying, shape = op.operands[0], varying_axes(op.result.type), op.result.type.shape
    if len(varying) == 1 and (others := math.prod(size for size in shape if size >= 0)):
        length = combine("divide", sized.fold("multiply", sized.sizes_of(value), 1), others)
        sizes = ops.vector([size if size >= 0 else length for size in shape])
        ir.replace(op, [ir.emit("dynamic_reshape", [value, sizes], op.result.type)])


def _convolution(op: ir.Op) -> None:
    """XLA would cut the bound into groups, and not the true size."""
    numbers, varying = ir.convolution_numbers(op), varying_axes(op.operands[0].type)
    grouped = {
        "feature_group_count": numbers.input_feature_dimension,
        "batch_group_count": numbers.input_batch_dimension,
    }
    if any(ir.integer(op, count) > 1 and axis in varying for count, axis in grouped.items()):
        raise _unsupported(op)


_RULES: dict[str, Callable[[ir.Op], None]] = {
    "convolution": _convolution,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "reshape": _reshape,
    "scatter": _scatter,
    "select_and_scatter": _select_and_scatter,
    "slice": _slice,
}
