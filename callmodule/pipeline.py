"""The order of the passes: once for a platform, then once for each set of shapes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from callmodule import ir, parsing
from callmodule._xla import mlir
from callmodule.errors import ArgumentError, CallModuleError
from callmodule.passes import Pass
from callmodule.passes.bind_dimensions import BindDimensions
from callmodule.passes.bind_platform import BindPlatform
from callmodule.passes.drop_assertions import DropAssertions
from callmodule.passes.drop_shardings import DropShardings
from callmodule.passes.flatten_signature import FlattenSignature
from callmodule.passes.fold_branches import FoldBranches
from callmodule.passes.forward_invariants import ForwardInvariants
from callmodule.passes.freeze_arguments import FreezeArguments
from callmodule.passes.if_conversion import IfConversion
from callmodule.passes.inline_calls import InlineCalls
from callmodule.passes.inline_resources import InlineResources
from callmodule.passes.isolate_assertions import IsolateAssertions
from callmodule.passes.lift_weights import Lifted, LiftWeights
from callmodule.passes.refine_shapes import AssertionFailure, RefineShapes
from callmodule.passes.refuse_unsupported import RefuseUnsupported
from callmodule.passes.reset_boundary import ResetBoundary
from callmodule.passes.upgrade_kernels import UpgradeKernels
from callmodule.passes.validate import Validate
from callmodule.program import Description, Prepared, Verdict
from callmodule.signature import ArrayType, Shape, describe, solve


def bind_to_platform(module: ir.Module, description: Description, platform: str) -> None:
    """Leave one flat `main` for `platform` that takes the kept inputs, still polymorphic and with its weights."""
    convention, main = description.convention, ir.main(module)
    Validate(allow_mhlo=description.origin.format.startswith("HLO")).run(module)
    sides = (ir.body(main).arguments.types[convention.leading_arguments :], ir.result_types(main))
    convention.check_tokens(*([index for index, type_ in enumerate(types) if ir.is_token(type_)] for types in sides))
    passes: list[Pass] = [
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
    _check_signature(main=ir.main(module), description=description)
    RefuseUnsupported(description.device_count).run(module)


def _check_signature(main: ir.Op, description: Description) -> None:
    """XLA runs anything with the right byte size, so a signature that misdescribes its module must not pass."""
    signature = description.signature
    inputs = [signature.inputs[index] for index in signature.kept]
    for what, specs, types in (
        ("arguments", inputs, ir.body(main).arguments.types),
        ("results", signature.outputs, ir.result_types(main)),
    ):
        if len(specs) != len(types):
            raise CallModuleError(f"the signature has {len(specs)} {what}, but main has {len(types)}")
        for spec, type_ in zip(specs, types, strict=True):
            shape = ir.shape_of(type_)
            agrees = None in (spec.shape, shape) or (
                len(spec.shape or ()) == len(shape or ())
                and all(a == b or str in (type(a), type(b)) for a, b in zip(spec.shape or (), shape or (), strict=True))
            )
            if (
                description.device_count > 1
                and None not in (shape, spec.shape)
                and len(shape or ()) > len(spec.shape or ())
            ):
                raise CallModuleError(
                    f"{spec} is a {type_} in main, which is how JAX exports an unreduced array: each device has a "
                    "part of a sum, and a caller has whole arrays. Export the function with it replicated or sharded"
                )
            if spec.dtype != ir.dtype_of(type_) or not agrees:
                raise CallModuleError(f"the signature says {spec}, but main has {type_} there")


def prepare(
    module: ir.Module, description: Description, platform: str, precompute: bool = True
) -> tuple[Prepared, Lifted]:
    """All that can be done without knowing the shapes."""
    bind_to_platform(module, description, platform)
    lifted = LiftWeights(precompute=precompute).run(module)
    kernels = sorted({ir.target(op) for op in ir.walk(module, ir.CUSTOM_CALL)} | _recipe_kernels(lifted))
    parsing.run_native(module, "strip-debuginfo")
    lifted_module, shardy = mlir.bytecode(module), ir.uses_shardy(module)
    assertions = ir.custom_calls(module, "shape_assertion")
    messages = " ".join(ir.text(op, "error_message") for op in assertions)
    constraints = dict.fromkeys(re.findall(r"symbolic shape constraint (.*?)\. Expected", messages, re.DOTALL))
    size_inputs = tuple(at for at in _size_inputs(ir.main(module)) if at < len(description.signature.kept))
    if assertions:
        IsolateAssertions().run(module)
    checks = mlir.bytecode(module) if assertions else b""
    return Prepared(lifted_module, checks, tuple(kernels), tuple(constraints), size_inputs, shardy), lifted


def _recipe_kernels(lifted: Lifted) -> set[str]:
    return set(map(ir.target, ir.walk(parsing.parse(lifted.recipe), ir.CUSTOM_CALL))) if lifted.recipe else set()


def _size_inputs(main: ir.Op) -> tuple[int, ...]:
    """The arguments whose values decide a shape, so that each value needs its own compile."""
    candidates = {
        argument: index
        for index, argument in enumerate(ir.body(main).arguments)
        if re.fullmatch(r"tensor<(\d\d?x)?u?i(32|64)>", str(argument.type))
    }
    pending = [value for op in ir.walk(main) for value in _deciding_operands(op)] if candidates else []
    seen = set()
    while pending:
        value = pending.pop()
        op = ir.producer(value)
        if value not in seen and op is not None and op.name != "stablehlo.get_dimension_size":
            pending += op.operands
        seen.add(value)
    return tuple(index for argument, index in candidates.items() if argument in seen)


def _deciding_operands(op: ir.Op) -> list[ir.Value]:
    operands = ir.shape_operands(op)
    if op.name == "stablehlo.real_dynamic_slice":
        # A slice from `start` to `start + size` has the same shape wherever it starts.
        start, limit, strides = operands
        adding = ir.producer(limit)
        if adding is not None and adding.name == "stablehlo.add" and start in list(adding.operands):
            return [strides, *(value for value in adding.operands if value != start)]
    return operands


def refine(module: ir.Module, types: Sequence[ArrayType], frozen: Mapping[int, Any]) -> None:
    """Make the module static for arguments of these types. The `frozen` ones leave the signature."""
    FreezeArguments(frozen).run(module)
    remaining = [ir.tensor_type(*type_) for index, type_ in enumerate(types) if index not in frozen]
    try:
        RefineShapes(tuple(map(str, remaining))).run(module)
    except AssertionFailure as error:
        raise ArgumentError(error.message) from None
    except ir.ModuleError as error:
        raise ArgumentError(f"for arguments ({', '.join(describe(*t) for t in types[:8])}), {error.message}") from None


def check_shapes(
    prepared: Prepared, description: Description, shapes: Sequence[Shape], frozen: Mapping[int, Any]
) -> None:
    """Hold the shapes of all the flat inputs against the module's assertions, and then against its signature."""
    inputs = description.signature.inputs
    if prepared.assertions:
        with parsing.opened(prepared.assertions) as module:
            refine(module, [(shapes[index], inputs[index].dtype) for index in description.signature.kept], frozen)
    if description.convention.checks_shapes:
        solve(inputs, shapes)


def specialize(
    module: ir.Module, types: Sequence[ArrayType], frozen: Mapping[int, Any], donate: Sequence[int] = ()
) -> None:
    """Make a prepared module ready to compile."""
    if donate:
        ResetBoundary(tuple(donate)).run(module)
    refine(module, types, frozen)
    IfConversion(strict=True).run(module)


def result_shapes(prepared: Prepared, types: Sequence[ArrayType], frozen: Mapping[int, Any]) -> list[Shape]:
    with parsing.opened(prepared.module) as module:
        refine(module, types, frozen)
        return [tuple(type_.shape) for type_ in ir.result_types(ir.main(module))]


def row_verdicts(prepared: Prepared, description: Description) -> dict[str, Verdict]:
    from callmodule.analysis import rows

    with parsing.opened(prepared.module) as module:
        return rows.verdicts(module, description, prepared)
