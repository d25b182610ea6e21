"""Weights that are stored in another form than the module uses them in.

A pass puts the stored form behind a marked barrier, which lifting does not look past, and computes the original from
it. So the module stays valid and keeps its meaning. A later pass finds the mark and uses the stored form directly.
"""

from typing import Literal, TypeAlias

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass

Form: TypeAlias = Literal["matrix", "finite", "not-finite", "panels", "restored"]
_MARK = "callmodule.stored"


def mark(form: Form, *values: ir.Value) -> list[ir.Value]:
    attributes = {_MARK: ir.mlir.StringAttr.get(form)}
    return list(ir.create("stablehlo.optimization_barrier", values, [v.type for v in values], attributes).results)


def is_mark(op: ir.Op) -> bool:
    return _MARK in op.attributes


def is_marked(value: ir.Value, form: Form) -> bool:
    op = ir.producer(value)
    return op is not None and ir.text(op, _MARK) == form


class Unmark(Pass):
    """Removes the marks, once no later pass looks for them."""

    def run(self, module: ir.Module) -> None:
        for op in filter(is_mark, ir.walk(module, "stablehlo.optimization_barrier")):
            ir.replace(op, op.operands)
