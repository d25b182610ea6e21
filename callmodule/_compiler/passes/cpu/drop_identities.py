from callmodule import _ir as ir
from callmodule._compiler.kernels.formulas import number_in
from callmodule._compiler.passes import Pass

_NAMES = ("and", "convert", "divide", "dynamic_slice", "dynamic_update_slice", "multiply", "pad", "select")


class DropIdentities(Pass):
    """Removes the ops that give an operand back as it is, such as a product with 1 or a choice that is known.

    Exporters of PyTorch write many, and each would stand between a kernel and what it can take in.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, *(f"stablehlo.{name}" for name in _NAMES)):
            if (same := _same_as(op)) is not None and same.type == op.result.type:
                ir.replace(op, [same])
        ir.erase_all_unused(module)


def _same_as(op: ir.Op) -> ir.Value | None:
    name, (first, *others) = op.name.removeprefix("stablehlo."), op.operands
    if name in ("and", "divide", "multiply"):
        if number_in(others[0]) == 1:
            return first
        return others[0] if name != "divide" and number_in(first) == 1 else None
    if name == "select":
        return None if (choice := number_in(first)) is None else others[not choice]
    if name == "pad":
        amounts = ("edge_padding_low", "edge_padding_high", "interior_padding")
        return None if any(any(ir.integers(op, each)) for each in amounts) else first
    if name != "convert" and ir.element_count(op.result.type) is None:
        return None
    return others[0] if name == "dynamic_update_slice" else first
