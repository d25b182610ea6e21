"""What the rules for mapping share: which values have rows, and how to give rows to a value or an op."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from callmodule import _ir as ir
from callmodule._ir import array_ops as ops


class Batch(NamedTuple):
    """When a rule sees an op, its mapped operands have their rows already, and its results do not."""

    size: int
    mapped: set[ir.Value]
    map_block: Callable[[ir.Block, "Batch"], None]

    def has(self, *values: ir.Value) -> bool:
        """Whether any of the values is mapped."""
        return not self.mapped.isdisjoint(values)

    def row_shape(self, operand: ir.Value) -> list[int]:
        return operand.type.shape[self.has(operand) :]

    def type_for(self, row: ir.Type) -> ir.Type:
        return ir.tensor_type((self.size, *row.shape), ir.dtype_of(row))

    def add_rows(self, values: Iterable[ir.Value]) -> None:
        """Change the types of those that are mapped."""
        for value in filter(self.has, values):
            value.set_type(self.type_for(value.type))

    def rows(self, operand: ir.Value, shape: Sequence[int] | None = None) -> ir.Value:
        """The operand with rows, repeated if it has none. A scalar can be given a `shape` for each row."""
        own = self.row_shape(operand)
        full = [self.size, *(own if shape is None else shape)]
        return ops.broadcast(operand, range(0 if self.has(operand) else 1, len(own) + 1), full)

    def rebuild(self, op: ir.Op, operands: Iterable[ir.Value], **attributes: Any) -> list[ir.Value]:
        """The results of an op like this one, with rows."""
        new = ir.rebuild(op, list(operands), [self.type_for(type_) for type_ in op.results.types])
        ir.drop_attributes(new, "sdy.sharding_rule")  # It lists the axes, and one device has no use for it.
        for name, attribute in attributes.items():
            new.attributes[name] = attribute
        return list(new.results)


Rule: TypeAlias = Callable[[ir.Op, Batch], Sequence[ir.Value] | None]
"""It emits the values that replace the op's results, or changes the op in place."""


def shifted(axes: Iterable[int]) -> list[int]:
    """Where these axes are once the rows come before them."""
    return [axis + 1 for axis in axes]


def refusal(op: ir.Op, why: str) -> ir.ModuleError:
    return ir.ModuleError(f"{ir.label(op)} cannot be mapped over rows: {why}", op.location)


def prefixed(op: ir.Op, **firsts: int) -> dict[str, object]:
    """Those of these attributes that the op has, each with an entry for the rows."""
    return {name: ir.axes([first, *ir.integers(op, name)]) for name, first in firsts.items() if name in op.attributes}


def same_op(op: ir.Op, batch: Batch) -> list[ir.Value]:
    """For an op that works on its last axes, whatever comes before them."""
    return batch.rebuild(op, map(batch.rows, op.operands))


def row_by_row(op: ir.Op, batch: Batch) -> list[ir.Value]:
    """A copy of the op for each row, for the rare forms that have no place for another axis."""
    results = []
    for index in range(batch.size):
        copies = {value: row_of(value, index) for value in filter(batch.has, op.operands)}
        ir.copy(op, ir.mlir.InsertionPoint(op), copies)
        results.append([copies[result] for result in op.results])
    return list(map(stack, zip(*results, strict=True)))


def stack(rows: Sequence[ir.Value]) -> ir.Value:
    return ops.concatenate([ops.reshape(row, [1, *row.type.shape]) for row in rows], 0)


def stacked_rows(value: ir.Value) -> list[ir.Value]:
    """The arrays that `stack` made the value of. Empty if it was made in another way."""
    op = ir.producer_named(value, "concatenate")
    if op is None or ir.integer(op, "dimension"):
        return []
    rows = [each.operands[0] for part in op.operands if (each := ir.producer_named(part, "reshape")) is not None]
    is_whole = len(rows) == len(op.operands) and all(row.type.shape == value.type.shape[1:] for row in rows)
    return rows if is_whole else []


def row_of(value: ir.Value, index: int) -> ir.Value:
    return rows[index] if (rows := stacked_rows(value)) else ops.item(value, index)


def naming_axes(attribute: str, *first: int) -> Rule:
    """For an op with an attribute that lists axes. It is to start with `first`."""

    def rule(op: ir.Op, batch: Batch) -> list[ir.Value]:
        return batch.rebuild(op, op.operands, **{attribute: ir.axes([*first, *shifted(ir.integers(op, attribute))])})

    return rule


def along_dimension(op: ir.Op, batch: Batch) -> list[ir.Value]:
    axis = ir.integer(op, "dimension") if "dimension" in op.attributes else -1
    return batch.rebuild(op, map(batch.rows, op.operands), dimension=ir.i64(axis % op.results[0].type.rank + 1))


def refuse(op: ir.Op, batch: Batch) -> None:
    raise refusal(op, "there is no rule for it")
