import itertools
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import WEIGHT_ELEMENTS
from callmodule._compiler.passes import Pass
from callmodule._compiler.passes.layouts import stored
from callmodule._core import dtypes
from callmodule._core.dtypes import Array
from callmodule._core.program import Parameter
from callmodule._core.weights import Weight
from callmodule._xla import mlir

# Free for XLA, so not worth a second copy of a weight.
_VIEWS = ("stablehlo.reshape", "stablehlo.broadcast_in_dim")
# Their result may be larger than any operand and still be worth storing, unlike a broadcast's.
_GROWING = {f"stablehlo.{n}" for n in ("concatenate", "convolution", "dot", "dot_general", "gather", "pad", "scatter")}
_MOST_GROWTH = 16
_LEAST_PART_BYTES, _MOST_PARTS = 32 << 20, 32
_UNMOVABLE = ("stablehlo.get_dimension_size", "stablehlo.optimization_barrier", "stablehlo.composite", "func.call")


class Recipe(NamedTuple):
    """A module that computes derived weights."""

    module: bytes
    inputs: list[int]
    """Which of the constants it takes."""


class Lifted(NamedTuple):
    """The values of main's new arguments."""

    constants: list[Array | Weight]
    """An array may be a view of the module's memory, which it then keeps alive."""
    recipes: list[Recipe]
    arguments: list[int]
    """For each new argument, its position among `constants` followed by the results of all the recipes."""


class LiftWeights(Pass):
    """Turns constants of `min-elements` or more into arguments at the end of main's signature.

    It finds them in loops, branches and `shard_map` too, once calls are inlined. With `precompute`, a value that
    depends on them alone, such as a transpose or a dequantization, becomes the argument instead. The ops that compute
    it move to a module that the runtime runs once; custom calls do only with `kernels`. Splats and broadcasts stay,
    since storing them would cost more.
    """

    min_elements: int = WEIGHT_ELEMENTS
    precompute: bool = True
    kernels: bool = True

    def run(self, module: ir.Module) -> Lifted:
        main = ir.main(module)
        for op in reversed(ir.walk(main, ir.MANUAL)):
            self._pass_weights_in(op)
        search = _Search(self)
        search.visit(ir.body(main), is_top=True)
        frontier = search.frontier()
        if not frontier:
            ir.decline(main, "there is no constant to lift")
        derived = [value for value in frontier if value not in search.weights]
        parts = [(part, search.needed_for(part)) for part in _in_parts(derived)]
        inputs = [[op.results[0] for op in needed if op.results[0] in search.weights] for _, needed in parts]
        constants = list(dict.fromkeys(itertools.chain(filter(search.weights.__contains__, frontier), *inputs)))
        position = {value: index for index, value in enumerate(constants + derived)}
        lifted = Lifted(
            [ir.weight_of(op) or ir.array_of(op) for op in map(ir.defining, constants)],
            [
                Recipe(_recipe(own, needed, part), [position[value] for value in own])
                for own, (part, needed) in zip(inputs, parts, strict=True)
            ],
            [position[value] for value in frontier],
        )
        roles = [Parameter("weight", index) for index in range(len(frontier))]
        added = ir.append_arguments(main, [value.type for value in frontier], roles)
        for value, argument in zip(frontier, added, strict=True):
            for user, index in frontier[value]:
                user.operands[index] = argument
        for op in reversed(search.fixed_ops):
            if not any(map(ir.is_used, op.results)):
                op.erase()
        return lifted

    def is_weight(self, op: ir.Op) -> bool:
        if ir.weight_of(op) is not None:
            return True
        is_large = op.name == ir.CONSTANT and _count(op.result) >= self.min_elements
        return is_large and ir.is_readable(op) and not ir.is_splat(op)

    def _pass_weights_in(self, manual: ir.Op) -> None:
        """A `shard_map` sees nothing outside itself, so its weights become operands that every device has whole."""
        weights = [op for op in _reachable(ir.body(manual)) if self.is_weight(op)]
        entries = ir.shardings(manual, "in_shardings")
        examples = entries or ir.shardings(manual, "out_shardings")
        if not weights or not examples:
            return
        for op in weights:
            op.result.replace_all_uses_with(ir.body(manual).add_argument(op.result.type, op.location))
            op.move_before(manual)
            entries.append(ir.replicated(ir.mesh_of(examples[0]), op.result.type.rank))
        new = ir.rebuild(manual, [*manual.operands, *(op.result for op in weights)], manual.results.types)
        ir.set_shardings(new, "in_shardings", entries)
        ir.replace(manual, new.results)


def _reachable(block: ir.Block) -> list[ir.Op]:
    found = []
    for op in ir.ops(block):
        found.append(op)
        if op.name in ir.CONTROL_FLOW:
            found += [inner for nested in ir.blocks(op) for inner in _reachable(nested)]
    return found


