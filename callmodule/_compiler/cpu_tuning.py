"""The order of the passes that tune a model for one CPU."""

from callmodule import _ir as ir
from callmodule._compiler.passes.cpu.channels_last import ChannelsLast
from callmodule._compiler.passes.cpu.gather_windows import GatherWindows
from callmodule._compiler.passes.cpu.mark_kernels import MarkKernels
from callmodule._compiler.passes.cpu.pack_weights import PackWeights, products_with
from callmodule._compiler.passes.cpu.pad_convolutions import PadConvolutions
from callmodule._compiler.passes.cpu.store_lower_precision import StoreLowerPrecision
from callmodule._compiler.passes.cpu.unroll_loops import UnrollLoops
from callmodule._compiler.passes.cpu.unroll_windows import UnrollWindows
from callmodule._compiler.passes.cpu.use_lower_precision import UseLowerPrecision
from callmodule._compiler.passes.layouts import stored
from callmodule._compiler.passes.layouts.merge_products import MergeProducts
from callmodule._compiler.passes.layouts.store_weight_layouts import StoreWeightLayouts
from callmodule._core.program import Tuning
from callmodule._ir import parsing


def store_weights(module: ir.Module, tuning: Tuning) -> int:
    """Before the weights are lifted. It gives the number of products that `tuning.precision` applies to."""
    if not ir.walk(module, "stablehlo.dot_general", "stablehlo.convolution", "stablehlo.dynamic_conv"):
        return 0
    if tuning.precision or not tuning.strict_numerics:
        StoreWeightLayouts().run(module)
    if not tuning.strict_numerics:
        MergeProducts().run(module)
        MarkKernels().run(module)
    lowered = StoreLowerPrecision(tuning.precision).run(module) if tuning.precision else 0
    parsing.run_native(module, "cse")
    return lowered


def packable_bytes(module: ir.Module) -> int:
    """Of a module whose weights are lifted: about how much memory their packed copies take."""
    arguments = ir.body(ir.main(module)).arguments
    weights = [arguments[index] for index in _weight_positions(module)]
    packed = [value for value in weights if products_with(value) or any(map(stored.is_mark, ir.users(value)))]
    return sum((ir.element_count(value.type) or 0) * ir.dtype_of(value.type).itemsize for value in packed)


def rewrite_static(module: ir.Module, tuning: Tuning, *, pack: bool) -> None:
    """After refinement. With `pack`, XLA keeps a packed copy of the weights."""
    if not tuning.strict_numerics:
        if pack:
            UnrollLoops().run(module)
        ChannelsLast().run(module)
        UnrollWindows().run(module)
        GatherWindows().run(module)
        PadConvolutions().run(module)
    if tuning.precision:
        UseLowerPrecision().run(module)
    stored.unmark(module)
    parsing.run_native(module, "cse")
    if pack:
        PackWeights(_weight_positions(module), double_rows=not tuning.strict_numerics).run(module)


def _weight_positions(module: ir.Module) -> tuple[int, ...]:
    return tuple(index for index, role in enumerate(ir.parameters(ir.main(module))) if role.role == "weight")
