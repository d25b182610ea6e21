"""The rewrites, one in a file."""

import re
from dataclasses import dataclass
from typing import dataclass_transform

from callmodule import _ir as ir
from callmodule._ir import parsing


@dataclass_transform(frozen_default=True)
class Pass:
    """A subclass is a frozen dataclass, whose fields are its options.

    Its docstring is its entry in docs/passes.md, and the example there is the first case of its file in lit/passes.
    """

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, repr=False, eq=False)(cls)

    @property
    def name(self) -> str:
        return name_of(type(self))

    def run(self, module: ir.Module) -> object:
        """Rewrite `module` in place."""
        raise NotImplementedError


def name_of(kind: type[Pass]) -> str:
    """`FoldBranches` is `fold-branches`."""
    return "-".join(re.findall("[A-Z][a-z]*", kind.__name__)).lower()


class Native(Pass):
    """Passes of MLIR or StableHLO, as MLIR spells a pipeline."""

    text: str

    @property
    def name(self) -> str:
        return self.text

    def run(self, module: ir.Module) -> None:
        parsing.run_native(module, self.text)
