import math

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops


class ExpandBatchNorms(Pass):
    """Writes float32 batch norms as the sums and elementwise ops that define them, which our kernels take in.

    torch_xla writes its layer norms and group norms with these ops too.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.batch_norm_inference", "stablehlo.batch_norm_training"):
            shape, feature = op.operands[0].type.shape, ir.integer(op, "feature_index")
            others = [at for at in range(len(shape)) if at != feature]
            is_counted = len(op.results) == 1 or all(shape[at] > 0 for at in others)
            if not is_counted or any(str(value.type.element_type) != "f32" for value in (*op.operands, *op.results)):
                ir.decline(op, "it is not in float32, or takes its statistics over a size that varies")
                continue
            with ir.before(op):
                found = _expanded(op, feature, others)
                ir.replace(op, map(ir.cast, found, op.results.types))


def _expanded(op: ir.Op, feature: int, others: list[int]) -> list[ir.Value]:
    array, scale, offset, *given = op.operands

    def average(value: ir.Value) -> ir.Value:
        (total,) = ir.reduce([value], [ir.scalar(0, FLOAT32)], others, ["add"])
        return ops.apply("divide", total, math.prod(array.type.shape[at] for at in others))

    def along_features(name: str, value: ir.Value, vector: ir.Value) -> ir.Value:
        return ops.apply(name, value, ops.spread(vector, array, [feature]))

    mean = given[0] if given else average(array)
    centered = along_features("subtract", array, mean)
    variance = given[1] if given else average(ops.apply("multiply", centered, centered))
    factor = ops.apply("rsqrt", ops.apply("add", variance, float(op.attributes["epsilon"].value)))
    scaled = along_features("multiply", along_features("multiply", centered, factor), scale)
    return [along_features("add", scaled, offset), mean, variance]
