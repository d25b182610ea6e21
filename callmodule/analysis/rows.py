"""Row independence: whether each row of every result depends only on the same row of the inputs.

If it does, rows can be padded or merged along that dimension with no effect on the others. The analysis follows the
dimension through a prepared module, and gives up on whatever it has no rule for.
"""

import itertools
import re
from collections.abc import Sequence

from callmodule import dims, ir, signature
from callmodule.analysis import facts, rules
from callmodule.analysis.facts import ROWS, Element, Fact, Free, Mixed, Rows, Sizes, Term, Unproven, is_free, require
from callmodule.program import Description, Prepared, Verdict
from callmodule.signature import Spec

_MOST_SIZES = 64


class _Unsafe(Exception):
    """The dimension is not safe, whether or not the op's results are used."""


def _insist(condition: bool, why: str) -> None:
    if not condition:
        raise _Unsafe(why)


def verdicts(module: ir.Module, description: Description, prepared: Prepared) -> dict[str, Verdict]:
    """For each dimension variable. The unnamed sizes count as one, `?`, and its verdict holds when they are equal."""
    inputs = description.signature.inputs
    names = signature.variables(inputs) + [dims.UNKNOWN] * any(dims.UNKNOWN in (spec.shape or ()) for spec in inputs)
    found = {}
    for name in names:
        try:
            require(description.device_count == 1, "the model is split over several devices")
            require(not prepared.size_inputs, "the value of an input decides shapes")
            given = [_input_fact(spec, name) for spec in inputs]
            kept = description.signature.kept
            results = _Analysis(ir.main(module), [inputs[at] for at in kept], [given[at] for at in kept]).results()
            found[name] = Verdict("", tuple(fact.axis if isinstance(fact, Rows) else None for fact in results))
        except (Unproven, _Unsafe) as error:
            found[name] = Verdict(str(error), ())
    return found


def _input_fact(spec: Spec, name: str) -> Fact:
    if spec.shape is None:
        raise Unproven(f"{spec.name} has no fixed rank")
    axes = [axis for axis, dim in enumerate(spec.shape) if dim == name or name in dims.variables(dim)]
    require(len(axes) <= 1 and all(spec.shape[axis] == name for axis in axes), f"{spec} is not one row for each {name}")
    return Rows(axes[0], Term(1, (ROWS,))) if axes else Free()


def _operation(op: ir.Op) -> str:
    """The op's own name, also where it is dressed as a custom call or a composite. Empty for any other kernel."""
    name = (
        ir.target(op)
        if op.name == ir.CUSTOM_CALL
        else ir.text(op, "name")
        if op.name == "stablehlo.composite"
        else op.name
    )
    found = re.fullmatch(r"(?:stablehlo|chlo|mhlo)\.(\w+)", name)
    return found[1] if found else ""


