"""A static, single-platform module that any PJRT runtime can compile."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from callmodule import convert, ir, parsing, pipeline, signature
from callmodule._xla import hlo, mlir
from callmodule.convention import Convention
from callmodule.dtypes import Array
from callmodule.errors import ArgumentError, CallModuleError, gist, listed
from callmodule.passes.freeze_arguments import FreezeArguments
from callmodule.passes.lift_weights import LiftWeights
from callmodule.program import Description, Origin, Program
from callmodule.runtime.arguments import conform
from callmodule.signature import Shapes, Signature, Spec

FORMATS = ("artifact", "text", "hlo", "hlo-proto")


def specialize(
    program: Program, shapes: Shapes, platform: str, freeze: Mapping[int, Any], split_weights: bool, format: str
) -> Program:
    """Its main takes the flat inputs that are not in `freeze`, unused ones too, and then any split weights."""
    if format not in FORMATS:
        raise CallModuleError(f"unknown format {format!r}; use one of: {listed(FORMATS)}")
    description, platform = program._description, platform.lower()
    if format.startswith("hlo") and description.device_count > 1:
        raise CallModuleError("HLO cannot carry a model for several devices; use the format artifact or text")
    specs, kept = description.signature.inputs, description.signature.kept
    frozen = {at: np.asarray(conform(value, specs[at])) for at, value in freeze.items()}
    examples = signature.complete(specs, frozen, shapes)
    all_shapes = [signature.shape_of(example) for example in examples]
    with parsing.opened(program.module) as original:
        # The weights stay out while the module is refined, which would copy them several times.
        prepared, lifted = pipeline.prepare(original, description, platform, precompute=False)
        for at in (kept[index] for index in prepared.size_inputs):
            if isinstance(examples[at], tuple):
                raise ArgumentError(f"the value of {specs[at].name} decides shapes, so it must be frozen")
            frozen[at] = np.asarray(examples[at])
        sizes = {index: frozen[kept[index]] for index in prepared.size_inputs}
        pipeline.check_shapes(prepared, description, all_shapes, sizes)
        module = parsing.parse(prepared.module)
        pipeline.specialize(module, [(all_shapes[at], specs[at].dtype) for at in kept], sizes)
        passed = [at for index, at in enumerate(kept) if index not in sizes]
        values = {index: frozen[at] for index, at in enumerate(passed) if at in frozen}
        values |= {len(passed) + index: lifted.constants[at] for index, at in enumerate(lifted.arguments)}
        FreezeArguments(values).run(module)
        free = {at: spec._replace(shape=all_shapes[at]) for at, spec in enumerate(specs) if at not in frozen}
        _take_every_input(ir.main(module), [at for at in passed if at in free], free)
        weights = _split_weights(module) if split_weights else []
        return _program(module, description, platform, list(free.values()), weights, format)


def _take_every_input(main: ir.Op, taken: Sequence[int], inputs: Mapping[int, Spec]) -> None:
    """Put back the arguments that the exporter dropped, since a bare module cannot say which those were."""
    attributes = dict(zip(taken, ir.boundary_attributes(main, "arg"), strict=True))
    added = ir.append_arguments(main, [ir.tensor_type(spec.shape, spec.dtype) for spec in inputs.values()])
    arguments = dict(zip(inputs, added, strict=True))
    ir.replace_arguments(main, {index: arguments[at] for index, at in enumerate(taken)})
    ir.set_boundary_attributes(main, "arg", [attributes.get(at, {}) for at in inputs])


def _split_weights(module: ir.Module) -> list[Array]:
    lifted = LiftWeights(precompute=False).run(module)
    return [np.array(lifted.constants[at]) for at in lifted.arguments]


def _program(
    module: ir.Module, old: Description, platform: str, inputs: list[Spec], weights: list[Array], format: str
) -> Program:
    # These are the names that `load` gives a bare module's arguments, so that `bind` takes the weights as they are.
    named = {f"arg{len(inputs) + index}": weight for index, weight in enumerate(weights)}
    inputs += [Spec(name, weight.shape, weight.dtype) for name, weight in named.items()]
    types = ir.result_types(ir.main(module))
    outputs = [
        spec._replace(shape=ir.shape_of(type_)) for spec, type_ in zip(old.signature.outputs, types, strict=True)
    ]
    flat = Signature.from_types([spec[1:] for spec in inputs], [spec[1:] for spec in outputs])
    new = flat._replace(inputs=tuple(inputs), outputs=tuple(outputs))
    description = Description(Convention(platforms=(platform,)), new, Origin(format), old.device_count)
    return Program(_serialized(module, format), description, named)


def _serialized(module: ir.Module, format: str) -> bytes:
    parsing.run_native(module, "func.func(chlo-legalize-to-stablehlo),canonicalize")
    if format == "text":
        return str(module.operation.get_asm()).encode()
    data = mlir.bytecode(module)
    if format == "artifact":
        try:
            return convert.artifact(data, mlir.widely_read_version())
        except CallModuleError:
            return convert.artifact(data, mlir.newest_version())
    try:
        proto = hlo.from_stablehlo(data)
        return proto if format == "hlo-proto" else hlo.to_text(proto).encode()
    except hlo.Failure as error:
        raise CallModuleError(f"XLA cannot convert the module to HLO: {gist(error)}") from None
