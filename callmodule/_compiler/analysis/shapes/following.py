"""Following the dimension variables through main."""

from collections.abc import Sequence

from callmodule import _ir as ir
from callmodule._compiler.analysis import folding, kernels
from callmodule._compiler.analysis.folding import Elements
from callmodule._compiler.analysis.shapes import formulas, rules
from callmodule._compiler.analysis.shapes.sites import Dims, Findings, Site, Unfollowed
from callmodule._compiler.analysis.size_arithmetic import SizeArithmetic
from callmodule._core import dims, signature
from callmodule._core.program import Description, Masking, Prepared
from callmodule._core.signature import SpecShape
from callmodule._core.sizes import ONE, ZERO, Size, constant, variable
from callmodule._core.spans import Span, Spans


def masking(module: ir.Module, description: Description, prepared: Prepared) -> Masking:
    specs = signature.with_every_size_named(description.signature.inputs)
    try:
        if description.device_count > 1:
            raise Unfollowed("the model is split over several devices")
        if prepared.size_inputs:
            raise Unfollowed("the value of an input decides shapes")
        if prepared.has_bounds:
            raise Unfollowed("a size depends on data")
        found = Analysis(ir.main(module), [spec.shape for spec in specs])
    except Unfollowed as error:
        return Masking(dict.fromkeys(signature.variables(specs), str(error)))
    has_kernels = any(kernels.batch_rank(site.op) for site in found.sites)
    return Masking(found.findings.obstacles, tuple(found.findings.conditions), tuple(found.results), has_kernels)


