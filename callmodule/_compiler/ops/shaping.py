"""Ops that give an array another shape, or make one from a shape."""

import itertools
import math

from callmodule import _ir as ir
from callmodule._compiler.analysis import formulas
from callmodule._compiler.ops import padded
from callmodule._compiler.ops.batch import naming_axes, refuse, same_op
from callmodule._compiler.ops.bucket import Bucket, index
from callmodule._compiler.ops.record import Op
from callmodule._compiler.ops.site import Axes, Dims, Link, Site
from callmodule._core.sizes import ONE, ZERO, Size
from callmodule._ir import array_ops as ops


def _shape_operand(site: Site) -> Dims:
    """The shape that an op is told to give."""
    return site.sizes(len(site.operands) - 1) if "dynamic" in site.op.name else site.declared()


def _broadcast(site: Site) -> Axes:
    shape = _shape_operand(site)
    axes: list[Link | Size] = list(map(Link, shape))
    for axis, (size, target) in enumerate(
        zip(site.operands[0], ir.integers(site.op, "broadcast_dimensions"), strict=True)
    ):
        if size == shape[target]:
            axes[target] = Link(size, ((0, axis),))
        elif size != ONE:
            site.findings.same((size - ONE) * (size - shape[target]), ZERO)
            axes[target] = shape[target]
    return tuple(axes)


def _mask_broadcast(bucket: Bucket, site: Site) -> ir.Value:
    value, (shape,), along = site.op.operands[0], site.results, ir.integers(site.op, "broadcast_dimensions")
    for axis, (size, target) in enumerate(zip(site.operands[0], along, strict=True)):
        if bucket.span(size) == (1, 1):
            continue
        value = padded.fit(value, padded.with_axis(value.type.shape, axis, bucket.room(shape[target])))
        if bucket.span(size).least <= 1 <= bucket.span(size).most and not bucket.equal(size, shape[target]):
            # An axis whose true size is 1 expands.
            is_one = ir.compare("EQ", bucket.true(size), index(1))
            value = ops.apply("select", is_one, padded.first_everywhere(value, [axis]), value)
    return ops.broadcast(value, along, bucket.rooms(shape))


def _iota(site: Site) -> Axes:
    along = ir.integer(site.op, "iota_dimension")
    site.mix("uses a row's position as a value", _shape_operand(site)[along])
    return tuple(map(Link, _shape_operand(site)))


def _mask_iota(bucket: Bucket, site: Site) -> ir.Value:
    op = site.op
    return ops.iota(bucket.rooms(site.results[0]), ir.integer(op, "iota_dimension"), ir.dtype_of(op.result.type))


def _mask_dimension_size(bucket: Bucket, site: Site) -> ir.Value:
    return bucket.true(site.operands[0][ir.integer(site.op, "dimension")])


def _reshape(site: Site) -> Axes:
    """An axis keeps its rows whole, each as one run of elements, if the axes before it hold as many as they did."""
    old, new = site.operands[0], _shape_operand(site)
    site.findings.same(_product(old), _product(new))

    def axis_at(at: int) -> Link | Size:
        alike = [axis for axis, size in enumerate(old) if size.variables & new[at].variables]
        places = tuple((0, axis) for axis in alike if _product(old[:axis]) == _product(new[:at]))
        if not places:
            return new[at]
        site.mix("interleaves the rows", *(old[axis] for axis in alike if (0, axis) not in places))
        return Link(new[at], places)

    return tuple(map(axis_at, range(len(new))))


def _product(shape: Dims) -> Size:
    return math.prod(shape, start=ONE)


def _mask_reshape(bucket: Bucket, site: Site) -> ir.Value:
    value, rooms = site.op.operands[0], bucket.rooms(site.results[0])
    if 0 in rooms or 0 in value.type.shape:
        return ops.full(rooms, 0, ir.dtype_of(value.type))
    groups = _groups(bucket, site.operands[0], site.results[0])
    # The lengths of the groups, once each is one axis.
    olds, news = ([math.prod(bucket.rooms(dims)) for dims in side] for side in zip(*groups, strict=True))
    moved = [axis for axis, (old, new) in enumerate(groups) if not _has_same_places(bucket, old, new)]
    if moved or olds != news:
        value = ops.reshape(value, olds)
        for axis in moved:
            value = ops.take(value, _sources(bucket, *groups[axis]), axis)
        value = padded.fit(value, news)
    return ops.reshape(value, rooms)


def _groups(bucket: Bucket, old: Dims, new: Dims) -> list[tuple[Dims, Dims]]:
    """The shortest runs of axes that hold the same elements before and after."""

    def are_as_large(left: Dims, right: Dims) -> bool:
        return bucket.equal(_product(left), _product(right))

    cuts = [(0, 0)]
    for ours, theirs in itertools.product(range(1, len(old)), range(1, len(new))):
        is_later = ours > cuts[-1][0] and theirs > cuts[-1][1]
        if is_later and (are_as_large(old[:ours], new[:theirs]) or are_as_large(old[ours:], new[theirs:])):
            cuts.append((ours, theirs))
    cuts.append((len(old), len(new)))
    return [(old[a:b], new[c:d]) for (a, c), (b, d) in itertools.pairwise(cuts)]


def _has_same_places(bucket: Bucket, old: Dims, new: Dims) -> bool:
    """Whether the real elements come first on both sides, which they do if only the outermost size varies."""
    inner = [[size for size in dims if bucket.span(size) != (1, 1)][1:] for dims in (old, new)]
    return not any(map(bucket.varies, inner[0] + inner[1]))


def _sources(bucket: Bucket, old: Dims, new: Dims) -> ir.Value:
    """For each place in the new group, the place of its element in the old one."""
    places = padded.positions(math.prod(bucket.rooms(new)))

    def rebased(number: ir.Value, digits: list[ir.Value], bases: list[ir.Value]) -> ir.Value:
        """Split the number into one index for each axis by `digits`, and join those by `bases`."""
        total, weight = ops.spread(index(0), places), index(1)
        for digit, base in zip(reversed(digits), reversed(bases), strict=True):
            own = ops.apply("remainder", number, ops.spread(digit, places))
            total = ops.apply("add", total, ops.apply("multiply", own, ops.spread(weight, places)))
            number = ops.apply("divide", number, ops.spread(digit, places))
            weight = ops.apply("multiply", weight, base)
        return ops.apply("add", total, ops.apply("multiply", number, ops.spread(weight, places)))

    def inner(dims: Dims) -> tuple[list[ir.Value], list[ir.Value]]:
        return [index(bucket.room(size)) for size in dims[1:]], [
            bucket.true(formulas.larger(size, ONE)) for size in dims[1:]
        ]

    (old_rooms, old_sizes), (new_rooms, new_sizes) = inner(old), inner(new)
    return rebased(rebased(places, new_rooms, new_sizes), old_sizes, old_rooms)


def _transpose(site: Site) -> Axes:
    return tuple(site.link((0, axis)) for axis in ir.integers(site.op, "permutation"))


OPS = (
    Op(
        ["broadcast_in_dim", "dynamic_broadcast_in_dim"],
        _broadcast,
        _mask_broadcast,
        naming_axes("broadcast_dimensions", 0),
    ),
    Op(["dynamic_iota"], _iota, _mask_iota, refuse),
    Op(["get_dimension_size"], lambda site: (), _mask_dimension_size, refuse),
    Op(["reshape", "dynamic_reshape"], _reshape, _mask_reshape, same_op),
    Op(["transpose"], _transpose, padded.keep, naming_axes("permutation", 0)),
)
