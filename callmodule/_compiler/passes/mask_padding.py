import math
from collections.abc import Mapping, Sequence
from dataclasses import field

from callmodule import _ir as ir
from callmodule._compiler.analysis.shapes import Analysis
from callmodule._compiler.ops import padded, record_for
from callmodule._compiler.ops.bucket import Bucket, index
from callmodule._compiler.ops.site import Dims, Site, Unfollowed
from callmodule._compiler.passes import Pass
from callmodule._core import dims, signature
from callmodule._core.program import Parameter
from callmodule._core.signature import SpecShape
from callmodule._core.spans import Span
from callmodule._ir import array_ops as ops
from callmodule._ir import parsing
from callmodule._ir.sized import INDEX
from callmodule.errors import listed


class MaskPadding(Pass):
    """Gives `main` the static shapes of a bucket, such that what pads its arguments cannot change a real result.

    `shapes` has the shape of each input in variables, such as `[b,s],[b]`. `buckets` has the most that each padded
    variable may be, such as `s:16`, and `exact` has the value of each other one. `main` gets a last argument with the
    true sizes, in the order of `buckets`. Each result has its real elements first, and anything after them. If a
    result is an input that has grown along one axis, as a cache does, that input gets the result's room, so that the
    result can be passed back as it is.

    Shape assertions are removed unchecked, since they are about the true sizes. Calls must be inlined. If an op cannot
    be masked along a padded variable, that is an error.
    """

    shapes: tuple[str, ...] = ()
    buckets: Mapping[str, int] = field(default_factory=dict)
    exact: Mapping[str, int] = field(default_factory=dict)

    def run(self, module: ir.Module) -> None:
        main = ir.main(module)
        if not self.buckets:
            ir.decline(main, "no variable is padded")
            return
        empty = [name for name, size in self.exact.items() if size == 0]
        shapes = [signature.with_zeros(signature.parse_shape(text), empty) for text in self.shapes]
        analysis, arguments = self._analyse(main, shapes), list(ir.body(main).arguments)
        inputs = [argument for argument, at in zip(arguments, ir.input_positions(main), strict=True) if at is not None]
        bucket = self._add_true_sizes(main)
        _give_room(bucket, {argument: analysis.shapes[argument] for argument in inputs}, analysis.results)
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
        if missing := [
            name for name in sorted(names | set(sizes)) if not (name in self.buckets) <= sizes.get(name, -1) < 2**31
        ]:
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
            true = {name: ops.item(vector, at) for at, name in enumerate(self.buckets)}
            anchor = ir.defining(index(0))
        spans = {name: Span(size, size) for name, size in self.exact.items()}
        return Bucket(spans | {name: Span(1, size) for name, size in self.buckets.items()}, true, anchor)


def _give_room(bucket: Bucket, inputs: Mapping[ir.Value, Dims], results: Sequence[Dims]) -> None:
    grown = {}
    for result in dict.fromkeys(results):
        # A decoder's cache is larger than the step that is added to it.
        if sources := [shape for shape in inputs.values() if _has_grown(bucket, shape, result)]:
            grown[max(sources, key=lambda shape: math.prod(bucket.rooms(shape)))] = result
    for argument, shape in inputs.items():
        padded.set_shape(argument, list(map(max, bucket.rooms(shape), bucket.rooms(grown.get(shape, shape)))))


def _has_grown(bucket: Bucket, old: Dims, new: Dims) -> bool:
    changed = [(before, after) for before, after in zip(old, new, strict=False) if before != after]
    if len(old) != len(new) or len(changed) != 1:
        return False
    ((before, after),) = changed
    return bucket.varies(before) and before.variables.isdisjoint((after - before).variables)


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
    values = record_for(op).mask(bucket, site)
    if values is not None:
        ir.replace(op, values if isinstance(values, Sequence) else [values])
