"""Variables that a function changes. Keras advances its random seeds even in inference, where no result uses them."""

import functools
from collections.abc import Iterable, Mapping

from callmodule import _ir as ir
from callmodule.errors import CallModuleError


def refuse_if_used(module: ir.Module, results: Iterable[ir.Value], changed: Mapping[ir.Value, str]) -> None:
    """A model here keeps no state between calls, so no result may depend on a variable that the function changes."""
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
            found.add(value)
        return found

    for value in sources(results) & changed.keys() if changed else ():
        raise CallModuleError(
            f"the function changes a variable that its results depend on (AssignVariableOp {changed[value]}), and a "
            "model here has no state. Export it for inference, or return the new value and pass it to the next call"
        )
