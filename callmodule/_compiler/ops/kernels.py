"""Linear algebra, other ops that are a library's kernel, and the ops that have no record."""

import re

from callmodule import _ir as ir
from callmodule._compiler.analysis import formulas
from callmodule._compiler.ops import padded
from callmodule._compiler.ops.batch import Batch, refuse, row_by_row, same_op, shifted
from callmodule._compiler.ops.bucket import Bucket
from callmodule._compiler.ops.record import Op
from callmodule._compiler.ops.site import WORKS_ALONG, Axes, Dims, Site, sizes_of
from callmodule._core.signature import SpecShape
from callmodule._core.sizes import ONE, constant
from callmodule._ir import array_ops as ops

_LAPACK = re.compile(r"lapack_[sdcz]\w+_ffi")
_CONFIG = "mhlo.backend_config"


def takes_batches(op: ir.Op) -> bool:
    is_known = _LAPACK.fullmatch(ir.target(op)) or (op.name == ir.CUSTOM_CALL and _declared(op) is not None)
    return bool(is_known) and not ir.has_effect(op)


def batch_rank(op: ir.Op) -> int | None:
    """How many leading axes of its arrays a kernel treats as independent. None if the op is not known to have any.

    The arrays are all the results and the operands that `_array_operands` gives.
    """
    if not takes_batches(op):
        return None
    arrays = [op.operands[position] for position in _array_operands(op)]
    shapes = [ir.shape_of(value.type) for value in (*arrays, *op.results)]
    if not arrays or None in shapes:
        return None
    is_lapack = _LAPACK.fullmatch(ir.target(op))
    count = max(value.type.rank for value in arrays) - 2 if is_lapack else _declared(op)
    if count is None or count < 0:
        return None
    return count if _share_axes(shapes, count) and _are_outermost(op, count) else None


def _array_operands(op: ir.Op) -> list[int]:
    """The positions of a kernel's operands, apart from scalars and the shapes of its results."""
    shapes = ir.integers(op, "indices_of_shape_operands")
    return [at for at, value in enumerate(op.operands) if at not in shapes and ir.shape_of(value.type) != ()]


def _declared(op: ir.Op) -> int | None:
    """JAX declares this so that XLA may split the call between devices."""
    if "mhlo.frontend_attributes" not in op.attributes:
        return None
    attributes = op.attributes["mhlo.frontend_attributes"]
    if not isinstance(attributes, ir.mlir.DictAttr) or "num_batch_dims" not in attributes:
        return None
    count = attributes["num_batch_dims"]
    return int(count.value) if isinstance(count, ir.mlir.StringAttr) and count.value.isdecimal() else None


def _share_axes(shapes: list[SpecShape], count: int) -> bool:
    """A kernel flattens the leading axes, so it would also pair those of `[2, 3]` with those of `[3, 2]`."""
    leading = {(shape or ())[:count] for shape in shapes}
    return len(leading) == 1 and len(leading.pop()) == count


def _are_outermost(op: ir.Op, count: int) -> bool:
    """A kernel sees only memory, so its layouts must have the leading axes first there too."""
    if "operand_layouts" not in op.attributes:
        return True
    operands, results = (list(op.attributes[name]) for name in ("operand_layouts", "result_layouts"))
    layouts = [operands[position] for position in _array_operands(op)] + results
    # A layout lists the innermost axis first.
    return all([int(axis) for axis in layout][::-1][:count] == list(range(count)) for layout in layouts)


def _stated(site: Site) -> list[Dims]:
    """The shapes that a custom call is told to give, or else those of its types."""
    positions = ir.integers(site.op, "indices_of_shape_operands")
    return list(map(site.sizes, positions) if positions else map(site.declared, range(len(site.op.results))))


def _unknown(site: Site) -> list[Axes]:
    results = _stated(site)
    site.keep_exact("has no rule for padding", *(size for shape in site.operands + results for size in shape))
    return list(results)


def _batched(site: Site) -> list[Axes]:
    if (rank := batch_rank(site.op)) is None:
        return _unknown(site)
    results, positions = _stated(site), _array_operands(site.op)
    if ir.target(site.op).endswith("trsm_ffi") and _CONFIG in site.op.attributes:
        site.require_shape(1, results[0])
        return [_solve(site, is_left=site.op.attributes[_CONFIG]["side"].value == ord("L"))]
    batch = site.links(positions, rank)
    for shape in [site.operands[position] for position in positions] + results:
        site.keep_exact(WORKS_ALONG, *shape[rank:])
        for size, other in zip(sizes_of(batch), shape[:rank], strict=True):
            site.findings.at_least(site.findings.same(size, other), ONE)
    return [batch + shape[rank:] for shape in results]


