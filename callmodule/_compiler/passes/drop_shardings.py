from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import parsing

_ATTRIBUTES = ("mhlo.sharding", "sdy.sharding")
_CONSTRAINTS = ("sdy.sharding_constraint", "sdy.reshard")


class DropShardings(Pass):
    """Removes sharding annotations from a module for one device, where they only get in the way of other passes.

    A module with a `shard_map` keeps them, since its collectives need the mesh.
    """

    def run(self, module: ir.Module) -> None:
        everything = ir.walk(module)
        for op in everything:
            if op.name == ir.MANUAL or ir.target(op) in ("SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape"):
                ir.decline(op, "a shard_map needs its shardings")
                return
        for op in everything:
            if op.name in _CONSTRAINTS or ir.target(op) in ("Sharding", "xla.sdy.FuncResultSharding"):
                if len(op.operands) < 1 or len(op.results) != 1:
                    raise ir.ModuleError("a sharding annotation takes one value and gives one", op.location)
                with ir.mlir.InsertionPoint(op):
                    ir.replace(op, [ir.cast(op.operands[0], op.result.type)])
                continue
            ir.drop_attributes(op, *_ATTRIBUTES)
        for function in ir.functions(module).values():
            for side in ("arg", "res"):
                old = ir.boundary_attributes(function, side)
                kept = [{name: found[name] for name in found if name not in _ATTRIBUTES} for found in old]
                ir.set_boundary_attributes(function, side, kept)
        meshes = [op for op in ir.ops(module.body) if op.name == "sdy.mesh"]
        for mesh in meshes:
            mesh.attributes["sym_visibility"] = ir.mlir.StringAttr.get("private")
        if meshes:
            parsing.run_native(module, "symbol-dce")
