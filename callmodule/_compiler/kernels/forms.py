"""The types in which a weight can be stored. `weights.h` reads them.

A form turns matrices of [..., columns, depth] into parts of [..., columns, length], and back.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32
from callmodule._core import dtypes
from callmodule._ir import array_ops as ops
from callmodule._ir.sized import sizes_of

BLOCK = 32
"""So many terms of a sum share a scale, in int8 and int4."""
REARRANGING = ("reshape", "reverse", "slice", "transpose")
_UINT8 = np.dtype(np.uint8)


class Floats(NamedTuple):
    element_type: str
    rounds_rows: bool = False
    """Whether the other operand may be rounded to bfloat16 too."""

    @property
    def number(self) -> int:
        return 1 + self.rounds_rows

    def parts(self, matrices: ir.Value) -> list[ir.Value]:
        return [ops.convert(matrices, dtypes.from_mlir(self.element_type))]

    def restored(self, parts: Sequence[ir.Value], depth: int) -> ir.Value:
        return ops.convert(parts[0], FLOAT32)


class Scaled(NamedTuple):
    """For what the module computes as whole numbers times scales. It loses nothing."""

    position: int
    """Of the whole numbers, in that product."""
    group: int
    """So many terms in a row have one scale."""
    number: int = 3

    def parts(self, matrices: ir.Value) -> list[ir.Value]:
        steps, scales = (_split(factor(matrices, at), self.group) for at in (self.position, 1 - self.position))
        # The largest number of a group gets the code 127.
        zeros = ops.apply("subtract", 127 + 256, _largest(ops.apply("add", steps, 256)))
        codes = ops.convert(ops.apply("add", steps, _over(zeros, steps)), np.dtype(np.int8))
        pairs = ops.concatenate([_split(zeros, 1), ops.columns(scales, 0, 1)], scales.type.rank - 1)
        return [_joined(codes), _joined(pairs)]

    def restored(self, parts: Sequence[ir.Value], depth: int) -> ir.Value:
        codes, pairs = _split(ops.convert(parts[0], FLOAT32), self.group), _split(parts[1], 2)
        zeros, scales = (_over(_joined(ops.columns(pairs, at, 1)), codes) for at in (0, 1))
        return _joined(ops.apply("multiply", ops.apply("subtract", codes, zeros), scales))


class Blocks(NamedTuple):
    """Codes plus half their range, with a bfloat16 scale for each block. `blocks.h` has the layout."""

    bits: Literal[4, 8]

    @property
    def number(self) -> int:
        return 4 if self.bits == 8 else 5

    def parts(self, matrices: ir.Value) -> list[ir.Value]:
        blocks = _split(padded(matrices, -1, BLOCK), BLOCK)
        scales = ops.convert((_int8_scales if self.bits == 8 else _int4_scales)(blocks), dtypes.from_mlir("bf16"))
        steps = ops.apply("divide", blocks, _over(ops.convert(scales, FLOAT32), blocks))
        codes = ops.apply("add", ops.apply("round_nearest_even", steps), 2 ** (self.bits - 1))
        if self.bits == 4:
            top = ops.full_like(codes, 15)
            codes = ops.apply("select", ir.compare("GT", codes, top), top, codes)
            codes = _split(_joined(codes), 8)
            codes = ops.apply("add", ops.columns(codes, 0, 4), ops.apply("multiply", ops.columns(codes, 4, 4), 16))
        return [_joined(ops.convert(codes, _UINT8)), scales]

    def restored(self, parts: Sequence[ir.Value], depth: int) -> ir.Value:
        codes = parts[0]
        if self.bits == 4:
            codes = _split(codes, 4)
            halves = [ops.apply("and", codes, 15), ops.apply("shift_right_logical", codes, 4)]
            codes = _joined(ops.concatenate(halves, codes.type.rank - 1))
        steps = ops.apply("subtract", ops.convert(_split(codes, BLOCK), FLOAT32), 2 ** (self.bits - 1))
        return first(_joined(ops.apply("multiply", steps, _over(ops.convert(parts[1], FLOAT32), steps))), -1, depth)


def _int8_scales(blocks: ir.Value) -> ir.Value:
    """No code is over 127 and no half of a block has a norm over 190, though the scale and the codes are rounded."""
    largest = ops.apply("add", _largest(blocks), 1e-36)
    shares = ops.apply("divide", blocks, _over(largest, blocks))
    squares = _sum(_split(_sum(_split(ops.apply("multiply", shares, shares), 4), -2), 2), -1)
    for_norm = ops.apply("divide", ops.apply("sqrt", _largest(squares)), 187.2)
    return ops.apply("multiply", largest, ops.apply("maximum", for_norm, 1 / 126.5))


def _int4_scales(blocks: ir.Value) -> ir.Value:
    """The value of the largest magnitude gets the code -8, which has no positive twin."""
    largest = _largest(blocks)
    reach = _largest(ops.apply("add", blocks, _over(largest, blocks)))
    is_positive = ir.compare("GE", reach, ops.apply("add", largest, largest))
    return ops.apply("select", is_positive, ops.apply("divide", largest, -8), ops.apply("divide", largest, 8))


class Whole(NamedTuple):
    """For a product of int8 with sums in int32. It is laid out as `Blocks` are, and has no scales."""

    number: int = 6

    def parts(self, matrices: ir.Value) -> list[ir.Value]:
        codes = ops.apply("add", ops.convert(padded(matrices, -1, BLOCK), np.dtype(np.int16)), 128)
        return [ops.convert(codes, _UINT8)]

    def restored(self, parts: Sequence[ir.Value], depth: int) -> ir.Value:
        steps = ops.apply("subtract", ops.convert(parts[0], np.dtype(np.int16)), 128)
        return first(ops.convert(steps, np.dtype(np.int8)), -1, depth)


Form = Floats | Scaled | Blocks | Whole


def run_of(part: ir.Value) -> int:
    """How many elements of one column stay together in a panel."""
    return 4 if ir.dtype_of(part.type) == _UINT8 else 1


def factor(matrices: ir.Value, position: int) -> ir.Value:
    """An operand of the product that `matrices` are rearranged from, rearranged in the same way."""
    product, steps = ir.chain_to(matrices, *REARRANGING)
    value = ir.defining(product).operands[position]
    for op in steps:
        value = ir.rebuild(op, [value], op.results.types).result
    return value


def padded(value: ir.Value, axis: int, unit: int) -> ir.Value:
    """With zeros, to a multiple of `unit`."""
    shape = value.type.shape
    shape[axis] = -shape[axis] % unit
    if not shape[axis]:
        return value
    return ops.concatenate([value, ops.full(shape, 0, ir.dtype_of(value.type))], axis % len(shape))


def first(value: ir.Value, axis: int, count: int) -> ir.Value:
    return value if value.type.shape[axis] == count else ops.part(value, axis, 0, count)


def _split(value: ir.Value, size: int) -> ir.Value:
    return ops.reshape(value, [*sizes_of(value)[:-1], value.type.shape[-1] // size, size])


def _joined(value: ir.Value) -> ir.Value:
    return ops.reshape(value, [*sizes_of(value)[:-2], value.type.shape[-2] * value.type.shape[-1]])


def _largest(blocks: ir.Value) -> ir.Value:
    """Of the magnitudes."""
    return ir.reduce([ops.apply("abs", blocks)], [ir.scalar(0, FLOAT32)], [blocks.type.rank - 1], ["maximum"])[0]


def _sum(value: ir.Value, axis: int) -> ir.Value:
    return ir.reduce([value], [ir.scalar(0, FLOAT32)], [value.type.rank + axis], ["add"])[0]


def _over(value: ir.Value, blocks: ir.Value) -> ir.Value:
    """One number for each block, at each of its terms."""
    return ops.spread(value, blocks, range(value.type.rank))