def _mask_batched(bucket: Bucket, site: Site) -> None:
    """A batch is padded with a real entry, so that no kernel fails on it."""
    op, rank = site.op, batch_rank(site.op)
    padded.keep(bucket, site)
    for position in _array_operands(op) if rank else ():
        value = op.operands[position]
        if (mask := padded.is_real(bucket, value.type.shape, enumerate(site.operands[position][:rank]))) is not None:
            op.operands[position] = ops.apply("select", mask, value, padded.first_everywhere(value, range(rank or 0)))


def _map_batched(op: ir.Op, batch: Batch) -> list[ir.Value]:
    """LAPACK's kernels take any number of batch axes."""
    scalars = [value for value in op.operands if not batch.row_shape(value)]
    if not _LAPACK.fullmatch(ir.target(op)) or batch.has(*scalars):
        return row_by_row(op, batch)
    values = batch.rebuild(op, [value if value in scalars else batch.rows(value) for value in op.operands])
    new = ir.defining(values[0])
    for name, side in (("operand_layouts", new.operands), ("result_layouts", new.results)):
        if name in new.attributes:
            layouts = [
                [*shifted(map(int, layout)), 0][: value.type.rank]
                for layout, value in zip(new.attributes[name], side, strict=True)
            ]
            texts = [f"dense<{layout or ''}> : tensor<{len(layout)}xindex>" for layout in layouts]
            new.attributes[name] = ir.mlir.Attribute.parse(f"[{', '.join(texts)}]")
    return values


def _solve(site: Site, is_left: bool) -> Axes:
    """Each column is solved on its own, or each row if the matrix is on the right."""
    rank = len(site.operands[1])
    solved, batch = rank - 2 if is_left else rank - 1, site.links([0, 1], rank - 2)
    site.keep_exact(WORKS_ALONG, *site.operands[0][-2:], site.operands[1][solved])
    return batch + site.links([1], but=[solved])[-2:]


def _cholesky(site: Site) -> Axes:
    site.keep_exact(WORKS_ALONG, *site.operands[0][-2:])
    return site.links([0])[:-2] + site.operands[0][-2:]


def _fft(site: Site) -> Axes:
    shape, lengths = site.operands[0], list(map(constant, ir.integers(site.op, "fft_length")))
    site.keep_exact(WORKS_ALONG, *shape[-len(lengths) :])
    kind = str(site.op.attributes["fft_type"])
    last = lengths[-1] if "IRFFT" in kind else formulas.floor_divide(shape[-1], constant(2)) + ONE
    return (*site.links([0])[: -len(lengths)], *shape[-len(lengths) : -1], last if "RFFT" in kind else shape[-1])


def _approx_top_k(site: Site) -> Axes:
    links, result = site.links(range(len(site.op.results))), _stated(site)[0]
    along, size = _reduced_axis(site.op, len(links)), site.operands[0][_reduced_axis(site.op, len(links))]
    site.keep_exact(WORKS_ALONG, size, result[along])
    for position in range(len(site.op.results)):
        site.require_shape(position, (*result[:along], size, *result[along + 1 :]))
    return (*links[:along], result[along], *links[along + 1 :])


def _reduced_axis(op: ir.Op, rank: int) -> int:
    return int(op.attributes[_CONFIG]["reduction_dim"].value % rank)


def _map_approx_top_k(op: ir.Op, batch: Batch) -> list[ir.Value]:
    operands, count = list(op.operands), len(op.results)
    if batch.has(*operands[count:]):
        return row_by_row(op, batch)
    config = {entry.name: entry.attr for entry in op.attributes[_CONFIG]}
    config["reduction_dim"] = ir.i64(_reduced_axis(op, op.results[0].type.rank) + 1)
    return batch.rebuild(
        op, [*map(batch.rows, operands[:count]), *operands[count:]], **{_CONFIG: ir.mlir.DictAttr.get(config)}
    )


def _random_bits(site: Site) -> list[Axes]:
    if len(site.operands) == 1:
        return _unknown(site)
    site.keep_exact("gives other numbers for another shape", *site.sizes(1))
    return [site.operands[0], site.sizes(1)]


UNKNOWN = Op([], _unknown, padded.keep, refuse)
"""It needs no mask, since all its sizes stay exact."""
BATCHED = Op([], _batched, _mask_batched, _map_batched)
OPS = (
    Op(["cholesky"], _cholesky, padded.keep, same_op),
    Op(["triangular_solve"], lambda site: _solve(site, bool(ir.integer(site.op, "left_side"))), padded.keep, same_op),
    Op(["fft"], _fft, padded.keep, same_op),
    Op(["@ApproxTopK", "dynamic_approx_top_k"], _approx_top_k, padded.keep, _map_approx_top_k),
    Op(["rng_bit_generator", "dynamic_rng_bit_generator"], _random_bits, padded.keep, row_by_row),
)
