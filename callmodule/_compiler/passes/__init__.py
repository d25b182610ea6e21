"""The rewrites, one in a file.

A pass is a frozen dataclass whose fields are its options. Its docstring is its entry in docs/passes.md,
and the example there is the first case of its file in lit/passes.
"""

from typing import ClassVar, Protocol

from callmodule import _ir as ir


class Pass(Protocol):
    name: ClassVar[str]

    def run(self, module: ir.Module) -> object:
        """Rewrite `module` in place."""
