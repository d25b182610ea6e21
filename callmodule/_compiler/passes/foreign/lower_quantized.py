import math
from typing import NamedTuple

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.foreign import quantization
from callmodule._compiler.passes.foreign.quantization import Quantization, dequantized, quantization_of, quantized
from callmodule._core.dtypes import DType
from callmodule._ir import array_ops as ops

_I8, _I32 = np.dtype(np.int8), np.dtype(np.int32)
_COMBINING = ("all_reduce", "reduce", "reduce_scatter", "reduce_window", "scatter", "select_and_scatter")
# They hand the stored integers on, and never look at what those stand for.
_CARRYING = (
    *("bitcast_convert", "custom_call", "get_dimension_size", "get_tuple_element", "infeed", "optimization_barrier"),
    *("composite", "outfeed", "recv", "return", "send", "tuple"),
)
# Each element of their result is one of an operand's.
_CHOOSING = (
    *("all_gather", "all_to_all", "broadcast", "broadcast_in_dim", "clamp", "concatenate", "dynamic_broadcast_in_dim"),
    *("dynamic_gather", "dynamic_pad", "dynamic_reshape", "dynamic_slice", "dynamic_update_slice", "gather", "maximum"),
    *("minimum", "pad", "real_dynamic_slice", "reshape", "reverse", "select", "set_dimension_size", "slice"),
    "transpose",
)


class _Site(NamedTuple):
    """An op, and how its values were quantized before they became plain integers."""

    op: ir.Op
    operands: list[Quantization | None]
    results: list[Quantization | None]
    combined: list[Quantization | None]
    """Of the arguments of its last region."""


class LowerQuantized(Pass):
    """Replaces quantized types, for each tensor or each axis, with their stored integers and the arithmetic on them.

    `main` then takes and gives those integers. An op dequantizes its operands and quantizes its results, as the
    specification says. One that only moves or picks elements works on the integers. So does a product or convolution of
    int8 whose int32 result has the product of their scales.
    """

    def run(self, module: ir.Module) -> None:
        every = ir.walk(module)
        sites = [site for site in map(_site, every) if any(site.operands + site.results)]
        for op in every:
            for value in (*op.results, *(argument for block in ir.blocks(op) for argument in block.arguments)):
                if quantization.is_quantized(value.type):
                    value.set_type(quantization.stored_type(value.type))
        for site in sites:
            with ir.before(site.op):
                _lower(site)
        for function in filter(ir.blocks, ir.functions(module).values()):
            ir.update_type(function)


def _site(op: ir.Op) -> _Site:
    combined = [argument for block in ir.blocks(op)[-1:] for argument in block.arguments]
    return _Site(op, *([quantization_of(value.type) for value in each] for each in (op.operands, op.results, combined)))


def _lower(site: _Site) -> None:
    op, name = site.op, site.op.name.partition(".")[2]
    if op.name == ir.CONSTANT:
        bits = ir.emit("constant", [], op.attributes["value"].type, value=op.attributes["value"])
        # The attribute of an unsigned constant may be signless.
        ir.replace(op, [bits if bits.type == op.result.type else ir.emit("bitcast_convert", [bits], op.result.type)])
    elif _only_carries(op) or (name in _CHOOSING and _are_alike(site)):
        return
    elif any(ir.shape_of(value.type) is None for value in (*op.operands, *op.results)):
        raise ir.ModuleError(f"{op.name} needs to know the rank of its quantized values", op.location)
    elif name in _COMBINING:
        _in_types_of_region(site)
    elif not (name in ir.PRODUCTS and _in_integers(site)):
        _in_floats(site)


def _only_carries(op: ir.Op) -> bool:
    """As calls, loops and a sort do. The ops in a region are lowered by themselves."""
    dialect, _, name = op.name.partition(".")
    return dialect not in ("stablehlo", "chlo") or name in _CARRYING or (len(op.regions) > 0 and name not in _COMBINING)


def _are_alike(site: _Site) -> bool:
    """Whether an integer means the same in all of them. The verifier has checked that an axis keeps its scales."""
    kinds = [how for how in site.operands + site.results if how]
    return (
        len({(how.stored, how.least, how.most, *sorted({*zip(how.scales, how.zeros, strict=True)})) for how in kinds})
        == 1
    )


def _with_dtype(value: ir.Value, dtype: DType) -> ir.Type:
    return ir.tensor_type(ir.shape_of(value.type), dtype)


def _in_floats(site: _Site) -> None:
    op = site.op
    real = quantization.dequantized_apart if ir.operation_name(op) in ir.ELEMENTWISE else dequantized
    operands = [real(value, how) if how else value for value, how in zip(op.operands, site.operands, strict=True)]
    types = [_with_dtype(v, how.expressed) if how else v.type for v, how in zip(op.results, site.results, strict=True)]
    if op.name in ("stablehlo.uniform_quantize", "stablehlo.uniform_dequantize"):
        results = [ir.cast(operands[0], types[0])]
    else:
        results = list(ir.rebuild(op, operands, types).results)
    ir.replace(op, [quantized(value, how) if how else value for value, how in zip(results, site.results, strict=True)])


