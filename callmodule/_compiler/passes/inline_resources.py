import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from callmodule import _ir as ir


@dataclass(frozen=True)
class InlineResources:
    """Turns each `dense_resource` constant, as torch-mlir writes weights, into the dense one that XLA needs.

    A constant whose blob is missing was elided when the module was printed, and is an error.
    """

    name: ClassVar[str] = "inline-resources"

    def run(self, module: ir.Module) -> None:
        resources = [op for op in ir.walk(module, ir.CONSTANT) if not ir.is_dense(op)]
        if not resources:
            ir.decline(ir.main(module), "every constant is already dense")
        for op in resources:
            # A blob starts with four bytes that give its alignment.
            blob = re.search(r': "0x[0-9A-F]{8}([0-9A-F]*)"', ir.printed(op))
            if not blob:
                raise ir.ModuleError(
                    f"the constant {str(op.attributes['value'])[:80]} has no values here: it was elided when the "
                    "module was printed. Print it without a limit on large elements, or save it as bytecode",
                    op.location,
                )
            data, dtype = bytes.fromhex(blob[1]), ir.dtype_of(op.result.type)
            if len(data) != (ir.element_count(op.result.type) or 0) * dtype.itemsize:
                raise ir.ModuleError(f"a blob of {len(data)} bytes is not a {op.result.type}", op.location)
            op.attributes["value"] = ir.dense(np.frombuffer(data, dtype).reshape(op.result.type.shape))
