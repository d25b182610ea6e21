import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops
from callmodule._ir import parsing

_PER_AXIS = {
    "stablehlo.pad": ("edge_padding_low", "edge_padding_high", "interior_padding"),
    "stablehlo.reduce_window": ("window_dimensions", "window_strides", "base_dilations", "window_dilations"),
    "stablehlo.slice": ("start_indices", "limit_indices", "strides"),
}
"""The ops whose attributes have an entry for each axis."""


class ChannelsLast(Pass):
    """Gives each static convolution an input and a result with the channels last, and keeps that layout between them.

    It moves the transposes that this takes through elementwise ops, pooling, padding, slices, concatenations and
    reductions, where they meet and cancel.
    """

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        if not ir.walk(main, "stablehlo.convolution"):
            ir.decline(main, "there is no convolution")
            return
        sinking, replaced = set[ir.Value](), []
        for op in ir.walk(main):
            if op.name == "stablehlo.convolution" and not _is_static(op):
                ir.decline(op, "it is not static")
            elif op.name == "stablehlo.convolution":
                with ir.before(op):
                    _replace(op, _convolve(op), output_order(op), sinking)
                replaced.append(op)
            elif _passes_transposes(op) and (moved := [v for v in op.operands if v in sinking]) and _is_static(op):
                with ir.before(op):
                    _sink(op, _inverse(ir.integers(ir.defining(moved[0]), "permutation")), sinking)
                replaced.append(op)
        # So that CSE removes the transposes that only these use. Later passes count a value's users.
        for op in reversed(replaced):
            op.erase()
        parsing.run_native(module, "cse")


def input_order(op: ir.Op) -> list[int]:
    """A convolution's input axes: the batch, the spatial ones, and the channels."""
    numbers = ir.convolution_numbers(op)
    return [numbers.input_batch_dimension, *numbers.input_spatial_dimensions, numbers.input_feature_dimension]


def output_order(op: ir.Op) -> list[int]:
    numbers = ir.convolution_numbers(op)
    return [numbers.output_batch_dimension, *numbers.output_spatial_dimensions, numbers.output_feature_dimension]


def _is_static(op: ir.Op) -> bool:
    return all(ir.element_count(value.type) is not None for value in (*op.operands, *op.results))


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _replace(op: ir.Op, new: ir.Value, order: list[int], sinking: set[ir.Value]) -> None:
    """`new` has the axes of the op's result in this order. The op is left for the caller to erase."""
    restored = ops.transpose(new, _inverse(order))
    op.result.replace_all_uses_with(restored)
    if restored != new:
        sinking.add(restored)


def _transposed(value: ir.Value, order: list[int]) -> ir.Value:
    """The transpose, folded into the op that made `value` where that is free. A scalar stays as it is."""
    if value.type.rank == 0:
        return value
    if (op := ir.producer_named(value, "transpose")) is not None:
        return ops.transpose(op.operands[0], [ir.integers(op, "permutation")[axis] for axis in order])
    if (op := ir.producer_named(value, "broadcast_in_dim")) is not None:
        source, along = op.operands[0], [order.index(axis) for axis in ir.integers(op, "broadcast_dimensions")]
        long = [axis for axis, size in enumerate(source.type.shape) if size != 1]
        squeezed = ops.reshape(source, [source.type.shape[axis] for axis in long])
        return ops.broadcast(squeezed, [along[axis] for axis in long], [value.type.shape[axis] for axis in order])
    return ops.transpose(value, order)


def _like(op: ir.Op, operands: list[ir.Value], shape: list[int]) -> ir.Op:
    """A copy of the op, with these operands and a result of this shape."""
    new = op.clone(ip=ir.mlir.InsertionPoint(op)).operation
    for index, operand in enumerate(operands):
        new.operands[index] = operand
    new.result.set_type(ir.tensor_type(tuple(shape), ir.dtype_of(op.result.type)))
    return new


def _convolve(op: ir.Op) -> ir.Value:
    image, rank = _transposed(op.operands[0], input_order(op)), op.result.type.rank
    new = _like(op, [image], [op.result.type.shape[axis] for axis in output_order(op)])
    spatial = list(range(1, rank - 1))
    new.attributes["dimension_numbers"] = ir.convolution_attribute(
        ir.convolution_numbers(op)._replace(
            input_batch_dimension=0,
            input_spatial_dimensions=spatial,
            input_feature_dimension=rank - 1,
            output_batch_dimension=0,
            output_spatial_dimensions=spatial,
            output_feature_dimension=rank - 1,
        )
    )
    return new.result


def _passes_transposes(op: ir.Op) -> bool:
    name = op.name.removeprefix("stablehlo.")
    is_known = (name in ir.ELEMENTWISE and name != "map") or name in ("concatenate", "reduce") or op.name in _PER_AXIS
    return is_known and len(op.results) == 1


def _sink(op: ir.Op, order: list[int], sinking: set[ir.Value]) -> None:
    """Apply the op to operands with their axes in this order."""
    operands, result_order = [_transposed(value, order) for value in op.operands], order
    if op.name == "stablehlo.reduce":
        reduced = ir.integers(op, "dimensions")
        staying = [axis for axis in order if axis not in reduced]
        result_order = [sorted(staying).index(axis) for axis in staying]
    new = _like(op, operands, [op.result.type.shape[axis] for axis in result_order])
    if op.name == "stablehlo.reduce":
        new.attributes["dimensions"] = ir.axes(sorted(map(order.index, reduced)))
    elif op.name == "stablehlo.concatenate":
        new.attributes["dimension"] = ir.i64(order.index(ir.integer(op, "dimension")))
    elif op.name == "stablehlo.reduce_window":
        new.attributes["padding"] = ir.dense(np.array(ir.window(op).padding, np.int64)[order])
    for name in _PER_AXIS.get(op.name, ()):
        if entries := ir.integers(op, name):
            new.attributes[name] = ir.axes(entries[axis] for axis in order)
    _replace(op, new.result, result_order, sinking)
