import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._xla import mlir

PER_ELEMENT = tuple(
    f"stablehlo.{name}"
    for name in (
        "map",
        "reduce",
        "reduce_window",
        "scatter",
        "select_and_scatter",
        "sort",
        "all_reduce",
        "reduce_scatter",
    )
)
_CALLS = ("func.call", "stablehlo.composite")


class IfConversion(Pass):
    """Turns `if` and `case` into `select` in the regions that run once for each element.

    Those are the regions of map, reduce, reduce_window, scatter, select_and_scatter and sort, where XLA aborts on
    three branches. It follows calls and nested branches, and an index out of range takes the last branch. A branch
    with a side effect, a kernel or a loop is left alone. The runtime sets `strict`, which makes it an error if a
    `while`, or a `case` with more than two branches, is left in such a region.
    """

    strict: bool = False

    def run(self, module: ir.Module) -> None:
        functions = ir.functions(module)
        for op in ir.walk(module, *ir.BRANCHES):
            if not _is_per_element(op):
                ir.decline(op, "the branch is not in a per-element region")
        for owner in [op for op in ir.walk(module, *PER_ELEMENT) if not _is_per_element(op)]:
            _inline_control_flow(owner, functions)
            # Inner branches first, so that the ops of each branch are flat when they move.
            for op in reversed(ir.walk(owner, *ir.BRANCHES)):
                if obstacle := _obstacle(op, functions):
                    ir.decline(op, f"running every branch is not safe: one holds {obstacle}")
                else:
                    convert(op)
            if self.strict:
                _refuse_leftovers(owner)


def _is_per_element(op: ir.Op) -> bool:
    outer = op.parent
    while outer is not None and outer.name not in PER_ELEMENT:
        outer = outer.parent
    return outer is not None


def _reached(root: ir.Op, functions: dict[str, ir.Op]) -> list[ir.Op]:
    """The ops in `root` and in all that it calls."""
    found, seen = ir.walk(root), set()
    for op in found:
        for name in ir.callees(op) if op.name in _CALLS else ():
            if name not in seen:
                seen.add(name)
                found += ir.walk(functions[name])
    return found


def _inline_control_flow(owner: ir.Op, functions: dict[str, ir.Op]) -> None:
    """A function may have callers outside the region too, so the region gets its own copy to rewrite."""
    for _ in range(len(functions) + 1):
        calls = [
            op
            for op in ir.walk(owner, *_CALLS)
            if any(inner.name in (*ir.BRANCHES, "stablehlo.while") for inner in _reached(op, functions))
        ]
        if not calls:
            return
        for op in calls:
            with ir.mlir.InsertionPoint(op):
                ir.replace(op, mlir.inline(functions[ir.callees(op)[0]], list(op.operands), op.location))
    raise ir.ModuleError("recursive functions cannot be inlined", owner.location)


def _obstacle(branch: ir.Op, functions: dict[str, ir.Op]) -> str:
    for op in _reached(branch, functions):
        if ir.has_effect(op) or op.name == "stablehlo.while" or (op.name == ir.CUSTOM_CALL and not _is_math(op)):
            return ir.label(op)
        if op.name == "func.func" and not ir.blocks(op):
            return f"a call to @{ir.text(op, 'sym_name')}, which has no body"
    return "" if None not in map(ir.element_count, branch.results.types) else "a result that is not a static tensor"


def _is_math(op: ir.Op) -> bool:
    return ir.target(op).startswith("mhlo.")


def convert(op: ir.Op) -> None:
    outcomes = []
    for block in ir.blocks(op):
        *moved, end = ir.ops(block)
        for inner in moved:
            inner.move_before(op)
        outcomes.append(list(end.operands))
    with ir.before(op):
        chosen = outcomes.pop()
        for index, outcome in reversed(list(enumerate(outcomes))):
            taken = is_taken(op, index)
            chosen = [ir.emit("select", [taken, a, b], a.type) for a, b in zip(outcome, chosen, strict=True)]
        ir.replace(op, chosen)


def is_taken(branch: ir.Op, index: int) -> ir.Value:
    choice = branch.operands[0]
    if branch.name == "stablehlo.if":
        return ir.emit("not", [choice], choice.type) if index else choice
    if index < len(branch.regions) - 1:
        return ir.compare("EQ", choice, ir.scalar(index, ir.dtype_of(choice.type)))
    # A negative index takes the last branch too.
    unsigned = ir.cast(choice, ir.tensor_type((), np.dtype(np.uint32)))
    return ir.compare("GE", unsigned, ir.scalar(index, np.dtype(np.uint32)))


def _refuse_leftovers(owner: ir.Op) -> None:
    for op in ir.walk(owner, "stablehlo.while", "stablehlo.case"):
        if op.name == "stablehlo.while" or len(op.regions) > 2:
            raise ir.ModuleError(
                f"XLA cannot run this {op.name} inside the region of a {owner.name}. "
                "Apply it to whole arrays instead, as jax.vmap does",
                op.location,
            )
