from callmodule import _ir as ir
from callmodule._compiler.analysis.fixed import FLOAT32
from callmodule._compiler.kernels import exact_forms, storing
from callmodule._compiler.kernels.forms import Floats, Form, Whole
from callmodule._compiler.passes import Pass


class StorePanels(Pass):
    """Stores the weights of products and convolutions as our kernels read them, in panels of 16 columns.

    A float32 weight gets the smallest type that holds all its bits: int8 with scales, bfloat16 or float16. So does an
    embedding, and one that is tied to a product is looked up in the panels. It takes the layers that a loop picks from
    a stack, the kernels that `mark-kernels` found finite, and the weights of int8 products. A matrix that any other op
    uses too stays as it is, so that it is stored once.
    """

    def run(self, module: ir.Module) -> None:
        storing.store_weights(module, _form, copies_shared=False)


def _form(use: storing.Use) -> Form | None:
    if ir.dtype_of(use.matrices.type) != FLOAT32:
        return Whole()
    form = exact_forms.smallest(use.matrices) if use.may_be_narrow else Floats("f32")
    if use.is_table:
        return None if form == Floats("f32") else form
    widening = ir.producer_named(use.other, "convert")
    has_narrow_rows = widening is not None and str(widening.operands[0].type.element_type) == "bf16"
    return Floats("bf16", has_narrow_rows) if form == Floats("bf16") else form
