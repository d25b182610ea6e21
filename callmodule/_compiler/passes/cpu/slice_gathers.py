from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops
from callmodule._ir import evaluating


class SliceGathers(Pass):
    """Writes a static `gather` of one known place as a slice, which a kernel reads without a copy.

    JAX writes `cache[layer]` as such a gather when a size is symbolic.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.gather"):
            (source, indices), numbers = op.operands, ir.gather_numbers(op)
            *_, indexed, vector_axis = numbers
            is_static = all(ir.element_count(each.type) for each in (source, op.result))
            if not is_static or vector_axis or indices.type.rank > 1 or (place := evaluating.known(indices)) is None:
                ir.decline(op, "it does not take one known place of a static array")
                continue
            sizes, starts = ir.integers(op, "slice_sizes"), [0] * source.type.rank
            for axis, start in zip(indexed, place.ravel().tolist(), strict=True):
                starts[axis] = max(0, min(start, source.type.shape[axis] - sizes[axis]))
            with ir.before(op):
                ir.replace(op, [ops.reshape(ops.strided(source, starts, sizes), op.result.type.shape)])
