import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._ir import bytecode
from callmodule._xla import mlir


class InlineResources(Pass):
    """Turns each `dense_resource` constant, as torch-mlir writes weights, into the dense one that XLA needs.

    A constant whose blob is missing was elided when the module was printed, and is an error.
    """

    def run(self, module: ir.Module) -> None:
        resources = [op for op in ir.walk(module, ir.CONSTANT) if not ir.is_dense(op)]
        if not resources:
            ir.decline(ir.main(module), "every constant is already dense")
        for op in resources:
            if (data := _blob_of(op)) is None:
                raise ir.ModuleError(
                    f"the constant {str(op.attributes['value'])[:80]} has no values here: it was elided when the "
                    "module was printed. Print it without a limit on large elements, or save it as bytecode",
                    op.location,
                )
            dtype = ir.dtype_of(op.result.type)
            if len(data) != (ir.element_count(op.result.type) or 0) * dtype.itemsize:
                raise ir.ModuleError(f"a blob of {len(data)} bytes is not a {op.result.type}", op.location)
            op.attributes["value"] = ir.dense(np.frombuffer(data, dtype).reshape(op.result.type.shape))


def _blob_of(constant: ir.Op) -> bytes | None:
    """The bindings cannot hand a blob over. Bytecode has it as it is, and text as hex digits, which is far slower."""
    copy = constant.clone(ip=False)
    reader = bytecode.Reader(mlir.bytecode(copy))
    copy.erase()
    while (section := reader.section())[0] not in (bytecode.RESOURCES, bytecode.STRINGS):
        reader.at += section[1]
    if section[0] != bytecode.RESOURCES or not section[1]:
        return None
    alignment, size = reader.number(), reader.number()
    reader.at += -reader.at % alignment
    return reader.take(size)
