"""Weights whose values are outside the module: a bundle's constants, and bound inputs."""

from collections.abc import Mapping

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler import pipeline
from callmodule._compiler.analysis.fixed import WEIGHT_ELEMENTS
from callmodule._compiler.passes.inline_resources import InlineResources
from callmodule._compiler.passes.lift_weights import LiftWeights
from callmodule._core.program import Export, Parameter
from callmodule._core.weights import Weight
from callmodule._ir import parsing
from callmodule._xla import mlir
from callmodule.errors import CallModuleError, gist

_READ_BY_EVERY_JAXLIB = "1.17.0"
"""The newest StableHLO of the oldest jaxlib that callmodule runs on."""


def bake(module: ir.Module, weights: Mapping[int, Weight]) -> None:
    """Make these flat inputs weights of the module, and renumber the others."""
    main, values = ir.main(module), {}
    with ir.at_start(main):
        for index, (_, position) in enumerate(ir.parameters(main)):
            if (weight := weights.get(position)) is not None:
                is_small = weight.nbytes < WEIGHT_ELEMENTS * weight.dtype.itemsize
                value = ir.constant(np.asarray(weight)) if is_small else ir.placeholder(weight)
                values[index] = ir.cast(value, ir.body(main).arguments[index].type)
    ir.replace_arguments(main, values)
    left = [position for _, position in ir.parameters(main)]
    ir.set_parameters(main, [Parameter("input", at - sum(other < at for other in weights)) for at in left])
    # Tied weights become one.
    parsing.run_native(module, "cse")


def put_back(module: ir.Module) -> None:
    """Make constants of the placeholders that could not be lifted."""
    for op in ir.custom_calls(module, ir.PLACEHOLDER):
        if (weight := ir.weight_of(op)) is not None:
            with ir.before(op):
                ir.replace(op, [ir.constant(np.asarray(weight))])


def taken_out(export: Export) -> tuple[bytes, list[Weight]]:
    """The export's module as a portable artifact with placeholders, and their weights."""
    from callmodule._compiler.passes.foreign.legalize_mhlo import LegalizeMhlo

    found = list(export.constants)
    with parsing.opened_export(export) as module:
        pipeline.run(pipeline.normalizing(module, export.description), module)
        InlineResources().run(module)
        for op in filter(LiftWeights().is_weight, ir.walk(module, ir.CONSTANT)):
            found.append(Weight.of(ir.array_of(op)))
            with ir.before(op):
                ir.replace(op, [ir.placeholder(found[-1])])
        # MHLO and CHLO have no stable form, and their ops' attributes do change between releases.
        if any(op.name.startswith("mhlo.") for op in ir.walk(module)):
            LegalizeMhlo().run(module)
        if any(op.name.startswith("chlo.") and list(op.attributes) for op in ir.walk(module)):
            parsing.run_native(module, "func.func(chlo-legalize-to-stablehlo)")
        data = mlir.bytecode(module)
    for version in (_READ_BY_EVERY_JAXLIB, mlir.newest_version()):
        with parsing.opened(data) as module:
            try:
                return mlir.serialize(module, version), found
            except mlir.Rejection as error:
                cause = error.message
    raise CallModuleError(f"the module cannot be written as a portable artifact: {gist(cause)}")
