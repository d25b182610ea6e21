from collections.abc import Iterator

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass


class FlattenSignature(Pass):
    """Leaves only tensors in main's signature: it makes its own tokens and returns none, and tuples are flattened."""

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        arguments, results = ir.body(main).arguments.types, ir.result_types(main)
        if all(ir.leaf_types(type_) == [type_] for type_ in (*arguments, *results)):
            ir.decline(main, "main has only tensors in its signature")
            return
        old = {side: ir.boundary_attributes(main, side) for side in ("arg", "res")}
        leaves = iter(ir.append_arguments(main, [leaf for type_ in arguments for leaf in ir.leaf_types(type_)]))
        with ir.at_start(main):
            ir.replace_arguments(main, {index: _assemble(type_, leaves) for index, type_ in enumerate(arguments)})
        end = ir.terminator(ir.body(main))
        with ir.mlir.InsertionPoint(end):
            values = [leaf for value in end.operands for leaf in _leaves(value)]
        end.erase()
        ir.finish(main, values)
        for side, types in (("arg", arguments), ("res", results)):
            pairs = zip(types, old[side], strict=True)
            flat = [found if leaf == type_ else {} for type_, found in pairs for leaf in ir.leaf_types(type_)]
            ir.set_boundary_attributes(main, side, flat)


def _assemble(type_: ir.Type, leaves: Iterator[ir.Value]) -> ir.Value:
    if isinstance(type_, ir.mlir.TupleType):
        return ir.emit("tuple", [_assemble(item, leaves) for item in ir.tuple_types(type_)], type_)
    return ir.emit("create_token", [], type_) if ir.is_token(type_) else next(leaves)


def _leaves(value: ir.Value) -> list[ir.Value]:
    if isinstance(value.type, ir.mlir.TupleType):
        return [leaf for item in ir.tuple_items(value) for leaf in _leaves(item)]
    return [] if ir.is_token(value.type) else [value]
