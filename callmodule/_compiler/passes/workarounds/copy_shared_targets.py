from dataclasses import dataclass
from typing import ClassVar

from callmodule import _ir as ir

_VIEWS = ("bitcast_convert", "broadcast_in_dim", "convert", "reshape", "transpose")
"""The ops whose result XLA may keep in their operand's memory."""


@dataclass(frozen=True)
class CopySharedTargets:
    """Copies the target of an update or a scatter, where it is a view of an array that is also read elsewhere.

    Before jaxlib 0.12.2, XLA's CPU compiler writes to that array while it still reads the update from it. The copy is
    two reversals, since old releases drop a barrier before they fuse. It lasts only with XLA's simplifier off.
    """

    name: ClassVar[str] = "copy-shared-targets"

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.dynamic_update_slice", "stablehlo.scatter"):
            for index, target in enumerate(list(op.operands)[: len(op.results)]):
                if ir.element_count(target.type) and _is_shared_view(target):
                    every_axis = ir.axes(range(target.type.rank))
                    with ir.before(op):
                        backwards = ir.emit("reverse", [target], target.type, dimensions=every_axis)
                        op.operands[index] = ir.emit("reverse", [backwards], target.type, dimensions=every_axis)
                else:
                    ir.decline(op, "its target is no view of an array that is read elsewhere")


def _is_shared_view(target: ir.Value) -> bool:
    chain, count = [target], ir.element_count(target.type)
    while (view := ir.producer_named(chain[-1], *_VIEWS)) and ir.element_count(view.operands[0].type) == count:
        chain.append(view.operands[0])
    return len(chain) > 1 and any(len(list(value.uses)) > 1 for value in chain)
