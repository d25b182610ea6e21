"""The last passes before XLA, which keep a module clear of its bugs."""

from collections.abc import Collection

from callmodule import _ir as ir
from callmodule._compiler.passes.workarounds.clamp_nested_starts import ClampNestedStarts
from callmodule._compiler.passes.workarounds.copy_shared_targets import CopySharedTargets
from callmodule._compiler.passes.workarounds.crop_first import CropFirst
from callmodule._compiler.passes.workarounds.flatten_products import FlattenProducts
from callmodule._compiler.passes.workarounds.guard_reductions import GuardReductions
from callmodule._compiler.passes.workarounds.pair_channels import PairChannels


def rewrite(module: ir.Module, names: Collection[str]) -> None:
    """Run the passes with these names on a static module."""
    every = (
        CropFirst(),
        PairChannels(),
        ClampNestedStarts(),
        GuardReductions(),
        FlattenProducts(),
        CopySharedTargets(),
    )
    for each in every:
        if each.name in names:
            each.run(module)
