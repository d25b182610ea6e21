"""Variables that a function changes. Keras advances its random seeds even in inference, where no result uses them."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence

from callmodule import _ir as ir
from callmodule.errors import CallModuleError


class Changes:
    """A model here keeps no state between calls, so no result may depend on a variable that the function changes."""

    def __init__(self) -> None:
        self._changed: dict[ir.Value, str] = {}
        self._operands: dict[ir.Value, list[ir.Value]] = collections.defaultdict(list)
        self._asserted: list[ir.Value] = []

    def note_change(self, first_value: ir.Value, node: str) -> None:
        self._changed[first_value] = node

    def note_op(self, operands: Sequence[ir.Value], results: Iterable[ir.Value]) -> None:
        """A lowering may fold a variable into an index or a shape, which leaves no trace of it in the module."""
        for result in results:
            self._operands[result] += operands

    def note_assertion(self, truth: ir.Value) -> None:
        self._asserted.append(truth)

    def refuse_if_used(self, module: ir.Module, results: Iterable[ir.Value]) -> None:
        if self._changed:
            for value in _sources(module, [*results, *self._asserted], self._operands) & self._changed.keys():
                raise refusal(self._changed[value])


def refusal(node: str) -> CallModuleError:
    return CallModuleError(
        f"the function changes a variable that its results depend on (AssignVariableOp {node}), and a "
        "model here has no state. Export it for inference, or return the new value and pass it to the next call"
    )


def _sources(module: ir.Module, results: list[ir.Value], operands: Mapping[ir.Value, list[ir.Value]]) -> set[ir.Value]:
    functions = ir.functions(module)

    @functools.cache
    def arguments_for(name: str, position: int) -> list[int]:
        block = ir.body(functions[name])
        found = sources([ir.terminator(block).operands[position]])
        return [index for index, argument in enumerate(block.arguments) if argument in found]

    def sources(values: Iterable[ir.Value]) -> set[ir.Value]:
        found, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in found and (op := ir.producer(value)) is not None:
                if op.name == "func.call":
                    pending += [op.operands[at] for at in arguments_for(ir.text(op, "callee"), value.result_number)]
                else:
                    pending += [*op.operands, *ir.captured(op)]
            pending += () if value in found else operands.get(value, ())
            found.add(value)
        return found

    return sources(results)
