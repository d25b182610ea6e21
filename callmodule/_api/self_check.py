"""Running StableHLO's self-checking programs, whose `check.expect_*` calls become comparisons on the device."""

from typing import Any

from callmodule import _ir as ir
from callmodule._api import loading
from callmodule._api.compare import compare
from callmodule._compiler import outside_weights, pipeline
from callmodule._compiler.passes.expose_checks import ExposeChecks
from callmodule._compiler.passes.inline_calls import InlineCalls
from callmodule._compiler.passes.validate import Validate
from callmodule._core.program import ReadOptions
from callmodule._formats.readers import read
from callmodule._formats.source import Source, SourceLike
from callmodule._ir import parsing
from callmodule._runtime.comparator import Comparison
from callmodule._xla import mlir
from callmodule.errors import CallModuleError

_LIMITS: dict[str, dict[str, Any]] = {
    "check.eq": {"ulps": 0},
    "check.expect_eq": {"ulps": 0},
    "check.expect_close": {"ulps": 3},
    "check.expect_almost_eq": {"atol": 0.001},
}


def run_checks(source: SourceLike, device: str | None, tolerance: float | None) -> list[tuple[str, Comparison]]:
    """Each check's name and outcome. `tolerance` takes the place of the limits for floats."""
    export = read(Source(source), ReadOptions())
    if inputs := export.description.signature.inputs:
        raise CallModuleError(f"a self-checking program takes no arguments, but this one takes {len(inputs)}")
    with parsing.opened_export(export) as module:
        # It has a result that nothing need use, and would be removed as dead code.
        for op in ir.custom_calls(module, "check.eq"):
            op.attributes["has_side_effect"] = ir.mlir.BoolAttr.get(True)
        pipeline.run(pipeline.normalizing(module, export.description), module)
        Validate().run(module)
        outside_weights.put_back(module)
        InlineCalls().run(module)
        names = ExposeChecks().run(module)
        exposed = mlir.bytecode(module)
    if not names:
        raise CallModuleError("the program has no check.expect_* or check.eq call, so it checks nothing")
    results = loading.load(exposed, device=device, cache_dir=False, strict_numerics=True).on_device().call_flat()
    return [
        (name, compare(expected, actual, **(_LIMITS[name] if tolerance is None else {"tolerance": tolerance})))
        for name, actual, expected in zip(names, results[::2], results[1::2], strict=True)
    ]
