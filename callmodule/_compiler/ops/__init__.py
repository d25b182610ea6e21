"""One record for each op, by family. An op with no record keeps its dimensions exact, and is not mapped over rows."""

from callmodule import _ir as ir
from callmodule._compiler.ops import (
    control,
    elementwise,
    indexing,
    kernels,
    products,
    reducing,
    shaping,
    slicing,
    windows,
)
from callmodule._compiler.ops.record import Op

_FAMILIES = (control, elementwise, indexing, kernels, products, reducing, shaping, slicing, windows)
RECORDS: dict[str, Op] = {name: record for family in _FAMILIES for record in family.OPS for name in record.names}


def record_for(op: ir.Op) -> Op:
    """Also for an op that is dressed as a custom call or a composite."""
    if (record := RECORDS.get(ir.operation_name(op) or ir.label(op))) is not None:
        return record
    return kernels.BATCHED if kernels.takes_batches(op) else kernels.UNKNOWN
