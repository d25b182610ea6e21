"""Which dimensions are padded. `?` stands for all the sizes that have no name."""

import warnings
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from callmodule._core import signature
from callmodule._core.program import Masking
from callmodule.errors import CallModuleError, listed

BucketSizes: TypeAlias = Mapping[str, tuple[int, ...]]
"""The buckets of each dimension that is padded. They are empty where they are automatic."""


def reasons(masking: Masking, by_variable: Mapping[str, str]) -> dict[str, str]:
    """One of the masking's tables, by dimension. A reason is empty if some variable of the dimension has none."""
    found: dict[str, str] = {}
    for variable in signature.variables(masking.inputs):
        name = signature.dimension_of(variable)
        found[name] = found.get(name, "any") and by_variable.get(variable, "")
    return found


def choose(masking: Masking, option: object) -> BucketSizes:
    """The buckets for the option `buckets`."""
    obstacles = reasons(masking, masking.obstacles)
    if isinstance(option, str) and option == "auto":
        return {name: () for name, obstacle in obstacles.items() if not obstacle}
    if not isinstance(option, Mapping):
        raise CallModuleError(f'buckets must be "auto" or a dict such as {{"b": [1, 8, 64]}}, not {option!r}')
    for name in option:
        if name not in obstacles:
            raise CallModuleError(f"the model has no dimension {name!r} to pad; it has: {listed(obstacles)}")
        if obstacles[name]:
            warnings.warn(f"the dimension {name} is not padded: {obstacles[name]}", stacklevel=4)
    chosen = {name: _sizes(name, given) for name, given in option.items()}
    return {name: sizes for name, sizes in chosen.items() if not obstacles[name]}


def _sizes(name: str, given: object) -> tuple[int, ...]:
    if isinstance(given, str) and given == "auto":
        return ()
    sizes = list(given) if isinstance(given, Iterable) else []
    if not (sizes and all(isinstance(size, int | np.integer) and size > 0 for size in sizes)):
        raise CallModuleError(f'the buckets of {name} must be "auto" or a list of positive sizes, not {given!r}')
    return tuple(sorted(set(map(int, sizes))))
