"""An array as strides into another, so that a kernel reads it where it lies."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from callmodule import _ir as ir
from callmodule._ir import array_ops as ops

MOVES = ("stablehlo.reshape", "stablehlo.transpose", "stablehlo.broadcast_in_dim")
"""These only say where elements are, and leave none out."""
_remembered = functools.lru_cache(1024)
"""A model's layers have the same shapes."""


class Unfit(Exception):
    """The ops do not have the form that a kernel needs. The message says why, for a remark."""


class Piece(NamedTuple):
    size: int
    stride: int


Axis: TypeAlias = tuple[Piece, ...]
"""A reshape may have joined it from several axes, each with its own stride. One of size 1 has no pieces."""


class View(NamedTuple):
    base: ir.Value
    axes: tuple[Axis, ...]
    offset: int = 0

    def grouped(self, *groups: Iterable[int]) -> "View":
        """With one axis for each group of its own."""
        return self.with_axes(*(joined(*(self.axes[at] for at in group)) for group in groups))

    def with_axes(self, *axes: Axis) -> "View":
        return View(self.base, axes, self.offset)


def size_of(axis: Axis) -> int:
    return math.prod(piece.size for piece in axis)


def repeated(size: int) -> Axis:
    return (Piece(size, 0),) if size != 1 else ()


def is_repeated(axis: Axis) -> bool:
    return not any(piece.stride for piece in axis)


def is_adjacent(axis: Axis) -> bool:
    return not axis or (len(axis) == 1 and axis[0].stride == 1)


def stride_of(axis: Axis) -> int:
    if len(axis) > 1:
        raise Unfit("an axis has no single stride")
    return axis[0].stride if axis else 0


def joined(*axes: Iterable[Piece]) -> Axis:
    """The axes as one, in as few pieces as can be."""
    pieces: list[Piece] = []
    for size, stride in itertools.chain(*axes):
        if pieces and pieces[-1].stride == size * stride:
            pieces[-1] = Piece(pieces[-1].size * size, stride)
        elif size != 1:
            pieces.append(Piece(size, stride))
    return tuple(pieces)


def dense(base: ir.Value, shape: Sequence[int]) -> View:
    return View(base, _dense_axes(tuple(shape)))


@_remembered
def _dense_axes(shape: tuple[int, ...]) -> tuple[Axis, ...]:
    return tuple(joined([Piece(size, math.prod(shape[at + 1 :]))]) for at, size in enumerate(shape))


def whole(value: ir.Value) -> View:
    return dense(value, value.type.shape)


def is_move(op: ir.Op) -> bool:
    name = op.name
    return name in MOVES or (name == "stablehlo.convert" and op.operands[0].type == op.result.type)


def moved_from(value: ir.Value, *others: str) -> Iterator[ir.Value]:
    """The value, and all that moves or ops of these names make of it."""
    pending = [value]
    while pending:
        yield (value := pending.pop())
        pending += [op.result for op in ir.users(value) if is_move(op) or op.name in others]


def view_of(value: ir.Value) -> View:
    """Of a static array with elements, as far back as strides can say."""
    steps = []
    while (op := ir.producer(value)) is not None and (is_move(op) or op.name == "stablehlo.slice"):
        if not op.operands[0].type.has_static_shape:
            break
        steps.append(op)
        value = op.operands[0]
    view = whole(value)
    for op in reversed(steps):
        try:
            view = _moved(op, view)
        except Unfit:
            view = whole(op.result)
    return view


