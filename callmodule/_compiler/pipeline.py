"""The order of the passes, for every target. The module is valid between any two, so a run can be cut anywhere.

Each function yields a stretch of the order, and may look at the module to skip what it does not need. Passes that
few models need are imported where they are used, since importing them all would be a tenth of a small model's start.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Native, Pass
from callmodule._compiler.passes.bind_dimensions import BindDimensions
from callmodule._compiler.passes.bind_platform import BindPlatform
from callmodule._compiler.passes.drop_assertions import DropAssertions
from callmodule._compiler.passes.drop_shardings import DropShardings
from callmodule._compiler.passes.expand_ragged_dots import ExpandRaggedDots
from callmodule._compiler.passes.flatten_signature import FlattenSignature
from callmodule._compiler.passes.fold_branches import FoldBranches
from callmodule._compiler.passes.forward_invariants import ForwardInvariants
from callmodule._compiler.passes.freeze_arguments import FreezeArguments
from callmodule._compiler.passes.if_conversion import IfConversion
from callmodule._compiler.passes.inline_calls import InlineCalls
from callmodule._compiler.passes.inline_resources import InlineResources
from callmodule._compiler.passes.layouts.stored import Unmark
from callmodule._compiler.passes.lift_weights import LiftWeights
from callmodule._compiler.passes.pin_size_arithmetic import PinSizeArithmetic
from callmodule._compiler.passes.refine_shapes import AssertionFailure, RefineShapes, StaysDynamic
from callmodule._compiler.passes.reset_boundary import ResetBoundary
from callmodule._compiler.passes.upgrade_kernels import UpgradeKernels
from callmodule._compiler.passes.validate import Validate
from callmodule._core.log import log
from callmodule._core.program import HLO_FORMATS, Description, Format, Prepared, Request, Tuning
from callmodule._core.signature import Spec, describe, solve
from callmodule.errors import ArgumentError, DynamicShapeError

_PRODUCTS = ("stablehlo.convolution", "stablehlo.dot_general", "stablehlo.dynamic_conv")


class Target(NamedTuple):
    platform: str
    tuning: Tuning | None = None
    """Given for one CPU or one CUDA device."""
    cuda: int = 0
    """The major number of a GPU's compute capability."""
    may_be_padded: bool = False
    has_kernels: bool = False
    """Whether our own CPU kernels are to be used."""


def run(passes: Iterable[Pass], module: ir.Module) -> dict[str, Any]:
    """What each pass gave, by its name."""
    results = {each.name: each.run(module) for each in passes}
    log.debug("ran the passes: %s", ", ".join(results) or "none")
    return results


# Once for a target.


def normalizing(module: ir.Module, description: Description) -> Iterator[Pass]:
    """To plain StableHLO with a `main`. JAX writes nothing else, and a second run changes nothing."""
    if description.origin.format is Format.JAX_EXPORT:
        return
    from callmodule._compiler.passes.foreign import (
        choose_entry,
        declare_meshes,
        drop_foreign_attributes,
        drop_marks,
        expand_deprecated,
        expand_gemms,
        hide_padding,
        inline_globals,
        legalize_mhlo,
        legalize_shapes,
        lower_quantized,
        pad_to_bounds,
        quantization,
    )

    if description.entry in ir.functions(module):
        yield choose_entry.ChooseEntry(description.entry)
    every = ir.walk(module)
    names = {op.name for op in every}
    types = {type_ for op in every for type_ in op.results.types} | set(ir.body(ir.main(module)).arguments.types)
    if "ml_program.global" in names:
        yield inline_globals.InlineGlobals()
    if ir.mlir.Context.current.allow_unregistered_dialects:
        yield drop_foreign_attributes.DropForeignAttributes()
    if names & {"chlo.ragged_dot", "mhlo.ragged_dot"}:
        yield ExpandRaggedDots()
    if description.origin.format not in HLO_FORMATS and any(name.startswith("mhlo.") for name in names):
        yield legalize_mhlo.LegalizeMhlo()
    if any(map(quantization.is_quantized, types)):
        yield lower_quantized.LowerQuantized()
    if any(name.startswith(legalize_shapes.DIALECTS) for name in names):
        yield legalize_shapes.LegalizeShapes()
    if any(name.endswith(expand_deprecated.OPS) for name in names):
        yield expand_deprecated.ExpandDeprecated()
    if ir.CUSTOM_CALL in names:
        yield from (drop_marks.DropMarks(), expand_gemms.ExpandGemms())
    yield from (declare_meshes.DeclareMeshes(), pad_to_bounds.PadToBounds())
    # Refinement would take the bound for the size of a slice or a window's result.
    if any(map(ir.bounds_of, types)):
        yield hide_padding.HidePadding()


