from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import array_ops as ops
from callmodule._ir import evaluating
from callmodule._ir.sized import INDEX


class SliceGathers(Pass):
    """Writes a static `gather` of one place as a slice.

    JAX writes `cache[layer]` as a gather when a size is symbolic, and a kernel reads a slice without a copy. Old
    releases of XLA make a loop of one token's lookup, and widen the whole of a bfloat16 table for it.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, "stablehlo.gather"):
            (source, indices), (*_, indexed, _) = op.operands, ir.gather_numbers(op)
            is_static = all(ir.element_count(each.type) for each in (source, indices, op.result))
            if not is_static or ir.element_count(indices.type) != len(indexed):
                ir.decline(op, "it does not take one place of a static array")
                continue
            with ir.before(op):
                part = _slice(source, indices, indexed, ir.integers(op, "slice_sizes"))
                ir.replace(op, [ops.reshape(part, op.result.type.shape)])


def _slice(source: ir.Value, indices: ir.Value, indexed: list[int], sizes: list[int]) -> ir.Value:
    if (place := evaluating.known(indices)) is not None:
        starts = [0] * len(sizes)
        for axis, start in zip(indexed, place.ravel().tolist(), strict=True):
            starts[axis] = max(0, min(start, source.type.shape[axis] - sizes[axis]))
        return ops.strided(source, starts, sizes)
    vector, zero = ops.reshape(ops.as_index(indices), [len(indexed)]), ir.scalar(0, INDEX)
    values = [ops.item(vector, indexed.index(axis)) if axis in indexed else zero for axis in range(len(sizes))]
    return ops.dynamic_slice(source, values, sizes)