def _moved(op: ir.Op, view: View) -> View:
    name = op.name
    if name == "stablehlo.transpose":
        return view.with_axes(*(view.axes[at] for at in ir.integers(op, "permutation")))
    if name == "stablehlo.broadcast_in_dim":
        kept = dict(zip(ir.integers(op, "broadcast_dimensions"), view.axes, strict=True))
        return view.with_axes(*(kept.get(at) or repeated(size) for at, size in enumerate(op.result.type.shape)))
    if name != "stablehlo.slice":
        return through(whole(op.result), view)
    axes, offset = list(view.axes), view.offset
    cuts = zip(op.result.type.shape, ir.integers(op, "start_indices"), ir.integers(op, "strides"), strict=True)
    for at, (size, start, step) in enumerate(cuts):
        if size != size_of(axes[at]):
            offset += start * stride_of(axes[at])
            axes[at] = joined([Piece(size, step * stride_of(axes[at]))])
    return View(view.base, tuple(axes), offset)


def through(outer: View, inner: View) -> View:
    """`outer` is a view of the array that `inner` stands for, and has no slice in it. This joins the two."""
    return View(inner.base, _composed(outer.axes, inner.axes), inner.offset)


@_remembered
def _composed(outer: tuple[Axis, ...], inner: tuple[Axis, ...]) -> tuple[Axis, ...]:
    runs = joined(*inner)[::-1]

    def followed(size: int, step: int) -> list[Piece]:
        pieces, low = [], 1
        for length, stride in runs:
            if size > 1 and step < low * length:
                room = low * length // step
                taken = min(size, room)
                if step % low or low * length % step or size % taken or room % taken:
                    raise Unfit("a reshape cuts across an operand's strides")
                pieces.append(Piece(taken, stride * step // low))
                size, step = size // taken, step * taken
            low *= length
        return pieces[::-1]

    return tuple(joined(*(followed(*piece) if piece.stride else [piece] for piece in axis)) for axis in outer)


def covers(view: View) -> bool:
    """Whether it has every element of its base, so that no slice is in it."""
    pieces = sorted((piece for axis in view.axes for piece in axis if piece.stride), key=lambda piece: -piece.stride)
    return joined(pieces) == joined([Piece(ir.element_count(view.base.type) or 0, 1)])


def is_one_to_one(view: View) -> bool:
    """Whether it has each element of its base once."""
    return covers(view) and all(piece.stride for axis in view.axes for piece in axis)


def inverse(view: View, array: ir.Value) -> View:
    """`array` holds what a one-to-one view shows. This gives the view's base, flat, as a view of that."""
    pieces = list(itertools.chain(*view.axes))
    own = dense(array, [piece.size for piece in pieces]).axes
    return View(array, (joined(*(own[at] for at in sorted(range(len(own)), key=lambda at: -pieces[at].stride))),))


def copied(view: View, shape: Sequence[int]) -> ir.Value:
    """Emits the ops that give a one-to-one view as an array."""
    pieces = joined(*view.axes)
    if len(pieces) < 2:
        return ops.reshape(view.base, shape)
    in_order = sorted(pieces, key=lambda piece: -piece.stride)
    source = ops.reshape(view.base, [piece.size for piece in in_order])
    return ops.reshape(ops.transpose(source, list(map(in_order.index, pieces))), shape)


def in_order(value: ir.Value, *groups: Sequence[int]) -> View:
    """As `whole(value).grouped`, but of a copy that XLA makes with its axes in that order."""
    shape = [math.prod(value.type.shape[at] for at in group) for group in groups]
    return dense(ops.transpose(value, list(itertools.chain(*groups))), shape)


class Factor(NamedTuple):
    """A part of an axis along which each of several views has one stride."""

    size: int
    strides: tuple[int, ...]


def factors(axes: Sequence[Axis]) -> list[Factor]:
    """Of one axis, as several views have it. The outermost comes first."""
    found, rests = [], [list(axis) for axis in axes]
    while rests[0]:
        size = math.gcd(*(rest[-1].size for rest in rests))
        if size == 1:
            raise Unfit("the operands split an axis in ways that do not agree")
        found.append(Factor(size, tuple(rest[-1].stride for rest in rests)))
        for rest in rests:
            length, stride = rest.pop()
            rest += [Piece(length // size, stride * size)] * (length > size)
    return found[::-1]
