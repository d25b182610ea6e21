"""The passes by name, for `callmodule opt` and for the pass reference."""

import dataclasses
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any, get_args, get_origin, get_type_hints

from callmodule import ir, parsing
from callmodule._xla import mlir
from callmodule.errors import CallModuleError, listed
from callmodule.passes import Pass
from callmodule.passes.bind_dimensions import BindDimensions
from callmodule.passes.bind_platform import BindPlatform
from callmodule.passes.drop_assertions import DropAssertions
from callmodule.passes.drop_shardings import DropShardings
from callmodule.passes.expose_checks import ExposeChecks
from callmodule.passes.flatten_signature import FlattenSignature
from callmodule.passes.fold_branches import FoldBranches
from callmodule.passes.forward_invariants import ForwardInvariants
from callmodule.passes.freeze_arguments import FreezeArguments
from callmodule.passes.if_conversion import IfConversion
from callmodule.passes.inline_calls import InlineCalls
from callmodule.passes.inline_resources import InlineResources
from callmodule.passes.isolate_assertions import IsolateAssertions
from callmodule.passes.lift_weights import LiftWeights
from callmodule.passes.pad_convolutions import PadConvolutions
from callmodule.passes.refine_shapes import RefineShapes
from callmodule.passes.refuse_unsupported import RefuseUnsupported
from callmodule.passes.reset_boundary import ResetBoundary
from callmodule.passes.upgrade_kernels import UpgradeKernels
from callmodule.passes.validate import Validate

PASSES: dict[str, Any] = {
    kind.name: kind
    for kind in (
        *(Validate, InlineResources, BindPlatform, BindDimensions, InlineCalls, FlattenSignature, ForwardInvariants),
        *(FoldBranches, DropAssertions, DropShardings, ResetBoundary, UpgradeKernels, IfConversion),
        *(
            RefuseUnsupported,
            LiftWeights,
            IsolateAssertions,
            FreezeArguments,
            RefineShapes,
            PadConvolutions,
            ExposeChecks,
        ),
    )
}
"""In the order that the runtime applies them."""


@dataclasses.dataclass(frozen=True)
class _Native:
    pipeline: str

    def run(self, module: ir.Module) -> None:
        parsing.run_native(module, self.pipeline)


def options_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name.replace("_", "-"): field for field in dataclasses.fields(kind)}


def create(name: str, options: str) -> Pass | _Native:
    """One of our passes, or one of MLIR's or StableHLO's. `options` is `name=value` pairs, apart by spaces."""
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
        return {int(key): json.loads(value) for key, _, value in (item.partition(":") for item in items)}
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
                problem = str(error)
    if "does not refer to a registered pass" in problem:
        raise CallModuleError(f"there is no pass {name!r}, here or in this jaxlib; --list-passes shows ours")
    raise CallModuleError(f"bad options for --{name}: {options}")