class _Analysis:
    def __init__(self, main: ir.Op, specs: Sequence[Spec], inputs: Sequence[Fact]) -> None:
        self._main = main
        arguments = list(ir.body(main).arguments)
        self._specs = dict(zip(arguments, specs, strict=False))
        self._facts: dict[ir.Value, Fact] = dict.fromkeys(arguments, Free()) | dict(
            zip(arguments, inputs, strict=False)
        )
        self._symbols = itertools.count()
        self._budget = 50 * len(ir.walk(main))

    def results(self) -> list[Fact]:
        for op in ir.walk(self._main.parent):
            is_harmless = ir.target(op) == "shape_assertion" or op.name == "stablehlo.create_token"
            require(is_harmless or not ir.has_effect(op), f"{_label(op)} has a side effect")
        results = self._block(ir.body(self._main))
        for fact in results:
            if isinstance(fact, Mixed):
                raise Unproven(fact.why)
            require(isinstance(fact, Rows) or is_free(fact), "func.return gives the size as a value")
        return results

    def _block(self, block: ir.Block) -> list[Fact]:
        *body, end = ir.ops(block)
        self._budget -= len(body)
        _insist(self._budget >= 0, "stablehlo.while is nested too deeply to follow")
        for op in body:
            operands = [self._facts[value] for value in op.operands]
            if ir.target(op) == "shape_assertion":
                # Only main's own assertions are checked for the true shapes.
                _insist(
                    op.parent == self._main or is_free(operands[0]), "@shape_assertion is inside a loop or a branch"
                )
                continue
            try:
                results = self._op(op, operands)
            except Unproven as error:
                results = [Mixed(f"{_label(op)} {error}")] * len(op.results)
            self._facts.update(zip(op.results, results, strict=True))
            for value in (*op.operands, *op.results):
                _insist(not _fixes_rows(value, self._facts[value]), f"{_label(op)} has a fixed size for the rows")
        return [self._facts[value] for value in end.operands]

    def _op(self, op: ir.Op, operands: list[Fact]) -> list[Fact]:
        count = len(op.results)
        if op.name == "stablehlo.while":
            return self._loop(op, operands)
        if op.name in ir.BRANCHES:
            return self._branches(op, operands[0])
        if op.name == "stablehlo.optimization_barrier":
            return operands
        captured = [self._facts[value] for value in ir.captured(op)] if len(op.regions) else []
        if mixed := [fact for fact in operands + captured if isinstance(fact, Mixed)]:
            return [mixed[0]] * count
        if count == 1 and (sizes := self._sizes(op, operands)) is not None:
            return [Sizes(tuple(sizes))]
        require(all(map(is_free, captured)), "has a region that uses the rows")
        if all(map(is_free, operands)):
            return [Free()] * count
        has_rows = any(isinstance(fact, Rows) for fact in operands)
        require(_operation(op) in rules.RULES, "is not known to keep rows apart" if has_rows else rules.AS_VALUE)
        require(all(ir.shape_of(value.type) is not None for value in (*op.operands, *op.results)), "has no fixed rank")
        return [rules.RULES[_operation(op)](rules.Site(op, operands, self._elements))] * count

    def _unknown(self) -> Term:
        return Term(1, (f"{facts.OPAQUE}{next(self._symbols)}",))

    def _elements(self, value: ir.Value) -> Sequence[Element]:
        fact, count = self._facts[value], ir.element_count(value.type)
        if isinstance(fact, Sizes):
            return fact.elements
        if not isinstance(fact, Free) or count is None or count > _MOST_SIZES:
            raise Unproven("takes its sizes from the rows")
        self._facts[value] = known = Sizes(tuple(self._unknown() for _ in range(count)))
        return known.elements

    def _sizes(self, op: ir.Op, operands: list[Fact]) -> Sequence[Element] | None:
        """The elements of the op's result, if it is arithmetic on sizes that can be followed."""
        name, count = _operation(op), ir.element_count(op.result.type)
        if count is None or count > _MOST_SIZES or not re.fullmatch(r"u?i\d+", str(op.result.type.element_type)):
            return None
        if name == "get_dimension_size":
            return [self._dimension(op.operands[0], ir.integer(op, "dimension"))]
        if name == "constant":
            return None if (numbers := ir.small_integers(op.result)) is None else list(map(Term, numbers))
        counts = [ir.element_count(value.type) for value in op.operands]
        if not any(isinstance(fact, Sizes) for fact in operands) or any(isinstance(fact, Rows) for fact in operands):
            return None
        if any(size is None or size > _MOST_SIZES for size in counts):
            return None
        parts = [self._elements(value) for value in op.operands]
        if name == "reshape" or (name == "concatenate" and ir.integer(op, "dimension") == 0):
            return [element for part in parts for element in part]
        if name in ("slice", "gather") and op.operands[0].type.rank == 1:
            return _picked(op, parts)
        if name == "broadcast_in_dim" and counts == [1]:
            return list(parts[0]) * count
        if name in rules.ELEMENTWISE and op.name.startswith("stablehlo.") and name != "map":
            columns = zip(*(part if len(part) == count else list(part) * count for part in parts), strict=True)
            return [facts.combine(op, column, self._unknown()) for column in columns]
        return None

    def _dimension(self, array: ir.Value, axis: int) -> Term:
        fact, shape = self._facts[array], ir.shape_of(array.type)
        if isinstance(fact, Rows) and fact.axis == axis:
            return fact.size
        size = (
            (self._specs[array].shape or ())[axis] if array in self._specs else shape[axis] if shape else dims.UNKNOWN
        )
        return Term(size) if isinstance(size, int) else self._unknown() if size == dims.UNKNOWN else Term(1, (size,))

    def _branches(self, op: ir.Op, choice: Fact) -> list[Fact]:
        outcomes = [self._block(block) for block in ir.blocks(op)]
        if isinstance(choice, Mixed):
            return [choice] * len(op.results)
        require(is_free(choice), "chooses its branch by the number of rows")
        return [_merge(op, column) for column in zip(*outcomes, strict=True)]

    def _loop(self, op: ir.Op, operands: list[Fact]) -> list[Fact]:
        condition, body = ir.blocks(op)
        carried = [_merge(op, [fact]) for fact in operands]
        while True:
            self._facts.update(zip(body.arguments, carried, strict=True))
            merged = [_merge(op, pair) for pair in zip(carried, self._block(body), strict=True)]
            if merged == carried:
                break
            carried = merged
        self._facts.update(zip(condition.arguments, carried, strict=True))
        # Even with no result, a loop that padding could keep from ending is not safe.
        _insist(is_free(self._block(condition)[0]), "stablehlo.while has a trip count that depends on the rows")
        return carried


def _fixes_rows(value: ir.Value, fact: Fact) -> bool:
    """Whether the value's type allows only one number of rows."""
    if not isinstance(fact, Rows) or (shape := ir.shape_of(value.type)) is None:
        return False
    return shape[fact.axis] != dims.UNKNOWN


def _picked(op: ir.Op, parts: Sequence[Sequence[Element]]) -> Sequence[Element] | None:
    """Some of the elements of a vector, as when JAX looks up the bounds of an index in a shape."""
    if op.name == "stablehlo.slice":
        return parts[0][slice(*(ir.integers(op, name)[0] for name in ("start_indices", "limit_indices", "strides")))]
    places = [term.factor for term in parts[1] if term is not None and not term.symbols]
    is_plain = ir.integers(op, "slice_sizes") == [1] and "batching" not in str(op.attributes["dimension_numbers"])
    is_known = len(places) == len(parts[1]) == ir.element_count(op.result.type)
    return (
        [parts[0][at] for at in places]
        if is_plain and is_known and all(0 <= at < len(parts[0]) for at in places)
        else None
    )


def _merge(op: ir.Op, options: Sequence[Fact]) -> Fact:
    """What holds for a value that may be any of `options`."""
    first = options[0]
    if all(map(is_free, options)):
        return Free()
    if isinstance(first, Rows) and all(isinstance(fact, Rows) and fact == first for fact in options):
        return first
    why = rules.AS_VALUE if any(isinstance(fact, Sizes) and not is_free(fact) for fact in options) else "mixes rows"
    return next((fact for fact in options if isinstance(fact, Mixed)), Mixed(f"{op.name} {why}"))


def _label(op: ir.Op) -> str:
    return f"@{ir.target(op)}" if op.name == ir.CUSTOM_CALL else str(op.name)