def binding(module: ir.Module, description: Description, platform: str) -> Iterator[Pass]:
    """To one flat `main` for `platform` that takes the kept inputs, still polymorphic and with its weights."""
    yield from normalizing(module, description)
    yield Validate(allow_mhlo=description.origin.format in HLO_FORMATS)
    convention, main = description.convention, ir.main(module)
    sides = (ir.body(main).arguments.types[convention.leading_arguments :], ir.result_types(main))
    convention.check_tokens(*([index for index, type_ in enumerate(types) if ir.is_token(type_)] for types in sides))
    if description.unchecked_functions:
        yield DropAssertions(description.unchecked_functions)
    if any("ragged_dot" in name for name in ir.functions(module)):  # A portable artifact has it as a composite.
        yield ExpandRaggedDots(keep_static=platform != "cpu")
    yield InlineResources()
    yield BindPlatform(platform, convention.platforms, unchecked="platform" in convention.disabled_checks)
    yield BindDimensions(convention.dim_args_spec)
    yield from (InlineCalls(), FlattenSignature(), ForwardInvariants(), FoldBranches())
    if not convention.enforces_assertions:
        yield DropAssertions()
    if description.device_count == 1:
        yield DropShardings()
    yield from (ResetBoundary(), UpgradeKernels(), IfConversion(strict=True), Native("canonicalize,cse,symbol-dce"))


def lifting(module: ir.Module, target: Target, lift: LiftWeights) -> Iterator[Pass]:
    """To a module whose weights are arguments, in the forms that the target's kernels read."""
    tuning = target.tuning
    if target.has_kernels:
        from callmodule._compiler.passes.cpu import (
            drop_identities,
            expand_batch_norms,
            generalize_products,
            recompose_erfc,
        )

        yield from (recompose_erfc.RecomposeErfc(), expand_batch_norms.ExpandBatchNorms())
        yield from (drop_identities.DropIdentities(), generalize_products.GeneralizeProducts())
    precision = tuning.precision if tuning is not None and not target.cuda else None
    if may_be_narrow := target.has_kernels or bool(precision):
        from callmodule._compiler.passes.cpu import widen_products

        yield widen_products.WidenProducts(tables=bool(precision))
    if tuning is not None and ir.walk(module, *_PRODUCTS, *["stablehlo.gather"] * may_be_narrow):
        from callmodule._compiler.passes.cpu import mark_kernels, store_lower_precision, store_panels
        from callmodule._compiler.passes.layouts import merge_products, store_weight_layouts

        if tuning.precision or not tuning.strict_numerics:
            yield store_weight_layouts.StoreWeightLayouts(target.cuda)
        if target.cuda and not tuning.strict_numerics:
            yield merge_products.MergeProducts(halves=True)
        elif precision or not tuning.strict_numerics:
            yield mark_kernels.MarkKernels()
        if precision:
            yield store_lower_precision.StoreLowerPrecision(precision)
            if not target.has_kernels:  # The rounded weights are then computed once, as float32.
                yield Unmark()
        yield store_panels.StorePanels() if target.has_kernels else Native("cse")
    yield lift
    if target.cuda:
        yield Unmark()


def pinning(module: ir.Module, target: Target) -> Iterator[Pass]:
    if target.may_be_padded and ir.walk(module, "stablehlo.get_dimension_size"):
        yield PinSizeArithmetic(float64=target.platform != "tpu")


# Once for a request.


class _RefineForCall(RefineShapes):
    """A failure is then the fault of the call's arguments."""

    arguments: str = ""

    def run(self, module: ir.Module) -> None:
        try:
            super().run(module)
        except AssertionFailure as error:
            raise ArgumentError(error.message) from None
        except ir.ModuleError as error:
            kind = DynamicShapeError if isinstance(error, StaysDynamic) else ArgumentError
            raise kind(f"for arguments ({self.arguments}), {error.message}") from None


