import re

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass

_FOREIGN = re.compile(r"[#!](?!(?:builtin|chlo|func|mhlo|quant|sdy|stablehlo|vhlo|arith|shape)[.<])[a-z_]\w*[.<]")


class DropForeignAttributes(Pass):
    """Removes the attributes of dialects that XLA lacks, such as the notes of Reactant's and tt-mlir's analyses.

    A type of such a dialect is an error, since it could change what a value means.
    """

    def run(self, module: ir.Module) -> None:
        for function in ir.functions(module).values():
            for side in ("arg", "res"):
                entries = ir.boundary_attributes(function, side)
                kept = [{name: value for name, value in each.items() if not _is_foreign(value)} for each in entries]
                ir.set_boundary_attributes(function, side, kept)
        for op in ir.walk(module):
            arguments = [type_ for block in ir.blocks(op) for type_ in block.arguments.types]
            for type_ in filter(_is_foreign, (*op.results.types, *arguments)):
                raise ir.ModuleError(
                    f"the type {type_} is from a dialect that XLA lacks; lower it to StableHLO", op.location
                )
            for name in [name for name in op.attributes if name != "value" and _is_foreign(op.attributes[name])]:
                del op.attributes[name]


def _is_foreign(item: object) -> bool:
    return bool(_FOREIGN.search(re.sub(r'"(?:[^"\\]|\\.)*"', "", str(item))))
