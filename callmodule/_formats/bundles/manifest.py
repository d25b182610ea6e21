"""What a bundle holds. Users store these records, so a field may be added with a default, and never changed."""

from collections.abc import Mapping
from typing import NamedTuple

from callmodule._core.dtypes import Array
from callmodule._core.program import Description, Request, Tuning

VERSION = 2
"""The newest that this release reads."""
MARK = "callmodule-bundle"
"""The name of the first member."""
MEMBER = "manifest.json"


class Function(NamedTuple):
    """An export, for all its platforms."""

    module: Array
    """The bytes of a portable artifact, which has a placeholder for each of `constants`."""
    constants: tuple[str, ...]
    description: Description


class Code(NamedTuple):
    request: Request
    record: Array


class Target(NamedTuple):
    """What was compiled on one kind of machine. Only the code that `conditions` names may read its records."""

    conditions: Mapping[str, str]
    record: Array
    """The prepared program and its masking."""
    weights: tuple[str, ...]
    executables: tuple[Code, ...]


class Manifest(NamedTuple):
    functions: tuple[Function, ...]
    """The model, and then its gradients."""
    targets: tuple[Target, ...]
    baked: Mapping[int, str]
    """The weight for each flat input that has become a part of the program."""
    bound: Mapping[str, str]
    """The weight for each other bound input, by the input's name."""
    buckets: Mapping[str, tuple[int, ...]]
    padding: Mapping[str, Array]
    """The values that 0.1.0 padded with on a user's word. They are reported, and not used."""
    tuning: Tuning
    signature: str | None

    @property
    def version(self) -> int:
        """The oldest that can hold it, so that older releases still read what they can."""
        return 2 if self.functions[0].description.signature.is_named else 1

    @property
    def weights(self) -> list[str]:
        lists = [*(f.constants for f in self.functions), self.baked.values(), self.bound.values()]
        return list(dict.fromkeys(name for names in [*(t.weights for t in self.targets), *lists] for name in names))
