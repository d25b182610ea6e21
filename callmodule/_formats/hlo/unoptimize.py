"""Undoing what XLA's optimizer did for one backend, so that a dump can be compiled again."""

from collections.abc import Iterator, Mapping

import numpy as np

from callmodule._formats.hlo import schema
from callmodule._formats.hlo.module import Module
from callmodule._formats.protos import Message
from callmodule.errors import CallModuleError

_CURE = "Use the dump from before optimizations, whose name has before_optimizations"


def unoptimized(module: Module) -> Message:
    """The module's proto, with no schedule. Fusions become calls, and bitcasts the transposes and reshapes they imply.

    This adds a computation to `module` for each kind of bitcast.
    """
    proto = schema.MESSAGES["Module"].FromString(module.to_proto())
    helpers: dict[str, int] = {}

    def call(instruction: Message, text: str) -> None:
        if text not in helpers:
            helpers[text] = module.add(Module.parse(text).entry).id
        instruction.opcode, instruction.backend_config = "call", b""
        instruction.called_ids[:] = [helpers[text]]

    for computation in proto.computations:
        shapes = {schema.local_id(i.id): i.shape for i in computation.instructions}
        for instruction in computation.instructions:
            instruction.ClearField("control_ids")
            if instruction.opcode == "fusion":
                instruction.opcode, instruction.fusion_kind, instruction.backend_config = "call", "", b""
            elif instruction.opcode == "copy" and instruction.shape.element_type != schema.TUPLE:
                instruction.opcode = "reshape" if instruction.shape.dimensions else "copy"
            elif instruction.opcode in ("copy-start", "copy-done"):
                operand = shapes[schema.local_id(instruction.operand_ids[0])]
                call(instruction, _copy(instruction, operand))
            elif instruction.opcode in ("async-start", "async-update", "async-done"):
                _make_synchronous(instruction, shapes)
            elif instruction.opcode == "bitcast" and len(instruction.operand_ids) == 1:
                call(instruction, _bitcast(instruction, shapes[schema.local_id(instruction.operand_ids[0])]))
            elif instruction.target.startswith("__cublas$") and b"BIAS" in instruction.backend_config:
                _require_row_major(instruction)
        computation.is_fusion = False
    for shape in _shapes(proto):
        if shape.layout.tiles or shape.layout.memory_space or shape.layout.element_bits:
            order = list(shape.layout.minor_to_major)
            shape.layout.Clear()
            shape.layout.minor_to_major.extend(order)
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


def _shapes(proto: Message) -> Iterator[Message]:
    programs = [proto.program_shape, *(computation.program_shape for computation in proto.computations)]
    pending = [instruction.shape for computation in proto.computations for instruction in computation.instructions]
    pending += [shape for program in programs for shape in (*program.parameters, program.result)]
    while pending:
        yield (shape := pending.pop())
        pending += shape.items


def _copy(instruction: Message, operand: Message) -> str:
    """The start of a copy gives the copy, its source and a counter."""
    shape = schema.shape_text(instruction.shape)
    end = (
        f"{shape} get-tuple-element(operand), index=0"
        if instruction.opcode == "copy-done"
        else f"{shape} tuple(operand, operand, zero)"
    )
    return f"""HloModule copy
    ENTRY {instruction.opcode} {{
      operand = {schema.shape_text(operand)} parameter(0)
      zero = u32[] constant(0)
      ROOT result = {end}
    }}"""


def _make_synchronous(instruction: Message, shapes: Mapping[int, Message]) -> None:
    """The start does all the work, and the later steps hand its result on."""
    if instruction.opcode == "async-start":
        result = type(instruction.shape).FromString(instruction.shape.items[1].SerializeToString())
        instruction.opcode = "call"
    else:
        result = shapes[schema.local_id(instruction.operand_ids[0])]
        instruction.opcode = "opt-barrier"
        del instruction.called_ids[:]
    instruction.shape.CopyFrom(result)
    instruction.backend_config = b""


def _require_row_major(gemm: Message) -> None:
    """cuBLAS adds a bias along the axis that is last in memory, and layouts do not outlive the conversion."""
    result = gemm.shape.items[0] if gemm.shape.items else gemm.shape
    if schema.major_to_minor(result)[-1:] != [len(result.dimensions) - 1]:
        raise CallModuleError(f"instruction {gemm.name} adds a bias to a transposed product. {_CURE}")


def _keeps_tiles(operand: Message, result: Message) -> bool:
    """Whether a bitcast means what it would with no tiles: it leaves the tiled axes alone, or merges whole tiles."""
    if not operand.layout.tiles and not result.layout.tiles:
        return True
    old, new = ([shape.dimensions[axis] for axis in schema.major_to_minor(shape)] for shape in (operand, result))
    if operand.layout.tiles != result.layout.tiles or operand.element_type != result.element_type:
        return False
    tile = list(schema.MESSAGES["Tile"].FromString(operand.layout.tiles[0]).sizes)
    if old[-len(tile) :] == new[-len(tile) :]:
        return True
    rows = [sizes[-len(tile)] if len(sizes) >= len(tile) else 1 for sizes in (old, new)]
    return (
        len(tile) <= 2
        and old[1 - len(tile) or len(old) :] == new[1 - len(tile) or len(new) :]
        and not any(n % tile[0] for n in rows)
    )


def _bitcast(instruction: Message, operand: Message) -> str:
    """A computation that lays its operand out as it lay in memory, and reads that memory as the result."""
    result = instruction.shape
    if schema.TUPLE in (operand.element_type, result.element_type) or not _keeps_tiles(operand, result):
        raise CallModuleError(
            f"instruction {instruction.name}: a bitcast of a tuple, or one that regroups the tiles of a tiled "
            f"layout, cannot be undone. {_CURE}"
        )
    if any(operand.is_dynamic) or any(result.is_dynamic):
        raise CallModuleError(f"instruction {instruction.name}: a bitcast of a bounded size cannot be undone. {_CURE}")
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
