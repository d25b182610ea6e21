"""Putting a kernel's call in the place of the ops that it computes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.kernels import formulas, programs, views
from callmodule._compiler.kernels.formulas import Formula, Region
from callmodule._compiler.kernels.programs import Program
from callmodule._compiler.kernels.views import Axis, Factor, Unfit, View
from callmodule._ir.handles import Location
from callmodule._kernels.library import PREFIX

_MOST_BATCH_AXES = 8


class Argument(NamedTuple):
    """An operand or the result, as `call.h` reads it."""

    base: ir.Value
    offset: int
    strides: Sequence[int]
    """For each batch axis, and then for two more axes."""


class Call(NamedTuple):
    kernel: str
    sizes: Sequence[int]
    arguments: Sequence[Argument]
    """The last is the result. Its base is the value that the call replaces."""
    attributes: Mapping[str, Sequence[int]]
    reordering: View | None = None
    """If the kernel cannot write that value's own layout, it writes this view of it."""


class Result(NamedTuple):
    view: View
    reordering: View | None


def result_at(place: View) -> Result:
    """`place` is where the elements belong. A kernel needs its last axis adjacent."""
    if views.is_adjacent(place.axes[-1]):
        return Result(place, None)
    return Result(views.dense(place.base, list(map(views.size_of, place.axes))), place)


class Outer(NamedTuple):
    """What the operands' first axes come to: batch axes, and then the rows."""

    factors: list[Factor]

    @classmethod
    def of(cls, operands: Sequence[View], shared: Iterable[int]) -> "Outer":
        """The rows are the longest factor along which the operands at the positions `shared` do not change."""
        found, shared = views.factors([view.axes[0] for view in operands]), list(shared)
        options = [at for at, factor in enumerate(found) if not any(factor.strides[each] for each in shared)]
        if not options:
            return cls([*found, Factor(1, (0,) * len(operands))])
        found.append(found.pop(max(options, key=lambda at: (found[at].size, at))))
        return cls(found)

    @property
    def sizes(self) -> list[int]:
        return [factor.size for factor in self.factors]

    def argument(self, position: int, view: View) -> Argument:
        """A view with three axes has its own two in place of the rows."""
        strides = [factor.strides[position] for factor in self.factors][: None if len(view.axes) == 2 else -1]
        return Argument(view.base, view.offset, [*strides, *map(views.stride_of, view.axes[1:])])

    def arguments(self, operands: Sequence[View]) -> list[Argument]:
        return [self.argument(*pair) for pair in enumerate(operands)]


def with_epilogue(anchor: ir.Op, axes: Sequence[Axis], plan: Callable[[Program, Result], Call]) -> Call:
    """The call that takes in the most ops after `anchor`. `axes` are the kernel's, as a view of the anchor's result."""
    count, reason = ir.element_count(anchor.result.type), Unfit()
    for region in filter(formulas.ends_with_arithmetic, formulas.regions_after(anchor)):
        if ir.element_count(region.root.type) == count:
            try:
                return plan(*_epilogue(region, View(anchor.result, tuple(axes))))
            except Unfit as error:
                reason = error
    raise reason


def _epilogue(region: Region, sums: View) -> tuple[Program, Result]:
    from_root, formula = formulas.view_from_root(region, "anchor"), Formula(region.kinds)
    place = views.through(sums, views.inverse(from_root, region.root))
    return programs.compiled(formula, formula.of(place)), result_at(place)


def emit(call: Call, location: Location) -> ir.Op:
    """Gives the op whose result it has replaced."""
    if len(call.sizes) > _MOST_BATCH_AXES + 2:
        raise Unfit("it has too many batch axes")
    *operands, (root, _, _) = call.arguments
    layouts = [number for each in call.arguments for number in (each.offset, *each.strides)]
    numbers = {"sizes": call.sizes, "views": layouts, **call.attributes}
    shape = list(map(views.size_of, call.reordering.axes)) if call.reordering else root.type.shape
    op = ir.defining(root)
    op.location = location
    with ir.before(op):
        new = ir.emit(
            "custom_call",
            [each.base for each in operands],
            ir.tensor_type(tuple(shape), ir.dtype_of(root.type)),
            call_target_name=ir.mlir.StringAttr.get(PREFIX + call.kernel),
            api_version=ir.mlir.Attribute.parse("4 : i32"),
            backend_config=ir.mlir.DictAttr.get({name: ir.axes(items) for name, items in numbers.items()}),
            operand_layouts=_row_major(each.base.type.rank for each in operands),
            result_layouts=_row_major([len(shape)]),
        )
        if call.reordering:
            new = views.copied(views.inverse(call.reordering, new), root.type.shape)
    root.replace_all_uses_with(new)
    return op


def _row_major(ranks: Iterable[int]) -> object:
    texts = (f"dense<{list(range(rank))[::-1] if rank else ''}> : tensor<{rank}xindex>" for rank in ranks)
    return ir.mlir.Attribute.parse(f"[{', '.join(texts)}]")
