"""Part of refine-shapes. XLA's refinement does not follow a size into a shard_map, and crashes if it folds there."""

from callmodule import _ir as ir
from callmodule._compiler.analysis import folding
from callmodule._compiler.analysis.folding import Elements
from callmodule._compiler.passes.forward_invariants import ForwardInvariants
from callmodule._core import sizes
from callmodule._ir import parsing
from callmodule._xla import mlir

_HIDDEN = "callmodule.hidden"


def resolve(module: ir.Module) -> None:
    """Leave nothing to fold in any shard_map of a module whose main has static arguments."""
    if not ir.uses_shardy(module) or not ir.walk(module, ir.MANUAL):
        return
    _pass_sizes_in(module)
    ForwardInvariants().run(module)
    for op in reversed(ir.walk(module, ir.MANUAL)):
        _fold_body(op, module)
        _hide_constants(op)


def unhide_constants(module: ir.Module) -> None:
    """After refinement."""
    for op in ir.walk(module, "stablehlo.optimization_barrier") if ir.uses_shardy(module) else ():
        if _HIDDEN in op.attributes:
            ir.replace(op, op.operands)


def _hide_constants(manual: ir.Op) -> None:
    """Even trying to fold an op on constants crashes there, so those that are left get a barrier."""
    for op in ir.walk(manual)[1:]:
        producers = list(map(ir.producer, op.operands))
        if (
            len(op.results)
            and _HIDDEN not in op.attributes
            and all(p is not None and p.name == ir.CONSTANT for p in producers)
        ):
            with ir.mlir.InsertionPoint(op):
                for index, value in enumerate(op.operands):
                    mark = {_HIDDEN: ir.mlir.UnitAttr.get()}
                    op.operands[index] = ir.emit("optimization_barrier", [value], value.type, **mark)


def _fold_body(op: ir.Op, module: ir.Module) -> None:
    """Refine the body as a function of its own, where folding is safe."""
    alone, block = ir.new_module(), ir.body(op)
    for mesh in [other for other in ir.ops(module.body) if other.name == "sdy.mesh"]:
        mesh.clone(ip=ir.mlir.InsertionPoint(alone.body))
    function = ir.new_function(alone, "main", block.arguments.types)
    types = [value.type for value in ir.terminator(block).operands]
    results = _move(block, ir.body(function))
    ir.finish(function, results)
    folded = ir.main(parsing.parse(mlir.refine(mlir.bytecode(alone), shardy=True, must_be_static=False)))
    results = _move(ir.body(folded), block)
    with ir.mlir.InsertionPoint(block):
        ir.create("sdy.return", list(map(ir.cast, results, types)), [])


def _move(source: ir.Block, target: ir.Block) -> list[ir.Value]:
    """Move all the ops to an empty block with the same arguments, and give what they returned."""
    for old, new in zip(source.arguments, target.arguments, strict=True):
        old.replace_all_uses_with(new)
    *ops, end = ir.ops(source)
    results = list(end.operands)
    end.erase()
    for op in ops:
        target.append(op)
    return results


def _pass_sizes_in(module: ir.Module) -> None:
    """Give each shard_map, as constants, the sizes that main computes from the shapes of its arguments."""
    main, known = ir.main(module), dict[ir.Value, Elements]()
    for op in ir.ops(ir.body(main)):
        if op.name == "stablehlo.get_dimension_size":
            shape = ir.shape_of(_unconverted(op.operands[0]).type)
            if shape is not None and isinstance(size := shape[ir.integer(op, "dimension")], int):
                known[op.result] = (sizes.constant(size),)
        elif (elements := folding.fold_constant(op, known)) is not None:
            known[op.result] = elements
    for op in ir.walk(main, ir.MANUAL):
        for operand, argument in zip(op.operands, ir.body(op).arguments, strict=True):
            if operand in known and str(operand.type) in ir.INDEX_TYPES:
                with ir.at_start(op):
                    argument.replace_all_uses_with(ir.scalar(known[operand][0].number or 0, ir.dtype_of(operand.type)))


def _unconverted(value: ir.Value) -> ir.Value:
    op = ir.producer(value)
    return op.operands[0] if op is not None and op.name == "stablehlo.convert" else value
