"""`Program`, which `specialize` gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from callmodule._core.dtypes import Array
from callmodule._core.signature import Spec


@dataclass(frozen=True)
class Program:
    """A static module for one platform."""

    module: bytes = field(repr=False)
    """The serialized module, in the format that was asked for."""
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    platforms: tuple[str, ...]
    weights: Mapping[str, Array] = field(repr=False, compare=False)
    """The values of the last inputs, by name, if the weights were split out."""
