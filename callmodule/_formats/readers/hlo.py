"""HLO as text or as a proto, from before or after XLA's optimizations."""

from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._core import limits
from callmodule._core.program import Description, Export, Format, Origin, ReadOptions
from callmodule._core.signature import Signature
from callmodule._core.tree import LEAF, Tree, call_tree
from callmodule._formats import texts
from callmodule._formats.hlo import checks, schema, text_reader
from callmodule._formats.hlo.module import Module
from callmodule._formats.hlo.unoptimize import unoptimized
from callmodule._formats.protos import Message
from callmodule._formats.readers import stablehlo
from callmodule._ir import parsing
from callmodule._xla import hlo, mlir
from callmodule.errors import CallModuleError, gist

_TOKEN = 17
_ACROSS_DEVICES = ("all-", "ragged-all", "collective-", "reduce-scatter", "partition-id", "replica-id")


def recognises(data: bytes) -> bool:
    return text_reader.looks_like_hlo(data) or schema.find_module(data) is not None


def read(data: bytes, options: ReadOptions) -> Export:
    convention = stablehlo.convention_from(options)
    found = schema.find_module(data)
    proto = unoptimized(Module.from_proto(data) if found else Module.parse(texts.decode(data)))
    _check_depth(proto)
    _check_one_device(proto)
    parameters, result = checks.interface(next(c for c in proto.computations if c.id == proto.entry_id))
    try:
        converted = hlo.to_stablehlo(proto.SerializeToString())
    except hlo.Failure as error:
        raise CallModuleError(f"XLA cannot convert the HLO module to StableHLO: {gist(error)}") from None
    with mlir.context():
        try:
            module = parsing.parse(converted, verified_by_writer=False)
        except CallModuleError as error:
            is_bounded = any(any(i.shape.is_dynamic) for each in proto.computations for i in each.instructions)
            fault = "has bounded sizes that XLA cannot convert to StableHLO" if is_bounded else "is not valid"
            raise CallModuleError(f"the HLO module {fault}: {error}") from None
        _drop_layouts(module)
        # The conversion flattens tuples, so their nesting comes from the entry computation.
        flat = stablehlo.signature_of(module, convention)
        in_tree = call_tree(_tuple(parameters[convention.leading_arguments :]))
        inputs, outputs = ([(spec.shape, spec.dtype) for spec in specs] for specs in (flat.inputs, flat.outputs))
        signature = Signature.from_types(inputs, outputs, in_tree, _tree(result))
        origin = Origin(found.format if found else Format.HLO_TEXT)
        description = Description(convention, signature, origin, stablehlo.device_count(module))
        return Export(mlir.bytecode(module), description)


def _check_one_device(proto: Message) -> None:
    """A proto does not say how many devices it is for, and on one, a collective would silently do nothing."""
    for instruction in (i for computation in proto.computations for i in computation.instructions):
        is_manual = instruction.target in ("SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape")
        if is_manual or instruction.opcode.startswith(_ACROSS_DEVICES):
            raise CallModuleError(
                f"instruction {instruction.name} ({instruction.target or instruction.opcode}) works across devices, "
                "and HLO runs on one. Export the model with jax.export, or as StableHLO"
            )


class _Extent(NamedTuple):
    """Of a computation with all that it calls."""

    region_depth: int
    call_depth: int
    inlined_ops: int


def _check_depth(proto: Message) -> None:
    """The conversion recurses through calls, and copies a computation into every region that uses it."""
    extents: dict[int, _Extent] = {}
    for computation in proto.computations:
        regions, chain, size = 0, 0, len(computation.instructions)
        for instruction in computation.instructions:
            for callee in (extents[called] for called in instruction.called_ids):
                regions = max(regions, callee.region_depth + (instruction.opcode != "call"))
                chain = max(chain, callee.call_depth + 1)
                size += callee.inlined_ops
        extents[computation.id] = _Extent(regions, chain, size)
        if why := limits.exceeded(regions, chain, size):
            raise CallModuleError(f"in {computation.name}, {why}")


def _tuple(shapes: list[Message]) -> Tree:
    return Tree("tuple", tuple(_tree(shape) for shape in shapes if shape.element_type != _TOKEN))


def _tree(shape: Message) -> Tree:
    if shape.element_type in (schema.TUPLE, _TOKEN):
        return _tuple(list(shape.items))
    return LEAF


def _drop_layouts(module: ir.Module) -> None:
    for op in ir.walk(module):
        ir.drop_attributes(op, "xla_shape", "result_layout", "source_layout")
