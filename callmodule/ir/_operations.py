"""Walking ops, and reading what they are and do."""

import re
from collections.abc import Sequence
from typing import Any

from callmodule._xla.mlir import ir as mlir
from callmodule._xla.mlir import sdy, stablehlo
from callmodule.ir._diagnostics import ModuleError
from callmodule.ir._handles import Block, Module, Op, Value

CONSTANT = "stablehlo.constant"
CUSTOM_CALL = "stablehlo.custom_call"
BRANCHES = ("stablehlo.case", "stablehlo.if")
MANUAL = "sdy.manual_computation"
_EFFECTFUL = {
    f"stablehlo.{name}"
    for name in (
        *("after_all", "create_token", "infeed", "outfeed", "recv", "send", "rng", "partition_id", "replica_id"),
        *("all_gather", "all_reduce", "all_to_all", "collective_broadcast", "collective_permute", "reduce_scatter"),
    )
}
_SHAPE_OPERANDS = {
    "stablehlo.dynamic_broadcast_in_dim": slice(1, 2),
    "stablehlo.dynamic_conv": slice(2, 3),
    "stablehlo.dynamic_gather": slice(2, 3),
    "stablehlo.dynamic_iota": slice(0, 1),
    "stablehlo.dynamic_pad": slice(2, 5),
    "stablehlo.dynamic_reshape": slice(1, 2),
    "stablehlo.real_dynamic_slice": slice(1, 4),
    "stablehlo.dynamic_reduce_window": slice(-5, None),
    "stablehlo.dynamic_rng_bit_generator": slice(-1, None),
    "stablehlo.dynamic_top_k": slice(-1, None),
    "stablehlo.dynamic_approx_top_k": slice(-1, None),
}


def walk(root: Op | Module, *names: str) -> list[Op]:
    """`root` and all the ops in it, or those with these names, outer before inner and earlier before later."""
    found: list[Op] = []
    advance = mlir.WalkResult.ADVANCE

    def visit(op: Op) -> Any:
        if not names or op.name in names:
            found.append(op)
        return advance

    root.operation.walk(visit, mlir.WalkOrder.PRE_ORDER)
    return found


def ops(block: Block) -> list[Op]:
    return [op.operation for op in block.operations]


def blocks(op: Op) -> list[Block]:
    return [block for region in op.regions for block in region.blocks]


def body(op: Op) -> Block:
    return op.regions[0].blocks[0]


def terminator(block: Block) -> Op:
    return block.operations[len(block.operations) - 1].operation


def producer(value: Value) -> Op | None:
    """The op whose result `value` is; None for an argument."""
    owner = value.owner
    return None if isinstance(owner, mlir.Block) else owner.operation


def defining(value: Value) -> Op:
    """`producer`, for a value that is known to be a result."""
    return value.owner.operation


def is_used(value: Value) -> bool:
    return next(iter(value.uses), None) is not None


def captured(op: Op) -> list[Value]:
    """The values from outside `op` that its regions use."""
    inner = walk(op)[1:]
    defined = {result for nested in inner for result in nested.results}
    defined.update(argument for nested in (op, *inner) for block in blocks(nested) for argument in block.arguments)
    return list(dict.fromkeys(value for nested in inner for value in nested.operands if value not in defined))


def replace(op: Op, values: Sequence[Value]) -> None:
    for result, value in zip(op.results, list(values), strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def text(op: Op, attribute: str) -> str:
    """The value of a string or symbol attribute; empty if the op lacks it."""
    return str(op.attributes[attribute].value) if attribute in op.attributes else ""


def integer(op: Op, attribute: str) -> int:
    value = op.attributes[attribute]
    if not isinstance(value, mlir.IntegerAttr | mlir.BoolAttr):
        raise ModuleError(f"the attribute {attribute} must be an integer, so the module is damaged", op.location)
    return int(value.value)


def integers(op: Op, attribute: str) -> list[int]:
    return [int(number) for number in op.attributes[attribute]] if attribute in op.attributes else []


def target(op: Op) -> str:
    """The kernel that a custom call names; empty for any other op."""
    return text(op, "call_target_name") if op.name == CUSTOM_CALL else ""


def custom_calls(root: Op | Module, name: str) -> list[Op]:
    return [op for op in walk(root, CUSTOM_CALL) if target(op) == name]


def convolution_layouts(op: Op) -> list[list[str]]:
    """For the input, the kernel and the result, what each axis is: `b`, `f`, `i`, `o` or a spatial number."""
    return [layout.split(", ") for layout in re.findall(r"\[([^\]]*)\]", str(op.attributes["dimension_numbers"]))]


def shape_operands(op: Op) -> list[Value]:
    """The operands of a dynamic op that give sizes."""
    name = target(op) or op.name
    found = list(op.operands)[_SHAPE_OPERANDS[name]] if name in _SHAPE_OPERANDS else []
    if op.name == CUSTOM_CALL:
        found += [op.operands[i] for i in integers(op, "indices_of_shape_operands") if 0 <= i < len(op.operands)]
    return found


def has_effect(op: Op) -> bool:
    """Whether running the op itself, regions apart, does more than compute its results."""
    return op.name in _EFFECTFUL or ("has_side_effect" in op.attributes and op.attributes["has_side_effect"].value)


def callees(op: Op) -> list[str]:
    """The functions that `op` itself names."""
    if op.name == CUSTOM_CALL:
        return (
            [symbol.value for symbol in op.attributes["called_computations"]]
            if "called_computations" in op.attributes
            else []
        )
    return [name for name in (text(op, "callee"), text(op, "decomposition")) if name]


def uses_shardy(module: Module) -> bool:
    attributes = module.operation.attributes
    in_disguise = "mhlo.frontend_attributes" in attributes and "xla.sdy" in str(attributes["mhlo.frontend_attributes"])
    return in_disguise or any(op.name == "sdy.mesh" for op in ops(module.body))


def comparison(op: Op) -> str:
    """The direction of a `compare`, such as `LT`."""
    return str(op.attributes["comparison_direction"])[-3:-1]


def channel(op: Op) -> int:
    """The number of a collective's channel."""
    return int(stablehlo.ChannelHandle(op.attributes["channel_handle"]).handle)


def mesh_axes(mesh: Op) -> list[int]:
    """The size of each axis of an `sdy.mesh`."""
    return [sdy.MeshAxisAttr(axis).size for axis in sdy.MeshAttr(mesh.attributes["mesh"]).axes]
