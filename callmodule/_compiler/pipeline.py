"""The order of the passes: once for a platform, then once for each set of shapes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler import outside_weights
from callmodule._compiler.analysis import boundary, size_inputs
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.bind_dimensions import BindDimensions
from callmodule._compiler.passes.bind_platform import BindPlatform
from callmodule._compiler.passes.drop_assertions import DropAssertions
from callmodule._compiler.passes.drop_shardings import DropShardings
from callmodule._compiler.passes.flatten_signature import FlattenSignature
from callmodule._compiler.passes.fold_branches import FoldBranches
from callmodule._compiler.passes.forward_invariants import ForwardInvariants
from callmodule._compiler.passes.freeze_arguments import FreezeArguments
from callmodule._compiler.passes.if_conversion import IfConversion
from callmodule._compiler.passes.inline_calls import InlineCalls
from callmodule._compiler.passes.inline_resources import InlineResources
from callmodule._compiler.passes.isolate_assertions import IsolateAssertions
from callmodule._compiler.passes.lift_weights import Lifted, LiftWeights
from callmodule._compiler.passes.pin_size_arithmetic import PinSizeArithmetic
from callmodule._compiler.passes.refine_shapes import AssertionFailure, RefineShapes, StaysDynamic
from callmodule._compiler.passes.refuse_unsupported import RefuseUnsupported
from callmodule._compiler.passes.reset_boundary import ResetBoundary
from callmodule._compiler.passes.upgrade_kernels import UpgradeKernels
from callmodule._compiler.passes.validate import Validate
from callmodule._core.program import (
    HLO_FORMATS,
    Description,
    Export,
    Format,
    Interface,
    Masking,
    Parameter,
    Prepared,
    Request,
    Tuning,
)
from callmodule._core.signature import ArrayType, Shape, Spec, solve
from callmodule._ir import parsing
from callmodule._xla import mlir
from callmodule.errors import ArgumentError, DynamicShapeError

_SET_SIZE = "stablehlo.set_dimension_size"
_TUNABLE = tuple(f"stablehlo.{name}" for name in ("convolution", "dot_general", "dynamic_conv", "reduce_window"))
"""A module with none of these has nothing for the CPU's passes."""


def normalize(module: ir.Module, description: Description) -> None:
    """Leave plain StableHLO with a `main`. JAX writes nothing else, so its exports do not pay for the imports."""
    if description.origin.format is not Format.JAX_EXPORT:
        from callmodule._compiler import normalizing

        normalizing.normalize(module, description)


def bind_to_platform(module: ir.Module, description: Description, platform: str) -> None:
    """Leave one flat `main` for `platform` that takes the kept inputs, still polymorphic and with its weights."""
    normalize(module, description)
    convention, main = description.convention, ir.main(module)
    Validate(allow_mhlo=description.origin.format in HLO_FORMATS).run(module)
    sides = (ir.body(main).arguments.types[convention.leading_arguments :], ir.result_types(main))
    convention.check_tokens(*([index for index, type_ in enumerate(types) if ir.is_token(type_)] for types in sides))
    passes: list[Pass] = [
        *([DropAssertions(description.unchecked_functions)] if description.unchecked_functions else []),
        InlineResources(),
        BindPlatform(platform, convention.platforms, unchecked="platform" in convention.disabled_checks),
        BindDimensions(convention.dim_args_spec),
        InlineCalls(),
        FlattenSignature(),
        ForwardInvariants(),
        FoldBranches(),
        *([] if convention.enforces_assertions else [DropAssertions()]),
        *([DropShardings()] if description.device_count == 1 else []),
        ResetBoundary(),
        UpgradeKernels(),
        IfConversion(strict=True),
    ]
    for rewrite in passes:
        rewrite.run(module)
    parsing.run_native(module, "canonicalize,cse,symbol-dce")
    boundary.check(ir.main(module), description)
    RefuseUnsupported(description.device_count).run(module)
    ir.set_parameters(ir.main(module), [Parameter("input", position) for position in description.signature.kept])


def prepare(
    module: ir.Module,
    export: Export,
    platform: str,
    lift: LiftWeights,
    tuning: Tuning | None = None,
    cuda: int = 0,
    may_be_padded: bool = False,
) -> tuple[Prepared, Lifted]:
    """Do all that can be done without knowing the shapes. This uses up `module`, which is the export's.

    With `tuning`, the weights are stored for the CPU, or for a GPU of the compute capability `cuda`. If the result
    `is_tuned`, `cpu_tuning.rewrite_static` must follow `specialize`.
    """
    bind_to_platform(module, export.description, platform)
    if export.baked:
        outside_weights.bake(module, export.baked)
    # The tuning passes would drop a bound from the types that they make.
    has_bounds = export.description.origin.format is not Format.JAX_EXPORT and bool(ir.walk(module, _SET_SIZE))
    lifted, tuned = _lift(module, lift, None if has_bounds else tuning, cuda)
    outside_weights.put_back(module)
    if may_be_padded and not has_bounds and ir.walk(module, "stablehlo.get_dimension_size"):
        PinSizeArithmetic(float64=platform != "tpu").run(module)
    kernels = sorted({ir.target(op) for op in ir.walk(module, ir.CUSTOM_CALL)} | _recipe_kernels(lifted))
    if tuning and tuning.keeps_sources:
        ir.name_sources(module)
    else:
        parsing.run_native(module, "strip-debuginfo")
    lifted_module, shardy = mlir.bytecode(module), ir.uses_shardy(module)
    assertions = ir.custom_calls(module, "shape_assertion")
    messages = " ".join(ir.text(op, "error_message") for op in assertions)
    constraints = dict.fromkeys(re.findall(r"symbolic shape constraint (.*?)\. Expected", messages, re.DOTALL))
    deciding = size_inputs.find(ir.main(module))
    if assertions:
        IsolateAssertions().run(module)
    checks = mlir.bytecode(module) if assertions else b""
    return Prepared(
        lifted_module, checks, tuple(kernels), tuple(constraints), deciding, shardy, *tuned, has_bounds
    ), lifted