class Analysis:
    """It raises Unfollowed if any shape cannot be told."""

    def __init__(self, main: ir.Op, inputs: Sequence[SpecShape]) -> None:
        """`inputs` has a shape for each flat input, with a name for every size."""
        self.findings = Findings()
        self.sites: list[Site] = []
        """One for each op outside per-element regions, outer before inner and earlier before later."""
        self.shapes: dict[ir.Value, Dims] = {}
        self._elements: dict[ir.Value, Elements] = {}
        self._limits: dict[ir.Value, frozenset[Size]] = {}
        """For the elements of a value to be right, these are all at least 0."""
        self._formulas = formulas.Formulas()
        arguments = ir.body(main).arguments
        for argument, position in zip(arguments, ir.input_positions(main), strict=True):
            shape = ir.shape_of(argument.type) if position is None else inputs[position]
            if shape is None:
                raise Unfollowed("an input has no fixed rank")
            self.shapes[argument] = self._as_declared(argument, tuple(dims.parse(str(dim)) for dim in shape))
        self.results = self._block(ir.body(main)).operands
        for op, origin in SizeArithmetic(main).loose_ops():
            sizes, lengths = ([self.shapes[v][axis] for v, axis in axes] for axes in (origin.sizes, origin.iotas))
            self._site(op).keep_exact("computes from sizes what could be rounded differently with padding", *sizes)
            if lengths:  # An exact call folds it if they are all 1.
                self.findings.at_least(sum(lengths, ZERO), constant(len(lengths) + 1))

    def _block(self, block: ir.Block) -> Site:
        """It gives the site of the op that ends the block."""
        *body, end = ir.ops(block)
        for op in body:
            if op.name in ir.CONTROL_FLOW:
                self._control_flow(op)
                continue
            try:
                self._op(op)
            except Unfollowed as error:
                raise Unfollowed(f"{ir.label(op)} {error}") from None
            except (ArithmeticError, LookupError, ValueError):
                raise Unfollowed(f"{ir.label(op)} has shapes that cannot be followed") from None
        site = self._site(end)
        self.sites.append(site)
        return site

    def _site(self, op: ir.Op) -> Site:
        return Site(op, [self.shapes[value] for value in op.operands], self._sizes_in, self.findings)

    def _op(self, op: ir.Op) -> None:
        site = self._site(op)
        if ir.target(op) == "shape_assertion":
            self._assertion(site)
            return
        if op.name in (ir.MANUAL, "func.call"):
            raise Unfollowed("is not looked into")
        if len(op.regions) and not all(ir.producer_named(value, "constant") for value in ir.captured(op)):
            raise Unfollowed("has a region that uses a value from outside")
        is_static = not any(map(_is_dynamic, op.results.types))
        if is_static and all(map(rules.is_fixed, site.operands)) and not ir.shape_operands(op):
            site.is_static = True
            site.results = [tuple(map(constant, _static_shape(type_))) for type_ in op.results.types]
        else:
            self._apply_rule(site)
        self.shapes.update(zip(op.results, map(self._as_declared, op.results, site.results), strict=True))
        self._fold(site)
        self.sites.append(site)

    def _apply_rule(self, site: Site) -> None:
        op = site.op
        found = rules.RULES.get(rules.name_of(op), rules.other)(site)
        shapes = found if isinstance(found, list) else [found] * len(op.results)
        new = [size for shape in shapes for size in shape]
        # The start of a slice may be any value.
        given = [] if op.name == "stablehlo.real_dynamic_slice" else ir.shape_operands(op)
        amounts = [size for at, value in enumerate(op.operands) if value in given for size in site.sizes(at)]
        if not all(map(formulas.is_known, new + amounts)):
            raise Unfollowed("has a size that is not a formula of the dimension variables")
        for size in new:
            self.findings.at_least(size)
        site.results = shapes

    def _as_declared(self, value: ir.Value, shape: Dims) -> Dims:
        """A type may fix a size that its op leaves open."""
        if (declared := ir.shape_of(value.type)) is None or len(declared) != len(shape):
            if not _is_dynamic(value.type):
                return ()
            raise Unfollowed("has a value with no fixed rank")
        pairs = zip(declared, shape, strict=True)
        return tuple(self.findings.same(constant(dim), size) if isinstance(dim, int) else size for dim, size in pairs)

    def _assertion(self, site: Site) -> None:
        (truth,) = site.sizes(0)
        if not formulas.is_known(truth):
            raise Unfollowed("checks what is not a formula of the dimension variables")
        self.findings.at_least(truth, ONE)
        self.sites.append(site)

    def _control_flow(self, op: ir.Op) -> None:
        site = self._site(op)
        self.sites.append(site)
        if op.name == "stablehlo.while":
            site.results = list(map(self._as_declared, op.results, site.operands))
            for block in ir.blocks(op):
                self.shapes.update(zip(block.arguments, site.results, strict=True))
            ends = [site, *list(map(self._block, ir.blocks(op)))[1:]]
        else:
            ends = list(map(self._block, ir.blocks(op)))
            site.results = list(map(self._as_declared, op.results, ends[0].operands))
        for end in ends:
            for position, shape in enumerate(site.results):
                end.require_shape(position, shape)
        self.shapes.update(zip(op.results, site.results, strict=True))

    def _fold(self, site: Site) -> None:
        op = site.op
        if op.name == "stablehlo.get_dimension_size":
            self._elements[op.result] = (site.operands[0][ir.integer(op, "dimension")],)
            return
        is_of_sizes = not len(op.operands) or any(value in self._elements for value in op.operands)
        if is_of_sizes and folding.is_followed(op) and all(map(folding.is_short, op.operands)):
            operands = list(map(self._elements_of, op.operands))
            if (elements := folding.fold(op, operands, self._formula)) is not None:
                self._elements[op.result] = elements
                can_wrap = ir.operation_name(op) in ("add", "subtract", "multiply")
                own = [limit for size in elements if can_wrap and size.variables for limit in formulas.limits_of(size)]
                self._limits[op.result] = frozenset(own).union(*(self._limits.get(v, ()) for v in op.operands))

    def _formula(self, op: ir.Op, name: str, operands: Sequence[Size]) -> Size | None:
        """PyTorch's producers guard each use of an unnamed size, which would make a formula too long.

        So those are followed for the calls in which they are at least 1, and equal wherever they are broadcast.
        """
        names = {each for size in operands for each in size.variables}
        is_guard = name in ("compare", "maximum", "minimum") and all(map(formulas.is_known, operands))
        if is_guard and names and all(map(signature.is_made_up, names)):
            usual = Spans(dict.fromkeys(names, Span(1, formulas.MOST_USUAL)))
            if (decided := formulas.decided(op, name, operands, usual.of(operands[0] - operands[1]))) is not None:
                for each in map(variable, names):
                    self.findings.at_least(each, ONE)
                    self.findings.at_least(constant(formulas.MOST_USUAL), each)
                return decided
            if name == "maximum" and all(size in map(variable, names) for size in operands):
                return self.findings.same(*operands)
        return self._formulas.of(op, name, operands)

    def _sizes_in(self, value: ir.Value) -> Elements:
        """The elements of a value that a rule relies on. A call for which they would wrap around is not masked."""
        for limit in self._limits.get(value, ()):
            self.findings.at_least(limit)
        return self._elements_of(value)

    def _elements_of(self, value: ir.Value) -> Elements:
        if value not in self._elements:
            if not folding.is_short(value):
                raise Unfollowed("takes its sizes from an array whose own size varies")
            self._elements[value] = tuple(folding.opaque() for _ in range(ir.element_count(value.type) or 0))
        return self._elements[value]


def _static_shape(type_: ir.Type) -> list[int]:
    """A token or a tuple counts as a scalar."""
    return [] if ir.element_count(type_) is None else type_.shape


def _is_dynamic(type_: ir.Type) -> bool:
    return ir.element_count(type_) is None and not {"?", "*"}.isdisjoint(str(type_))
