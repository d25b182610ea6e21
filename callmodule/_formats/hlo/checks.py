"""What a module's proto must satisfy before it is edited, or handed to XLA, which aborts on some faults."""

from callmodule._core import limits
from callmodule._formats.hlo import schema, text_reader
from callmodule._formats.protos import Message
from callmodule.errors import CallModuleError


def interface(computation: Message) -> tuple[list[Message], Message]:
    """The shapes of the parameters and of the result."""
    parameters = sorted(
        (i for i in computation.instructions if i.opcode == "parameter"), key=lambda i: i.parameter_number
    )
    root = next(i for i in computation.instructions if schema.local_id(i.id) == schema.local_id(computation.root_id))
    return [parameter.shape for parameter in parameters], root.shape


def check(module: Message) -> None:
    """This also normalizes two things that XLA's releases write differently: the mark of a fusion, and total orders."""
    computations = {computation.id: computation for computation in module.computations}
    if module.entry_id not in computations or not module.HasField("program_shape"):
        raise CallModuleError("the HLO proto has no ENTRY computation, so it is truncated; copy or dump it again")
    scheduled = {entry.computation_id: entry.sequence.ids for entry in module.schedule.sequences}
    if len(computations) != len(module.computations) or not scheduled.keys() <= computations.keys():
        raise CallModuleError("the HLO proto is damaged: the ids of its computations are inconsistent")
    for computation in module.computations:
        _check_computation(computation, computations, list(scheduled.get(computation.id, ())))


def _check_computation(computation: Message, computations: dict[int, Message], schedule: list[int]) -> None:
    earlier: dict[int, Message] = {}

    def refuse(instruction: Message, why: str) -> CallModuleError:
        return CallModuleError(f"computation {computation.name}, instruction {instruction.name}: {why}")

    for instruction in computation.instructions:
        used = map(schema.local_id, (*instruction.operand_ids, *instruction.control_ids))
        if not all(id_ in earlier for id_ in used) or not all(id_ in computations for id_ in instruction.called_ids):
            raise refuse(instruction, "it uses something that the proto does not define, so the proto is damaged")
        if not _is_plausible(instruction.shape):
            raise refuse(
                instruction, f"{schema.shape_text(instruction.shape)[:80]} is not a shape that memory can hold"
            )
        if instruction.opcode == "fusion":
            for called in instruction.called_ids:
                computations[called].is_fusion = True
        if instruction.opcode == "compare" and instruction.operand_ids:
            operand = schema.shape_text(earlier[schema.local_id(instruction.operand_ids[0])].shape).partition("[")[0]
            if instruction.comparison_order == "TOTAL" and operand.startswith(("f", "bf")):
                instruction.comparison_type = "TOTALORDER"
            if instruction.comparison_type and (
                why := text_reader.comparison_fault(operand, instruction.comparison_type)
            ):
                raise refuse(instruction, why)
        earlier[schema.local_id(instruction.id)] = instruction
    named = map(schema.local_id, (computation.root_id, *schedule))
    if len(earlier) != len(computation.instructions) or not all(id_ in earlier for id_ in named):
        raise CallModuleError(f"the HLO proto is damaged: the ids in computation {computation.name} are inconsistent")
    parameters = sorted((i for i in earlier.values() if i.opcode == "parameter"), key=lambda i: i.parameter_number)
    for expected, parameter in enumerate(parameters):
        if parameter.parameter_number != expected:
            why = f"it is parameter {parameter.parameter_number}, but the next number is {expected}"
            raise refuse(parameter, f"{why}. Number each computation's parameters from 0 with no gap")


def _is_plausible(shape: Message) -> bool:
    count = 1
    for size in shape.dimensions:
        count *= max(size, 1)
    return count <= limits.ELEMENTS and min(shape.dimensions, default=0) >= 0 and all(map(_is_plausible, shape.items))