def _lift(
    module: ir.Module, lift: LiftWeights, tuning: Tuning | None, cuda: int
) -> tuple[Lifted, tuple[bool, int, int]]:
    """The weights, and the fields of `Prepared` that tell of the tuning."""
    if tuning is None or not ir.walk(module, *_TUNABLE):
        return lift.run(module), (False, 0, 0)
    if cuda:
        from callmodule._compiler import cuda_tuning

        return cuda_tuning.lift_weights(module, lift, tuning, cuda), (False, 0, 0)
    # Importing these passes would be a twentieth of a small model's start.
    from callmodule._compiler import cpu_tuning

    lowered, lifted = cpu_tuning.store_weights(module, tuning), lift.run(module)
    return lifted, (True, cpu_tuning.packable_bytes(module), lowered)


def _recipe_kernels(lifted: Lifted) -> set[str]:
    return {ir.target(op) for each in lifted.recipes for op in ir.walk(parsing.parse(each.module), ir.CUSTOM_CALL)}


def freeze(module: ir.Module, values: Mapping[Parameter, Any]) -> None:
    """Replace those of these parameters that main has with constants."""
    roles = ir.parameters(ir.main(module))
    FreezeArguments({index: values[role] for index, role in enumerate(roles) if role in values}).run(module)


def refine(module: ir.Module, request: Request) -> None:
    """Make a prepared module static. The inputs whose values decide shapes become constants."""
    main = ir.main(module)
    requested = [
        ArrayType(request.shapes[parameter.position], ir.dtype_of(type_))
        for parameter, type_ in zip(ir.parameters(main), ir.body(main).arguments.types, strict=True)
        if parameter.role == "input"
    ]
    freeze(
        module,
        {Parameter("input", at): np.reshape(elements, request.shapes[at]) for at, elements in request.size_values},
    )
    types = [
        ir.tensor_type(request.shapes[parameter.position], ir.dtype_of(type_))
        if parameter.role == "input" and not request.masked
        else type_
        for parameter, type_ in zip(ir.parameters(main), ir.body(main).arguments.types, strict=True)
    ]
    try:
        RefineShapes(tuple(map(str, types))).run(module)
    except AssertionFailure as error:
        raise ArgumentError(error.message) from None
    except ir.ModuleError as error:
        kind = DynamicShapeError if isinstance(error, StaysDynamic) else ArgumentError
        raise kind(f"for arguments ({', '.join(map(str, requested[:8]))}), {error.message}") from None


def check_shapes(prepared: Prepared, description: Description, request: Request) -> None:
    """Check the shapes against the module's assertions, whose messages are the better ones, and then its signature."""
    if prepared.assertions:
        with parsing.opened(prepared.assertions) as module:
            refine(module, request)
    if description.convention.checks_shapes:
        solve(description.signature.inputs, request.shapes)


def specialize(module: ir.Module, request: Request, specs: Sequence[Spec] = ()) -> None:
    """Make a prepared module ready to compile. Only a masked request needs the `specs` of its `Masking`."""
    if request.donated:
        roles, donated = ir.parameters(ir.main(module)), [Parameter("input", at) for at in request.donated]
        ResetBoundary(tuple(index for index, role in enumerate(roles) if role in donated)).run(module)
    if request.masked:
        _mask(module, request, specs)
    refine(module, request)
    IfConversion(strict=True).run(module)
    if request.stacked:
        from callmodule._compiler.passes.map_rows import MapRows

        roles = ir.parameters(ir.main(module))
        MapRows(request.stacked, tuple(at for at, each in enumerate(roles) if each.role != "weight")).run(module)


def _mask(module: ir.Module, request: Request, specs: Sequence[Spec]) -> None:
    from callmodule._compiler.passes.mask_padding import MaskPadding

    sizes = solve(specs, request.shapes, least=0)
    buckets = {name: sizes.pop(name) for name in request.masked}
    MaskPadding(tuple(f"[{','.join(map(str, spec.shape or ()))}]" for spec in specs), buckets, sizes).run(module)


def interface_of(module: ir.Module) -> Interface:
    """Of a static module. If its main lists no parameters, they are all inputs."""
    main = ir.main(module)
    arguments = tuple(map(ir.array_type, ir.body(main).arguments.types))
    roles = ir.parameters(main) if ir.has_parameters(main) else [Parameter("input", at) for at in range(len(arguments))]
    return Interface(tuple(roles), arguments, tuple(map(ir.array_type, ir.result_types(main))))


def result_shapes(prepared: Prepared, request: Request) -> tuple[Shape, ...]:
    with parsing.opened(prepared.module) as module:
        refine(module, request)
        return tuple(result.shape for result in interface_of(module).results)


def masking(prepared: Prepared, description: Description, specs: Sequence[Spec] = ()) -> Masking:
    from callmodule._compiler.analysis import shapes

    with parsing.opened(prepared.module) as module:
        return shapes.masking(module, description, prepared, specs)
