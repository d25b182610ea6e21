from callmodule import _ir as ir
from callmodule._compiler.passes import Pass

_UPDATES = ("stablehlo.dynamic_update_slice", "stablehlo.scatter")


class CopySharedTargets(Pass):
    """Copies the target of an update or a scatter, where it may be a view of an array that is also read elsewhere.

    Before jaxlib 0.12.2, XLA's CPU compiler writes to that array while it still reads the update from it. The copy is
    two reversals, since old releases drop a barrier before they fuse. It lasts only with XLA's simplifier off.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, *_UPDATES):
            for index, target in enumerate(list(op.operands)[: len(op.results)]):
                if ir.element_count(target.type) and _may_be_shared_view(target):
                    every_axis = ir.axes(range(target.type.rank))
                    with ir.before(op):
                        backwards = ir.emit("reverse", [target], target.type, dimensions=every_axis)
                        op.operands[index] = ir.emit("reverse", [backwards], target.type, dimensions=every_axis)
                else:
                    ir.decline(op, "its target is no view of an array that is read elsewhere")


def _may_be_shared_view(target: ir.Value) -> bool:
    pending = [target] if _viewed(target) else []
    while pending:
        value = pending.pop()
        if len(list(value.uses)) > 1:
            return True
        pending += _viewed(value)
    return False


def _viewed(value: ir.Value) -> list[ir.Value]:
    """The arrays whose memory `value` may share. XLA drops ops that do nothing, so any operand of its size counts."""
    op = ir.producer(value)
    if op is None or op.name == "stablehlo.while":
        return []
    operands = list(op.operands)[op.name in _UPDATES :]
    return [operand for operand in operands if ir.element_count(operand.type) == ir.element_count(value.type)]
