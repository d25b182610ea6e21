"""The order of the passes that turn another producer's module into plain StableHLO. Each runs only if it is needed."""

from callmodule import _ir as ir
from callmodule._compiler.passes.foreign import expand_gemms, legalize_shapes
from callmodule._compiler.passes.foreign.choose_entry import ChooseEntry
from callmodule._compiler.passes.foreign.drop_foreign_attributes import DropForeignAttributes
from callmodule._compiler.passes.foreign.hide_padding import HidePadding
from callmodule._compiler.passes.foreign.inline_globals import InlineGlobals
from callmodule._compiler.passes.foreign.legalize_mhlo import LegalizeMhlo
from callmodule._compiler.passes.foreign.lower_quantized import LowerQuantized
from callmodule._compiler.passes.foreign.pad_to_bounds import PadToBounds
from callmodule._compiler.passes.foreign.quantization import is_quantized
from callmodule._core.program import HLO_FORMATS, Description


def normalize(module: ir.Module, description: Description) -> None:
    """A second run changes nothing."""
    is_hlo = description.origin.format in HLO_FORMATS
    if description.entry in ir.functions(module):
        ChooseEntry(description.entry).run(module)
    every = ir.walk(module)
    names = {op.name for op in every}
    types = {type_ for op in every for type_ in op.results.types} | set(ir.body(ir.main(module)).arguments.types)
    if "ml_program.global" in names:
        InlineGlobals().run(module)
    if ir.mlir.Context.current.allow_unregistered_dialects:
        DropForeignAttributes().run(module)
    if not is_hlo and any(name.startswith("mhlo.") for name in names):
        LegalizeMhlo().run(module)
    if any(map(is_quantized, types)):
        LowerQuantized().run(module)
    if any(name.startswith(legalize_shapes.DIALECTS) for name in names):
        legalize_shapes.LegalizeShapes().run(module)
    if ir.CUSTOM_CALL in names:
        expand_gemms.ExpandGemms().run(module)
    PadToBounds().run(module)
    # Refinement would take the bound for the size of a slice or a window's result.
    if any(map(ir.bounds_of, types)):
        HidePadding().run(module)
