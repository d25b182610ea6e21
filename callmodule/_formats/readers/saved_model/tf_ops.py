"""The plain TensorFlow ops that may stand around a module, as StableHLO."""

import numpy as np

from callmodule import _ir as ir
from callmodule._core import dims, dtypes
from callmodule._core.dims import Dim
from callmodule._formats.protos import Message
from callmodule._formats.readers.saved_model import schema
from callmodule.errors import CallModuleError

IDENTITIES = ("Identity", "IdentityN", "PreventGradient", "StopGradient", "Snapshot", "XlaSharding", "NoOp")
_UNARY = {"Exp": "exponential", "Log": "log", "Neg": "negate", "Sigmoid": "logistic", "Sqrt": "sqrt", "Tanh": "tanh"}
_BINARY = {"Add": "add", "AddV2": "add", "Sub": "subtract", "Mul": "multiply", "RealDiv": "divide"}
_BINARY |= {"Maximum": "maximum", "Minimum": "minimum"}
SUPPORTED = ("Cast", "Const", "Relu", "Softmax", *_UNARY, *_BINARY)


def translate(node: Message, operands: list[ir.Value]) -> ir.Value:
    """The result of one of the SUPPORTED ops."""
    if node.op == "Const":
        return ir.constant(schema.tensor(schema.attribute(node, "value").tensor))
    if any(ir.shape_of(operand.type) is None for operand in operands):
        raise CallModuleError(f"the TensorFlow op {node.op} ({node.name}) needs operands of known rank")
    if node.op in _BINARY:
        return _binary(_BINARY[node.op], *operands)
    (operand,) = operands
    if node.op == "Cast":
        if schema.attribute(node, "Truncate").b:
            raise CallModuleError(f"the TensorFlow op Cast ({node.name}) is not supported with Truncate=True")
        return ir.cast(
            operand, ir.tensor_type(ir.shape_of(operand.type), schema.dtype(schema.attribute(node, "DstT").type))
        )
    if node.op == "Relu":
        return _binary("maximum", operand, ir.scalar(0, ir.dtype_of(operand.type)))
    return _softmax(operand) if node.op == "Softmax" else ir.emit(_UNARY[node.op], [operand], operand.type)


def _binary(name: str, left: ir.Value, right: ir.Value) -> ir.Value:
    """With NumPy's broadcasting."""
    rank = max(left.type.rank, right.type.rank)
    shape: list[Dim] = []
    sizes = []
    for axis in range(-rank, 0):
        known = [(v.type.shape[axis], v) for v in (left, right) if -axis <= v.type.rank and v.type.shape[axis] != 1]
        static = max((size for size, _ in known), default=1)
        shape.append(static if static >= 0 else dims.UNKNOWN)
        if static >= 0:
            sizes.append(ir.scalar(static, np.dtype(np.int32)))
        else:
            first, last = (ir.dimension_size(value, axis + value.type.rank) for _, value in (known[0], known[-1]))
            is_one = ir.compare("EQ", first, ir.scalar(1, np.dtype(np.int32)))
            sizes.append(first if len(known) == 1 else ir.emit("select", [is_one, last, first], first.type))
    result = ir.tensor_type(tuple(shape), ir.dtype_of(left.type))
    operands = [_broadcast(value, range(rank - value.type.rank, rank), sizes, result) for value in (left, right)]
    return ir.emit(name, operands, result)


def _broadcast(value: ir.Value, axes: range, sizes: list[ir.Value], result: ir.Type) -> ir.Value:
    if not sizes:
        return value
    i32, mapping = np.dtype(np.int32), ir.axes(axes)
    if result.has_static_shape and value.type.has_static_shape:
        return ir.emit("broadcast_in_dim", [value], result, broadcast_dimensions=mapping)
    pieces = [ir.emit("reshape", [size], ir.tensor_type((1,), i32)) for size in sizes]
    shape = ir.emit(
        "concatenate", pieces, ir.tensor_type((len(sizes),), i32), dimension=ir.mlir.Attribute.parse("0 : i64")
    )
    return ir.emit("dynamic_broadcast_in_dim", [value, shape], result, broadcast_dimensions=mapping)


def _softmax(logits: ir.Value) -> ir.Value:
    shape, dtype = ir.shape_of(logits.type) or (), ir.dtype_of(logits.type)
    # TensorFlow also sums narrow floats in float32.
    wide = ir.cast(logits, ir.tensor_type(shape, dtype if dtypes.bits(dtype) >= 32 else np.dtype(np.float32)))
    sizes = [ir.dimension_size(wide, axis) for axis in range(len(shape))]

    def over_last_axis(name: str, value: ir.Value, identity: float) -> ir.Value:
        (reduced,) = ir.reduce([value], [ir.scalar(identity, ir.dtype_of(value.type))], [len(shape) - 1], [name])
        return _broadcast(reduced, range(len(shape) - 1), sizes, wide.type)

    shifted = ir.emit("subtract", [wide, over_last_axis("maximum", wide, -np.inf)], wide.type)
    powers = ir.emit("exponential", [shifted], wide.type)
    return ir.cast(ir.emit("divide", [powers, over_last_axis("add", powers, 0)], wide.type), logits.type)
