"""The rewrites, one in a file.

A pass is a frozen dataclass whose fields are its options. Its docstring is its entry in docs/passes.md,
and the example there is the first case of its file in lit/passes.
"""

from typing import NamedTuple, Protocol

from callmodule import _ir as ir
from callmodule._ir import parsing


class Pass(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, module: ir.Module) -> object:
        """Rewrite `module` in place."""


class Native(NamedTuple):
    """Passes of MLIR or StableHLO."""

    name: str
    """As MLIR spells a pipeline."""

    def run(self, module: ir.Module) -> None:
        parsing.run_native(module, self.name)