class _Search:
    """Finds the values that no argument affects, and where the rest of the module uses them."""

    def __init__(self, options: LiftWeights) -> None:
        self.options = options
        self.weights: set[ir.Value] = set()
        self.worth: dict[ir.Value, int] = {}
        """For each fixed value, the most elements that it may have and still be stored. 0 if no weight is in it."""
        self.fixed_ops: list[ir.Op] = []
        self.uses: list[tuple[ir.Op, int]] = []

    def visit(self, block: ir.Block, is_top: bool) -> None:
        worth = self.worth
        for op in ir.ops(block):
            fixed = [index for index, value in enumerate(op.operands) if value in worth]
            if len(fixed) == len(op.operands) and self._is_fixed(op, is_top):
                self._add(op)
                continue
            self.uses += [(op, index) for index in fixed]
            if op.name in ir.CONTROL_FLOW:
                for nested in ir.blocks(op):
                    self.visit(nested, is_top=False)

    def _is_fixed(self, op: ir.Op, is_top: bool) -> bool:
        if op.name == ir.CONSTANT or ir.weight_of(op) is not None:
            return True
        if not self.options.precompute or not len(op.results):
            return False
        if any(ir.element_count(type_) is None for type_ in op.results.types):
            return False
        if any(str(type_.element_type) not in dtypes.NAMES for type_ in op.results.types):
            return False
        if len(op.regions) and not all(value in self.worth for value in ir.captured(op)):
            return False
        moved = ir.walk(op) if len(op.regions) else [op]
        return all(_can_move(each, is_top) and (self.options.kernels or each.name != ir.CUSTOM_CALL) for each in moved)

    def _add(self, op: ir.Op) -> None:
        self.fixed_ops.append(op)
        if self.options.is_weight(op):
            self.weights.add(op.result)
            self.worth[op.result] = _count(op.result)
            return
        inputs = [self.worth[value] for value in _inputs(op)]
        most = sum(inputs) * _MOST_GROWTH if op.name in _GROWING else max(inputs, default=0)
        # A few integers cut from a table may be sizes, which refinement must be able to fold.
        if (
            op.name == "stablehlo.slice"
            and _count(op.result) <= 64
            and str(op.result.type.element_type) in ("i32", "i64")
        ):
            most = 0 if op.operands[0] in self.weights else most
        for result in op.results:
            self.worth[result] = min(most, _count(result))

    def frontier(self) -> dict[ir.Value, list[tuple[ir.Op, int]]]:
        """The values to lift, each with the (op, operand) pairs that will take it from the new argument."""
        found: dict[ir.Value, list[tuple[ir.Op, int]]] = {}
        kept: set[ir.Op] = set()
        pending = self.uses[::-1]
        while pending:
            user, index = pending.pop()
            value = user.operands[index]
            if not self.worth.get(value):
                continue
            op = ir.defining(value)
            if self.worth[value] == _count(value) and (op.name not in _VIEWS or stored.is_mark(user)):
                found.setdefault(value, []).append((user, index))
            elif op not in kept:
                kept.add(op)
                users = [
                    op,
                    *(inner for block in ir.blocks(op) if op.name in ir.CONTROL_FLOW for inner in _reachable(block)),
                ]
                pending += [(inner, position) for inner in users for position in range(len(inner.operands))]
        return found

    def needed_for(self, values: list[ir.Value]) -> list[ir.Op]:
        """The fixed ops that compute `values`, in order."""
        wanted, found = set(values), []
        for op in reversed(self.fixed_ops):
            if not wanted.isdisjoint(op.results):
                found.append(op)
                wanted.update(_inputs(op))
        return found[::-1]


def _count(value: ir.Value) -> int:
    return ir.element_count(value.type) or 0


def _in_parts(values: list[ir.Value]) -> list[list[ir.Value]]:
    """Each part has its own recipe, so that the inputs of only one are in memory at a time."""
    sizes = [_count(value) * ir.dtype_of(value.type).itemsize for value in values]
    step = max(_LEAST_PART_BYTES, sum(sizes) // _MOST_PARTS)
    starts = zip(itertools.accumulate(sizes, initial=0), values, strict=False)
    return [[value for _, value in part] for _, part in itertools.groupby(starts, lambda pair: pair[0] // step)]


def _inputs(op: ir.Op) -> list[ir.Value]:
    return [*op.operands, *(ir.captured(op) if len(op.regions) else ())]


def _can_move(op: ir.Op, is_top: bool) -> bool:
    if op.name in _UNMOVABLE or op.name.startswith("sdy.") or ir.has_effect(op):
        return False
    if "mhlo.sharding" in op.attributes or "sdy.sharding" in op.attributes:
        return False
    # A loop might not end and a kernel might fail, so they move only from where they always run.
    if op.name == ir.CUSTOM_CALL:
        return is_top and ir.target(op).endswith("_ffi") and not ir.callees(op)
    return is_top or op.name != "stablehlo.while"


def _recipe(inputs: list[ir.Value], needed: list[ir.Op], results: list[ir.Value]) -> bytes:
    module = ir.mlir.Module.create()
    main = ir.new_function(module, "main", [value.type for value in inputs])
    copies = dict(zip(inputs, ir.body(main).arguments, strict=True))
    for op in needed:
        if op.results[0] not in copies:
            ir.copy(op, ir.mlir.InsertionPoint(ir.body(main)), copies)
    ir.finish(main, [copies[value] for value in results])
    data = mlir.bytecode(module)
    main.erase()
    return data
