"""The plain TensorFlow ops that may stand around a module, as StableHLO. Sizes may be dynamic, and ranks may not."""

from callmodule import _ir as ir
from callmodule._formats.protos import Message
from callmodule._formats.readers.saved_model.tf_ops import dividing, elementwise, images, indexing, reducing, shaping
from callmodule._formats.readers.saved_model.tf_ops.node import Lowering, Node
from callmodule.errors import CallModuleError

IDENTITIES = ("Identity", "IdentityN", "PreventGradient", "StopGradient", "Snapshot", "XlaSharding", "NoOp")
LOWERINGS: dict[str, Lowering] = (
    dividing.TABLE | elementwise.TABLE | shaping.TABLE | indexing.TABLE | reducing.TABLE | images.TABLE
)


def translate(node: Message, operands: list[ir.Value]) -> list[ir.Value]:
    """The results of an op that has a lowering."""
    try:
        if any(ir.shape_of(operand.type) is None for operand in operands):
            raise ValueError("it needs operands of known rank")
        with ir.mlir.Location.name(node.name):
            results = LOWERINGS[node.op](Node(node), *operands)
    except (ValueError, ArithmeticError) as error:
        raise CallModuleError(f"the TensorFlow op {node.op} ({node.name}) is not supported here: {error}") from None
    return results if isinstance(results, list) else [results]
