"""The last passes before XLA, which keep a module clear of its bugs."""

from collections.abc import Collection

from callmodule import _ir as ir
from callmodule._compiler.passes.workarounds.clamp_nested_starts import ClampNestedStarts
from callmodule._compiler.passes.workarounds.copy_shared_targets import CopySharedTargets
from callmodule._compiler.passes.workarounds.crop_first import CropFirst
from callmodule._compiler.passes.workarounds.flatten_products import FlattenProducts
from callmodule._compiler.passes.workarounds.guard_reductions import GuardReductions


def rewrite(module: ir.Module, names: Collection[str]) -> None:
    """Run the passes with these names on a static module."""
    for each in (CropFirst(), ClampNestedStarts(), GuardReductions(), FlattenProducts(), CopySharedTargets()):
        if each.name in names:
            each.run(module)
