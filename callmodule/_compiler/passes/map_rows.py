import re

from callmodule import _ir as ir
from callmodule._compiler.analysis import dependence
from callmodule._compiler.ops import control, record_for
from callmodule._compiler.ops.batch import Batch, refusal, row_by_row, row_of, stack, stacked_rows
from callmodule._compiler.passes import Pass, if_conversion
from callmodule._core import dtypes
from callmodule._ir import parsing

_MAY_NOT_END = re.compile(r"lapack_.ge(s[dv]d|ev|es)_ffi")
"""These may never return from a matrix that is not finite."""
_UPDATES = ("stablehlo.dynamic_update_slice", "stablehlo.scatter")


class MapRows(Pass):
    """Makes a static, inlined `main` compute `count` rows at once, as `jax.vmap` does.

    These `arguments` and all the results get a new first axis. Each row of the results is what `main` gave for that row
    of the arguments, whatever the other rows hold. What depends only on the other arguments is computed once.

    Where the rows choose a branch, every branch runs. A side effect is an error. So is an unknown kernel, or a value
    that a per-element region captures, if it depends on the rows. The module is of no use after an error.

    The arguments in `apart` become one for each row, after all the others. The results in `results_apart` become one
    for each row in their places. An update of such an argument is done for each row, so it can be done in place.
    """

    count: int
    arguments: tuple[int, ...]
    apart: tuple[int, ...] = ()
    results_apart: tuple[int, ...] = ()

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        block = ir.body(main)
        self._check(main)
        for op in filter(ir.has_effect, ir.walk(module)):
            raise refusal(op, "it has a side effect")
        batch = Batch(self.count, _flatten_chosen_branches(main, self.arguments), _map_block)
        batch.add_rows(block.arguments)
        steps = ir.ops(block)
        self._take_apart(main, batch)
        _map_ops(steps, batch)
        end, results = ir.terminator(block), list[ir.Value]()
        with ir.before(end):
            for index, rows in enumerate(map(batch.rows, end.operands)):
                results += [row_of(rows, at) for at in range(self.count)] if index in self.results_apart else [rows]
        end.erase()
        ir.finish(main, results)
        if self.results_apart:
            ir.set_boundary_attributes(main, "res", [])
        parsing.verify(module)
        parsing.run_native(module, "cse,symbol-dce")

    def _take_apart(self, main: ir.Op, batch: Batch) -> None:
        if not self.apart:
            return
        old, attributes = list(ir.body(main).arguments), ir.boundary_attributes(main, "arg")
        indices = [index for index in self.apart for _ in range(self.count)]
        types = [ir.tensor_type(tuple(batch.row_shape(old[at])), ir.dtype_of(old[at].type)) for at in indices]
        roles = ir.parameters(main) if ir.has_parameters(main) else []
        rows = ir.append_arguments(main, types, [roles[at]._replace(role="row") for at in indices if roles])
        ir.set_boundary_attributes(main, "arg", [*attributes, *(attributes[at] for at in indices)])
        with ir.at_start(main):
            stacks = [stack(rows[at : at + self.count]) for at in range(0, len(rows), self.count)]
        batch.mapped.difference_update(old[at] for at in self.apart)
        ir.replace_arguments(main, dict(zip(self.apart, stacks, strict=True)))
        batch.mapped.update(stacks)

    def _check(self, main: ir.Op) -> None:
        types = ir.body(main).arguments.types
        if self.count < 1:
            raise ir.ModuleError(f"the count of rows must be at least 1, not {self.count}", main.location)
        for index in self.arguments:
            if not 0 <= index < len(types):
                raise ir.ModuleError(f"main has no argument {index} to map", main.location)
        if len(set(self.apart).intersection(self.arguments)) != len(self.apart):
            raise ir.ModuleError("`apart` must list some of the mapped arguments, each once", main.location)
        for type_ in [*(types[index] for index in self.arguments), *ir.result_types(main)]:
            if not _is_array(type_):
                raise ir.ModuleError(f"main cannot be mapped over rows: {type_} is not a static array", main.location)


def _is_array(type_: ir.Type) -> bool:
    return ir.element_count(type_) is not None and str(type_.element_type) in dtypes.NAMES


def _flatten_chosen_branches(main: ir.Op, arguments: tuple[int, ...]) -> set[ir.Value]:
    """This gives the values that then differ between rows."""
    while True:
        mapped = {ir.body(main).arguments[index] for index in arguments}
        dependence.spread(ir.body(main), mapped)
        if not (chosen := [op for op in ir.walk(main, *ir.BRANCHES) if op.operands[0] in mapped]):
            return mapped
        for op in reversed(chosen):
            if any(_MAY_NOT_END.fullmatch(ir.target(inner)) for inner in ir.walk(op, ir.CUSTOM_CALL)):
                raise refusal(op, "a kernel in it may not end for a row that takes another branch")
            with ir.before(op):
                for index, block in enumerate(ir.blocks(op)):
                    loops = [loop for inner in ir.ops(block) for loop in ir.walk(inner, dependence.WHILE)]
                    control.stop_unless(if_conversion.is_taken(op, index), loops)
            if_conversion.convert(op)


def _map_block(block: ir.Block, batch: Batch) -> None:
    _map_ops(ir.ops(block), batch)


def _map_ops(steps: list[ir.Op], batch: Batch) -> None:
    for op in steps:
        # A loop or a branch may use the rows inside, and give no result that has them.
        is_control = op.name in (*ir.CONTROL_FLOW, dependence.BARRIER)
        if not is_control and not batch.has(*op.results):
            continue
        for value in filter(batch.has, op.results) if is_control else [*op.operands, *op.results]:
            if not _is_array(value.type):
                raise refusal(op, f"{value.type} is not a static array")
        if not is_control and len(op.regions) and batch.has(*ir.captured(op)):
            raise refusal(op, "its region uses a value that differs between rows")
        plain = _unwrapped(op, batch) if op.name == "stablehlo.composite" else op
        with ir.before(plain):
            is_apart = plain.name in _UPDATES and batch.has(plain.operands[0]) and stacked_rows(plain.operands[0])
            values = (row_by_row if is_apart else record_for(plain).map)(plain, batch)
        if values is not None:
            _replace(plain, list(values), batch)


def _unwrapped(composite: ir.Op, batch: Batch) -> ir.Op:
    """The op that a composite stands for, which XLA would put in its place too. Its decomposition is for one row."""
    name = ir.text(composite, "name")
    if not name.startswith("chlo.") or not ir.mlir.Context.current.is_registered_operation(name):
        raise refusal(composite, f"{name} is not inlined")
    attributes = {}
    if "composite_attributes" in composite.attributes:
        attributes = {entry.name: entry.attr for entry in composite.attributes["composite_attributes"]}
    with ir.before(composite):
        op = ir.create(name, composite.operands, composite.results.types, attributes)
    _replace(composite, list(op.results), batch)
    return op


def _replace(op: ir.Op, values: list[ir.Value], batch: Batch) -> None:
    # A value is known by its address, which a new one may take over.
    batch.mapped.difference_update(op.results)
    batch.mapped.update(values)
    ir.replace(op, values)
