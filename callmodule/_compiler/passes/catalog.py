"""The passes by name, for `callmodule opt` and for the pass reference."""

import dataclasses
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any, get_args, get_origin, get_type_hints

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.bind_dimensions import BindDimensions
from callmodule._compiler.passes.bind_platform import BindPlatform
from callmodule._compiler.passes.cpu.channels_last import ChannelsLast
from callmodule._compiler.passes.cpu.gather_windows import GatherWindows
from callmodule._compiler.passes.cpu.mark_kernels import MarkKernels
from callmodule._compiler.passes.cpu.pack_weights import PackWeights
from callmodule._compiler.passes.cpu.pad_convolutions import PadConvolutions
from callmodule._compiler.passes.cpu.store_lower_precision import StoreLowerPrecision
from callmodule._compiler.passes.cpu.unroll_loops import UnrollLoops
from callmodule._compiler.passes.cpu.unroll_windows import UnrollWindows
from callmodule._compiler.passes.cpu.use_lower_precision import UseLowerPrecision
from callmodule._compiler.passes.drop_assertions import DropAssertions
from callmodule._compiler.passes.drop_shardings import DropShardings
from callmodule._compiler.passes.expose_checks import ExposeChecks
from callmodule._compiler.passes.flatten_signature import FlattenSignature
from callmodule._compiler.passes.fold_branches import FoldBranches
from callmodule._compiler.passes.foreign.choose_entry import ChooseEntry
from callmodule._compiler.passes.foreign.drop_foreign_attributes import DropForeignAttributes
from callmodule._compiler.passes.foreign.expand_gemms import ExpandGemms
from callmodule._compiler.passes.foreign.expose_sizes import ExposeSizes
from callmodule._compiler.passes.foreign.hide_padding import HidePadding
from callmodule._compiler.passes.foreign.inline_globals import InlineGlobals
from callmodule._compiler.passes.foreign.legalize_mhlo import LegalizeMhlo
from callmodule._compiler.passes.foreign.legalize_shapes import LegalizeShapes
from callmodule._compiler.passes.foreign.lower_quantized import LowerQuantized
from callmodule._compiler.passes.foreign.pad_to_bounds import PadToBounds
from callmodule._compiler.passes.forward_invariants import ForwardInvariants
from callmodule._compiler.passes.freeze_arguments import FreezeArguments
from callmodule._compiler.passes.if_conversion import IfConversion
from callmodule._compiler.passes.inline_calls import InlineCalls
from callmodule._compiler.passes.inline_resources import InlineResources
from callmodule._compiler.passes.isolate_assertions import IsolateAssertions
from callmodule._compiler.passes.layouts.merge_products import MergeProducts
from callmodule._compiler.passes.layouts.store_weight_layouts import StoreWeightLayouts
from callmodule._compiler.passes.lift_weights import LiftWeights
from callmodule._compiler.passes.map_rows import MapRows
from callmodule._compiler.passes.mask_padding import MaskPadding
from callmodule._compiler.passes.pin_size_arithmetic import PinSizeArithmetic
from callmodule._compiler.passes.refine_shapes import RefineShapes
from callmodule._compiler.passes.refuse_unsupported import RefuseUnsupported
from callmodule._compiler.passes.reset_boundary import ResetBoundary
from callmodule._compiler.passes.upgrade_kernels import UpgradeKernels
from callmodule._compiler.passes.validate import Validate
from callmodule._compiler.passes.workarounds.clamp_nested_starts import ClampNestedStarts
from callmodule._compiler.passes.workarounds.copy_shared_targets import CopySharedTargets
from callmodule._compiler.passes.workarounds.crop_first import CropFirst
from callmodule._compiler.passes.workarounds.flatten_products import FlattenProducts
from callmodule._compiler.passes.workarounds.guard_reductions import GuardReductions
from callmodule._ir import parsing
from callmodule._xla import mlir
from callmodule.errors import CallModuleError, listed

PASSES: dict[str, Any] = {
    kind.name: kind
    for kind in (
        BindDimensions,
        BindPlatform,
        ChannelsLast,
        ChooseEntry,
        ClampNestedStarts,
        CopySharedTargets,
        CropFirst,
        DropAssertions,
        DropForeignAttributes,
        DropShardings,
        ExpandGemms,
        ExposeChecks,
        ExposeSizes,
        FlattenProducts,
        FlattenSignature,
        FoldBranches,
        ForwardInvariants,
        FreezeArguments,
        GatherWindows,
        GuardReductions,
        HidePadding,
        IfConversion,
        InlineCalls,
        InlineGlobals,
        InlineResources,
        IsolateAssertions,
        LegalizeMhlo,
        LegalizeShapes,
        LiftWeights,
        LowerQuantized,
        MapRows,
        MarkKernels,
        MaskPadding,
        MergeProducts,
        PackWeights,
        PadConvolutions,
        PadToBounds,
        PinSizeArithmetic,
        RefineShapes,
        RefuseUnsupported,
        ResetBoundary,
        StoreLowerPrecision,
        StoreWeightLayouts,
        UnrollLoops,
        UnrollWindows,
        UpgradeKernels,
        UseLowerPrecision,
        Validate,
    )
}
"""In alphabetical order. `pipeline.py` has the order in which the runtime applies them."""


@dataclasses.dataclass(frozen=True)
class _Native:
    pipeline: str

    def run(self, module: ir.Module) -> None:
        parsing.run_native(module, self.pipeline)


def options_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name.replace("_", "-"): field for field in dataclasses.fields(kind)}


def create(name: str, options: str) -> Pass | _Native:
    """One of our passes, or one of MLIR's or StableHLO's. `options` is `name=value` pairs, separated by spaces."""
    if name not in PASSES:
        return _native(name, options)
    fields, hints, values = options_of(PASSES[name]), get_type_hints(PASSES[name]), {}
    try:
        for key, _, text in (word.partition("=") for word in shlex.split(options)):
            if key not in fields:
                raise CallModuleError(f"--{name} has no option {key!r}; it has: {listed(fields)}")
            values[fields[key].name] = _value(text, hints[fields[key].name])
        created: Pass = PASSES[name](**values)
    except (ValueError, TypeError, KeyError) as error:
        raise CallModuleError(f"bad options for --{name}: {error}") from None
    return created


def _value(text: str, kind: Any) -> Any:
    items = [item for item in re.split(r",(?![^\[]*\])", text) if item]
    if get_origin(kind) is Mapping:
        key_kind, value_kind = get_args(kind)
        pairs = (item.partition(":") for item in items)
        return {key_kind(key): int(value) if value_kind is int else json.loads(value) for key, _, value in pairs}
    if get_origin(kind) is tuple:
        return tuple(_value(item, get_args(kind)[0]) for item in items)
    if kind is bool:
        return {"": True, "true": True, "1": True, "false": False, "0": False}[text.lower()]
    return int(text) if kind is int or (kind is not str and re.fullmatch(r"-?[0-9]+", text)) else text


def _native(name: str, options: str) -> _Native:
    text = f"{name}{{{options}}}" if options else name
    with mlir.context():
        # Most of StableHLO's passes run on functions, and MLIR does not nest them by itself.
        for pipeline in (text, f"func.func({text})"):
            try:
                mlir.pass_manager(pipeline)
                return _Native(pipeline)
            except ValueError as error:
                is_unknown = isinstance(error, mlir.UnknownPass)
    if is_unknown:
        raise CallModuleError(f"there is no pass {name!r}, here or in this jaxlib; --list-passes shows ours")
    raise CallModuleError(f"bad options for --{name}: {options}")
