import collections

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import can_take_weights, is_float32, is_of_bytes
from callmodule._compiler.kernels import attention, calls, loops, norms, panels, products, windows
from callmodule._compiler.kernels.calls import Call
from callmodule._compiler.kernels.views import Unfit
from callmodule._compiler.passes import Pass
from callmodule._core.log import log

_PLANS = {
    "stablehlo.convolution": windows.convolution,
    "stablehlo.dot_general": lambda op: attention.plan(op) or products.plan(op),
    "stablehlo.reduce": lambda op: norms.plan(op) or windows.global_pooling(op),
    "stablehlo.reduce_window": windows.pooling,
}


class UseKernels(Pass):
    """Hands static float32 products, attention, convolutions, pooling, norms and softmax to our own CPU kernels.

    Each call takes in the elementwise ops that follow, and reads its operands through the reshapes, transposes,
    broadcasts and slices before it. The remarks say which kernel takes each op, or why it stays with XLA. The calls'
    attributes belong to one build of callmodule, so do not store the result.
    """

    def run(self, module: ir.Module) -> None:
        # By their results, since an op's hash changes with its operands.
        pending = {op.results[0]: op for op in reversed(ir.walk(module, *_PLANS))}
        counts, left = collections.Counter[str](), loops.in_small_loops(module)
        while pending:
            result, op = pending.popitem()
            try:
                if result in left:
                    raise Unfit("its loop is small enough to compile into one function")
                call = _plan(op)
                replaced = calls.emit(call, op.location)
                ir.decline(op, f"it runs on our {call.kernel} kernel")
                ir.erase_unused(replaced, lambda each: pending.pop(each.results[0], None))
                counts[call.kernel] += 1
            except Unfit as error:
                ir.decline(op, f"it stays with XLA: {error}")
                counts["XLA"] += 1
        log.debug("heavy ops by kernel: %s", ", ".join(f"{name} {count}" for name, count in counts.items()) or "none")


def _plan(op: ir.Op) -> Call:
    if not can_take_weights(op) or not all(ir.element_count(each.type) for each in (*op.operands, *op.results)):
        raise Unfit("it is empty, not static, or inside a reducer")
    if len(op.results) != 1 or not (is_float32(op) or (is_of_bytes(op) and any(map(panels.are_behind, op.operands)))):
        raise Unfit("it is not in plain float32, or in int8 with a stored weight")
    with ir.before(op):
        return _PLANS[op.name](op)
