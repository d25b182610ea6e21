"""Weights that are stored in another form than the module uses them in.

A pass puts the stored form behind a marked barrier, which lifting does not look past, and computes the original from
it. So the module stays valid and keeps its meaning. A later pass finds the mark and uses the stored form directly.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass

Form: TypeAlias = Literal["matrix", "finite", "not-finite", "panels", "restored"]
_MARK = "callmodule.stored"
_RESTORING = ("reshape", "transpose")
"""The ops that compute an original from its stored form."""


def mark(form: Form, *values: ir.Value) -> list[ir.Value]:
    attributes = {_MARK: ir.mlir.StringAttr.get(form)}
    return list(ir.create("stablehlo.optimization_barrier", values, [v.type for v in values], attributes).results)


def is_mark(op: ir.Op) -> bool:
    return _MARK in op.attributes


def find(value: ir.Value, *forms: Form) -> Sequence[ir.Value] | None:
    """The stored values that `value` is restored from, if they have one of these forms."""
    for _ in range(4):
        if (op := ir.producer_named(value, "optimization_barrier")) is not None:
            return list(op.operands) if ir.text(op, _MARK) in forms else None
        if (op := ir.producer_named(value, *_RESTORING)) is None:
            return None
        value = op.operands[0]
    return None


def is_marked(value: ir.Value, form: Form) -> bool:
    op = ir.producer(value)
    return op is not None and ir.text(op, _MARK) == form


class Unmark(Pass):
    """Removes the marks, once no later pass looks for them."""

    def run(self, module: ir.Module) -> None:
        for op in filter(is_mark, ir.walk(module, "stablehlo.optimization_barrier")):
            ir.replace(op, op.operands)
