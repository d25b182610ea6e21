from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from callmodule import _ir as ir
from callmodule._compiler.analysis.shapes import rules
from callmodule._compiler.analysis.shapes.following import Analysis
from callmodule._compiler.analysis.shapes.sites import Site, Unfollowed
from callmodule._compiler.passes.masking import indexing, moving, padded, reducing, reshaping, windows
from callmodule._compiler.passes.masking.bucket import INDEX, Bucket, index
from callmodule._compiler.passes.pin_size_arithmetic import PinSizeArithmetic
from callmodule._core import dims, signature
from callmodule._core.program import Parameter
from callmodule._core.signature import SpecShape
from callmodule._core.spans import Span
from callmodule._ir import array_ops as ops
from callmodule._ir import parsing
from callmodule.errors import listed

_RULES: dict[str, Callable[[Bucket, Site], ir.Value | Sequence[ir.Value] | None]] = {
    **dict.fromkeys(rules.RULES, padded.keep),
    **dict.fromkeys(("broadcast_in_dim", "dynamic_broadcast_in_dim"), moving.broadcast),
    **dict.fromkeys(("reshape", "dynamic_reshape"), reshaping.reshape),
    **dict.fromkeys(("slice", "real_dynamic_slice"), moving.slice_),
    **dict.fromkeys(("pad", "dynamic_pad"), moving.pad),
    **dict.fromkeys(("dot", "dot_general"), reducing.dot),
    **dict.fromkeys(("top_k", "topk", "dynamic_top_k"), reducing.top_k),
    **dict.fromkeys(("convolution", "dynamic_conv"), windows.convolution),
    **dict.fromkeys(("reduce_window", "dynamic_reduce_window"), windows.reduce_window),
    **dict.fromkeys(("gather", "dynamic_gather"), indexing.gather),
    "concatenate": moving.concatenate,
    "dynamic_iota": moving.iota,
    "dynamic_slice": moving.dynamic_slice,
    "dynamic_update_slice": moving.update_slice,
    "get_dimension_size": moving.dimension_size,
    "reduce": reducing.reduce,
    "reverse": moving.reverse,
    "scatter": indexing.scatter,
    "select_and_scatter": windows.select_and_scatter,
    "sort": reducing.sort,
}
"""A rule gives the values that replace its op, or None if it has changed the op in place."""


@dataclass(frozen=True)
class MaskPadding:
    """Gives `main` the static shapes of a bucket, such that what pads its arguments cannot change a real result.

    `shapes` has the shape of each input in variables, such as `[b,s],[b]`. `buckets` has the most that each padded
    variable may be, such as `s:16`, and `exact` has the value of each other one. `main` gets a last argument with the
    true sizes, in the order of `buckets`. Each result has its real elements first, and anything after them.

    Shape assertions are removed unchecked, since they are about the true sizes. Calls must be inlined. If an op cannot
    be masked along a padded variable, that is an error.
    """

    name: ClassVar[str] = "mask-padding"
    shapes: tuple[str, ...] = ()
    buckets: Mapping[str, int] = field(default_factory=dict)
    exact: Mapping[str, int] = field(default_factory=dict)

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        if not self.buckets:
            ir.decline(main, "no variable is padded")
            return
        shapes = list(map(signature.parse_shape, self.shapes))
        PinSizeArithmetic().run(module)
        analysis = self._analyse(main, shapes)
        for argument, position in zip(ir.body(main).arguments, ir.input_positions(main), strict=True):
            if position is not None:
                padded.set_shape(
                    argument, [dims.evaluate(dim, {**self.exact, **self.buckets}) for dim in shapes[position]]
                )
        bucket = self._add_true_sizes(main)
        for site in analysis.sites:
            with ir.before(site.op):
                _rewrite(bucket, site)
        ir.update_type(main)
        parsing.run_native(module, "canonicalize,cse")

    def _analyse(self, main: ir.Op, shapes: Sequence[SpecShape]) -> Analysis:
        if len(shapes) <= max((at for at in ir.input_positions(main) if at is not None), default=-1):
            raise ir.ModuleError(f"got {len(shapes)} shapes, but main has more inputs", main.location)
        names = {name for shape in shapes for dim in shape or () for name in dims.variables(dim)}
        sizes = {**self.exact, **self.buckets}
        if missing := [name for name in sorted(names | set(sizes)) if not 0 < sizes.get(name, 0) < 2**31]:
            raise ir.ModuleError(f"buckets or exact must give a positive size for {listed(missing)}", main.location)
        try:
            analysis = Analysis(main, shapes)
            for name in sorted(self.buckets.keys() & analysis.findings.obstacles.keys()):
                raise Unfollowed(analysis.findings.obstacles[name])
        except Unfollowed as error:
            raise ir.ModuleError(f"the padding cannot be masked: {error}", main.location) from None
        return analysis

    def _add_true_sizes(self, main: ir.Op) -> Bucket:
        type_, role = ir.tensor_type((len(self.buckets),), INDEX), Parameter("sizes", len(self.shapes))
        (vector,) = ir.append_arguments(main, [type_], [role])
        with ir.at_start(main):
            true = {name: ops.reshape(ops.strided(vector, [at], [1]), []) for at, name in enumerate(self.buckets)}
            anchor = ir.defining(index(0))
        spans = {name: Span(size, size) for name, size in self.exact.items()}
        return Bucket(spans | {name: Span(1, size) for name, size in self.buckets.items()}, true, anchor)


def _rewrite(bucket: Bucket, site: Site) -> None:
    op = site.op
    if ir.target(op) == "shape_assertion":
        op.erase()
        return
    for position, (value, shape) in enumerate(zip(list(op.operands), site.operands, strict=True)):
        if shape:
            op.operands[position] = padded.fit(value, bucket.rooms(shape))
    if site.is_static:
        return
    if op.name == "stablehlo.while":
        for block in ir.blocks(op):
            for argument, shape in zip(block.arguments, site.results, strict=True):
                padded.set_shape(argument, bucket.rooms(shape))
    values = _RULES.get(rules.name_of(op), reducing.kernel)(bucket, site)
    if values is not None:
        ir.replace(op, values if isinstance(values, Sequence) else [values])