def refining(module: ir.Module, request: Request) -> Iterator[Pass]:
    """To a static module. The inputs whose values decide shapes become constants."""
    main, values = ir.main(module), dict(request.size_values)
    inputs = [(index, at) for index, at in enumerate(ir.input_positions(main)) if at is not None]
    shown = ", ".join(
        describe(request.shapes[at], ir.dtype_of(ir.body(main).arguments[index].type)) for index, at in inputs[:8]
    )
    if values:
        yield FreezeArguments(
            {index: np.reshape(values[at], request.shapes[at]) for index, at in inputs if at in values}
        )
    # Masking has given the inputs their room already.
    pairs = zip(ir.input_positions(main), ir.body(main).arguments.types, strict=True)
    types = [
        old if at is None or request.masked else ir.tensor_type(request.shapes[at], ir.dtype_of(old))
        for at, old in pairs
    ]
    yield _RefineForCall(tuple(map(str, types)), shown)


def specializing(module: ir.Module, request: Request, specs: Sequence[Spec] = ()) -> Iterator[Pass]:
    """To a module that any compiler takes. Only a masked request needs the `specs` of its `Masking`."""
    if request.skipped:
        from callmodule._compiler.passes.skip_results import SkipResults

        yield SkipResults(request.skipped)
    if request.donated:
        positions = ir.input_positions(ir.main(module))
        yield ResetBoundary(tuple(index for index, at in enumerate(positions) if at in request.donated))
    if request.masked:
        from callmodule._compiler.passes.mask_padding import MaskPadding

        sizes = solve(specs, request.shapes)
        buckets = {name: sizes.pop(name) for name in request.masked}
        yield MaskPadding(tuple(f"[{','.join(map(str, spec.shape or ()))}]" for spec in specs), buckets, sizes)
    yield from refining(module, request)
    yield IfConversion(strict=True)
    if request.stacked:
        from callmodule._compiler.passes.map_rows import MapRows

        roles, positions = enumerate(ir.parameters(ir.main(module))), ir.input_positions(ir.main(module))
        mapped = tuple(index for index, each in roles if each.role != "weight")
        apart = tuple(positions.index(at) for at, _ in request.state if at in positions)
        yield MapRows(request.stacked, mapped, apart, tuple(result for _, result in request.state))


def tuning_for_cpu(module: ir.Module, tuning: Tuning, has_kernels: bool) -> Iterator[Pass]:
    from callmodule._compiler.passes.cpu import (
        channels_last,
        drop_identities,
        fold_padding,
        keep_tables,
        slice_gathers,
        unroll_loops,
        use_kernels,
    )

    if has_kernels and ir.walk(module, "stablehlo.while"):
        yield from (unroll_loops.UnrollLoops(), drop_identities.DropIdentities())
    if has_kernels:
        yield from (fold_padding.FoldPadding(), keep_tables.KeepTables(), slice_gathers.SliceGathers())
    if not tuning.strict_numerics:
        yield channels_last.ChannelsLast()
    if has_kernels:
        yield use_kernels.UseKernels()
    yield from (Unmark(), Native("cse"))


def compiling(
    module: ir.Module, prepared: Prepared, request: Request, specs: Sequence[Spec], tuning: Tuning
) -> Iterator[Pass]:
    yield from specializing(module, request, specs)
    if prepared.is_tuned:
        yield from tuning_for_cpu(module, tuning, prepared.has_kernels)
    if prepared.has_kernels and request.state:
        from callmodule._compiler.passes.cpu.round_products import RoundProducts

        yield RoundProducts()
    if prepared.has_bounds:
        from callmodule._compiler.passes.foreign import expose_sizes, hide_padding

        yield from (hide_padding.HidePadding(strict=True), expose_sizes.ExposeSizes())


def working_around(names: Collection[str]) -> Iterator[Pass]:
    """The last before XLA, for every static module: those of these names, which keep it clear of XLA's bugs."""
    from callmodule._compiler.passes.workarounds import (
        clamp_nested_starts,
        copy_shared_targets,
        crop_first,
        flatten_products,
        guard_divisions,
        guard_reductions,
        order_scans,
        pair_channels,
    )

    every: list[Pass] = [crop_first.CropFirst(), pair_channels.PairChannels(), clamp_nested_starts.ClampNestedStarts()]
    every += [guard_reductions.GuardReductions(), flatten_products.FlattenProducts()]
    every += [copy_shared_targets.CopySharedTargets(), guard_divisions.GuardDivisions(), order_scans.OrderScans()]
    yield from (each for each in every if each.name in names)
