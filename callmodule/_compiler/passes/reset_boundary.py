from typing import Any

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass

_SHARDINGS = ("mhlo.sharding", "sdy.sharding", "mhlo.frontend_attributes")
_LAYOUT_AND_ALIASING = ("mhlo.xla_entry_computation", "mhlo.input_output_alias", "mhlo.cross_program", "mhlo.spmd_")
_MOVES = ("annotate_device_placement", "MoveToHost", "MoveToDevice")


class ResetBoundary(Pass):
    """Makes main take and give plain row-major arrays, and overwrite only the arguments in `donate`.

    It removes the exporter's layouts, memory kinds and donations. If an argument or a result was in host memory, it
    also removes the moves to and from there. Arguments keep their shardings; results become replicated, so that each
    comes back whole.
    """

    donate: tuple[int, ...] = ()

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        old = ir.boundary_attributes(main, "arg")
        if _is_in_host_memory(main):
            for op in ir.walk(module, ir.CUSTOM_CALL):
                if ir.target(op) in _MOVES:
                    ir.replace(op, op.operands)
        arguments = [{name: found[name] for name in _SHARDINGS if name in found} for found in old]
        for index in self.donate:
            if not 0 <= index < len(arguments):
                raise ir.ModuleError(f"main has no argument {index} to donate", main.location)
            arguments[index]["jax.buffer_donor"] = ir.mlir.BoolAttr.get(True)
        stale = [name for name in module.operation.attributes if name.startswith(_LAYOUT_AND_ALIASING)]
        if arguments == old and not stale and not any(ir.boundary_attributes(main, "res")):
            ir.decline(main, "the boundary is already plain")
        ir.set_boundary_attributes(main, "arg", arguments)
        ir.set_boundary_attributes(main, "res", [_whole(module, type_) for type_ in ir.result_types(main)])
        for op in ir.custom_calls(main, "xla.sdy.FuncResultSharding") if ir.uses_shardy(module) else ():
            ir.replace(op, op.operands)
        for name in stale:
            del module.operation.attributes[name]


def _is_in_host_memory(main: ir.Op) -> bool:
    """XLA follows a move to the host through later ops, and leaves a result there whatever main's attributes say."""
    sides = (*ir.boundary_attributes(main, "arg"), *ir.boundary_attributes(main, "res"))
    producers = [ir.producer_named(value, "custom_call") for value in ir.terminator(ir.body(main)).operands]
    is_moved = any(op is not None and ir.target(op) in _MOVES for op in producers)
    return is_moved or any("host" in str(side.get("mhlo.memory_kind")) for side in sides)


def _whole(module: ir.Module, type_: ir.Type) -> dict[str, Any]:
    """The attributes that replicate a result. Without them, XLA may leave it spread over the devices."""
    meshes = [op for op in ir.ops(module.body) if op.name == "sdy.mesh" and ir.mesh_axes(op)]
    is_spread = (
        "mhlo.num_partitions" in module.operation.attributes and ir.integer(module.operation, "mhlo.num_partitions") > 1
    )
    if is_spread and not ir.uses_shardy(module):
        return {"mhlo.sharding": ir.mlir.StringAttr.get("{replicated}")}
    if not meshes or (shape := ir.shape_of(type_)) is None:
        return {}
    symbol = ir.mlir.FlatSymbolRefAttr.get(ir.text(meshes[0], "sym_name"))
    return {"sdy.sharding": ir.replicated(symbol, len(shape))}