def _in_types_of_region(site: _Site) -> None:
    """The region of a reduction or a scatter may be quantized otherwise than the values that it combines."""
    op, own = site.op, site.combined[: len(site.combined) // 2]
    wanted = {"stablehlo.scatter": [*own, None, *own], "stablehlo.select_and_scatter": [None, *own, *own]}
    operands = list(map(_requantized, op.operands, site.operands, wanted.get(op.name, own * len(op.operands))))
    made = own * len(op.results)
    types = [_with_dtype(v, how.stored) if how else v.type for v, how in zip(op.results, made, strict=False)]
    ir.replace(op, map(_requantized, ir.rebuild(op, operands, types).results, made, site.results))


def _requantized(value: ir.Value, old: Quantization | None, new: Quantization | None) -> ir.Value:
    if old is None or new is None or old == new:
        return value
    return quantized(ops.convert(dequantized(value, old), new.expressed), new)


def _in_integers(site: _Site) -> bool:
    """Rewrite a product whose stored result is a plain sum of products of integers. False for any other."""
    op, (left, right, *_), (result,) = site.op, site.operands, site.results
    if not (left and right and result) or (left.stored, right.stored, result.stored) != (_I8, _I8, _I32):
        return False
    summed, kept = _axes_of_weight(op)
    axis = None if right.axis is None else kept.get(right.axis, -1)
    if left.axis is not None or result.axis != axis or result.expressed != np.float32:
        return False
    if not np.allclose(np.multiply(left.scales, right.scales), result.scales, rtol=1e-6, atol=0):
        return False
    terms = math.prod(size if size >= 0 else math.inf for size in (op.operands[1].type.shape[at] for at in summed))
    fits = terms * left.reach * right.reach + max(map(abs, result.zeros)) < 2**31
    if fits and not any(right.zeros) and op.name != "stablehlo.dynamic_conv":
        total = _sum_of_bytes(op, left.zeros[0])
    else:
        dtype, (first, second, *rest) = _I32 if fits else np.dtype(np.int64), op.operands
        factors = [quantization.centered(first, left, dtype), quantization.centered(second, right, dtype)]
        total = ir.rebuild(op, [*factors, *rest], [_with_dtype(op.result, dtype)]).result
    if any(result.zeros):
        total = ops.apply("add", total, quantization.spread(result.zeros, total, result.axis))
    ir.replace(op, [ops.convert(quantization.saturated(total, result), result.stored)])
    return True


def _sum_of_bytes(op: ir.Op, zero: int) -> ir.Value:
    """The first operand's zero point is taken off afterwards, since XLA is several times faster on int8."""
    value, weight = op.operands
    if not zero:
        return ir.rebuild(op, [value, weight], op.results.types).result
    if op.name == "stablehlo.convolution":
        value = _take_padding(op, zero)
    total, (summed, kept) = ir.rebuild(op, [value, weight], op.results.types).result, _axes_of_weight(op)
    (sums,) = ir.reduce([ops.convert(weight, _I32)], [ir.scalar(0, _I32)], summed, ["add"])
    excess = ops.apply("multiply", sums, zero)
    return ops.apply("subtract", total, ops.spread(excess, total, [kept[at] for at in sorted(kept)]))


def _take_padding(op: ir.Op, fill: int) -> ir.Value:
    """A convolution's input with its padding and dilation, which are removed from the op."""
    value, window = op.operands[0], ir.window(op)
    edges, gaps = [(0, 0)] * value.type.rank, [0] * value.type.rank
    spatial = ir.convolution_numbers(op).input_spatial_dimensions
    for axis, edge, dilation in zip(spatial, window.padding, window.input_dilations, strict=True):
        edges[axis], gaps[axis] = edge, dilation - 1
    ir.drop_attributes(op, "padding", "lhs_dilation")
    return ops.pad(value, fill, edges, gaps)


def _axes_of_weight(op: ir.Op) -> tuple[list[int], dict[int, int]]:
    """Which axes of the second operand a product sums over, and the result's axis for each of the others."""
    rank = op.operands[1].type.rank
    if "dimension_numbers" in op.attributes:
        numbers = ir.convolution_numbers(op)
        kept = {numbers.kernel_output_feature_dimension: numbers.output_feature_dimension}
    else:
        _, batch, _, summed = ([], [], [], [0]) if op.name == "stablehlo.dot" else ir.dot_numbers(op)
        free = [axis for axis in range(rank) if axis not in batch + summed]
        kept = {axis: at for at, axis in (*enumerate(batch), *enumerate(free, op.result.type.rank - len(free)))}
    return [axis for axis in range(rank) if axis not in kept], kept
