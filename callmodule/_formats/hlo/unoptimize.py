"""Undoing what XLA's optimizer did for one backend, so that a dump can be compiled again."""

import numpy as np

from callmodule._formats.hlo import schema
from callmodule._formats.hlo.module import Module
from callmodule._formats.protos import Message
from callmodule.errors import CallModuleError


def unoptimized(module: Module) -> Message:
    """The module's proto, with no schedule. Fusions become calls, and bitcasts the transposes and reshapes they imply.

    This adds a computation to `module` for each kind of bitcast.
    """
    proto = schema.MESSAGES["Module"].FromString(module.to_proto())
    helpers: dict[str, int] = {}
    for computation in proto.computations:
        shapes = {schema.local_id(i.id): i.shape for i in computation.instructions}
        for instruction in computation.instructions:
            instruction.ClearField("control_ids")
            if instruction.opcode == "fusion":
                instruction.opcode, instruction.fusion_kind, instruction.backend_config = "call", "", b""
            elif instruction.opcode == "copy" and instruction.shape.element_type != schema.TUPLE:
                instruction.opcode = "reshape" if instruction.shape.dimensions else "copy"
            elif instruction.opcode == "bitcast" and len(instruction.operand_ids) == 1:
                text = _bitcast(instruction, shapes[schema.local_id(instruction.operand_ids[0])])
                if text not in helpers:
                    helpers[text] = module.add(Module.parse(text).entry).id
                instruction.opcode, instruction.backend_config = "call", b""
                instruction.called_ids[:] = [helpers[text]]
        computation.is_fusion = False
    if helpers:
        # XLA wants each computation before its callers.
        extended = schema.MESSAGES["Module"].FromString(module.to_proto())
        ordered = [*(c for c in extended.computations if c.id in helpers.values()), *proto.computations]
        extended.ClearField("computations")
        extended.computations.extend(ordered)
        proto = extended
    proto.ClearField("schedule")
    proto.aliases = proto.donors = b""
    return proto


def _bitcast(instruction: Message, operand: Message) -> str:
    """A computation that lays its operand out as it lay in memory, and reads that memory as the result."""
    result = instruction.shape
    if operand.layout.tiles or result.layout.tiles or schema.TUPLE in (operand.element_type, result.element_type):
        raise CallModuleError(
            f"instruction {instruction.name}: a bitcast of a tuple or between tiled layouts, as in optimized TPU "
            "dumps, cannot be undone. Use the dump from before optimizations"
        )
    old, new = (schema.shape_text(shape).partition("[")[0] for shape in (operand, result))
    old_order, new_order = schema.major_to_minor(operand), schema.major_to_minor(result)
    stored = [operand.dimensions[axis] for axis in old_order]
    read = [result.dimensions[axis] for axis in new_order]
    old_count, new_count = int(np.prod(stored)), int(np.prod(read))
    # Between types of different widths, bitcast-convert adds or removes a last axis.
    before = [new_count, old_count // new_count] if old_count > new_count > 0 else [old_count]
    after = [old_count, new_count // old_count] if new_count > old_count > 0 else [new_count]
    if old == new and old_count != new_count:
        raise CallModuleError(f"instruction {instruction.name}: a bitcast cannot change the size of an array")
    back = np.argsort(new_order).tolist()
    return f"""HloModule bitcast
    ENTRY as_{new} {{
      operand = {schema.shape_text(operand)} parameter(0)
      stored = {old}{stored} transpose(operand), dimensions={{{str(old_order)[1:-1]}}}
      flat = {old}{before} reshape(stored)
      cast = {new}{after} {"reshape" if old == new else "bitcast-convert"}(flat)
      read = {new}{read} reshape(cast)
      ROOT result = {schema.shape_text(result)} transpose(read), dimensions={{{str(back)[1:-1]}}}
    }}"""
