"""The list of main's parameters, which says what each argument is for.

It is an attribute of main, so it travels with the module. `append_arguments` and `replace_arguments` keep it true.
"""

from collections.abc import Iterable

from callmodule._core.program import Parameter
from callmodule._ir.handles import Op
from callmodule._xla.mlir import ir as mlir

_ATTRIBUTE = "callmodule.parameters"
_NAMED_SIZES = "callmodule.named_sizes"


def has_parameters(function: Op) -> bool:
    return _ATTRIBUTE in function.attributes


def parameters(function: Op) -> list[Parameter]:
    entries = [entry.split() for entry in function.attributes[_ATTRIBUTE].value.split(",") if entry]
    return [Parameter(role, int(position)) for role, position in entries]


def set_parameters(function: Op, roles: Iterable[Parameter]) -> None:
    function.attributes[_ATTRIBUTE] = mlir.StringAttr.get(",".join(f"{role} {position}" for role, position in roles))


def forget_parameters(function: Op) -> None:
    """For a module that leaves callmodule."""
    for name in (name for name in (_ATTRIBUTE, _NAMED_SIZES) if name in function.attributes):
        del function.attributes[name]


def mark_named_sizes(function: Op) -> None:
    """Record that the inputs' variables are a user's names for what the producer left as `?`."""
    function.attributes[_NAMED_SIZES] = mlir.UnitAttr.get()


def has_named_sizes(function: Op) -> bool:
    return _NAMED_SIZES in function.attributes


def input_positions(function: Op) -> list[int | None]:
    """For each argument, its position among the flat inputs, or None. With no list, every argument is an input."""
    if not has_parameters(function):
        return list(range(len(function.regions[0].blocks[0].arguments)))
    return [position if role == "input" else None for role, position in parameters(function)]
