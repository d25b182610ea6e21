"""Reading an op's attributes as plain Python values."""

from typing import NamedTuple, TypeVar

from callmodule._ir.diagnostics import ModuleError
from callmodule._ir.handles import Attribute, Op
from callmodule._xla.mlir import ir as mlir
from callmodule._xla.mlir import sdy, stablehlo


def text(op: Op, attribute: str) -> str:
    """The value of a string or symbol attribute; empty if the op lacks it."""
    return str(op.attributes[attribute].value) if attribute in op.attributes else ""


def integer(op: Op, attribute: str) -> int:
    value = op.attributes[attribute]
    if not isinstance(value, mlir.IntegerAttr | mlir.BoolAttr):
        raise ModuleError(f"the attribute {attribute} must be an integer, so the module is damaged", op.location)
    return int(value.value)


def integers(op: Op, attribute: str) -> list[int]:
    return [int(number) for number in op.attributes[attribute]] if attribute in op.attributes else []


def drop_attributes(op: Op, *names: str) -> None:
    for name in names:
        if name in op.attributes:
            del op.attributes[name]


def comparison(op: Op) -> str:
    """The direction of a `compare`, such as `LT`."""
    return str(stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value)


def channel(op: Op) -> int:
    """The number of a collective's channel."""
    return int(stablehlo.ChannelHandle(op.attributes["channel_handle"]).handle)


def mesh_axes(mesh: Op) -> list[int]:
    """The size of each axis of an `sdy.mesh`."""
    return [sdy.MeshAxisAttr(axis).size for axis in sdy.MeshAttr(mesh.attributes["mesh"]).axes]


def group_mesh_axes(collective: Op) -> list[int] | None:
    """The size of each axis of the mesh that a collective's groups are taken from. None if it only names that mesh."""
    mesh = stablehlo.ReplicaGroupMeshAxesAttr(collective.attributes["replica_groups"]).mesh
    if not stablehlo.MeshAttr.isinstance(mesh):
        return None
    return [stablehlo.MeshAxisAttr(axis).size for axis in stablehlo.MeshAttr(mesh).axes]


def shardings(op: Op, attribute: str) -> list[Attribute]:
    """The sharding of each operand or result of a `shard_map`."""
    return list(sdy.TensorShardingPerValueAttr(op.attributes[attribute]).shardings)


def set_shardings(op: Op, attribute: str, entries: list[Attribute]) -> None:
    op.attributes[attribute] = sdy.TensorShardingPerValueAttr.get(entries)


def mesh_of(sharding: Attribute) -> Attribute:
    return sdy.TensorShardingAttr(sharding).mesh_or_ref


def replicated(mesh: Attribute, rank: int) -> Attribute:
    """The sharding that gives every device of `mesh` the whole array."""
    return sdy.TensorShardingAttr.get(mesh, [sdy.DimensionShardingAttr.get([], is_closed=True)] * rank)


# The fields of these records have the names that jaxlib's classes give them.
class DotNumbers(NamedTuple):
    lhs_batching_dimensions: list[int]
    rhs_batching_dimensions: list[int]
    lhs_contracting_dimensions: list[int]
    rhs_contracting_dimensions: list[int]


class ConvolutionNumbers(NamedTuple):
    input_batch_dimension: int
    input_feature_dimension: int
    input_spatial_dimensions: list[int]
    kernel_input_feature_dimension: int
    kernel_output_feature_dimension: int
    kernel_spatial_dimensions: list[int]
    output_batch_dimension: int
    output_feature_dimension: int
    output_spatial_dimensions: list[int]


class GatherNumbers(NamedTuple):
    offset_dims: list[int]
    collapsed_slice_dims: list[int]
    operand_batching_dims: list[int]
    start_indices_batching_dims: list[int]
    start_index_map: list[int]
    index_vector_dim: int


class ScatterNumbers(NamedTuple):
    update_window_dims: list[int]
    inserted_window_dims: list[int]
    input_batching_dims: list[int]
    scatter_indices_batching_dims: list[int]
    scattered_dims_to_operand_dims: list[int]
    index_vector_dim: int


_Numbers = TypeVar("_Numbers", DotNumbers, ConvolutionNumbers, GatherNumbers, ScatterNumbers)


def _numbers(record: type[_Numbers], attribute: Attribute) -> _Numbers:
    return record._make(getattr(attribute, name) for name in record._fields)


def dot_numbers(op: Op) -> DotNumbers:
    return _numbers(DotNumbers, stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"]))


def convolution_numbers(op: Op) -> ConvolutionNumbers:
    return _numbers(ConvolutionNumbers, stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]))


def gather_numbers(op: Op) -> GatherNumbers:
    return _numbers(GatherNumbers, stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"]))


def scatter_numbers(op: Op) -> ScatterNumbers:
    return _numbers(ScatterNumbers, stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"]))


def dot_attribute(numbers: DotNumbers) -> Attribute:
    return stablehlo.DotDimensionNumbers.get(**numbers._asdict())


def gather_attribute(numbers: GatherNumbers) -> Attribute:
    return stablehlo.GatherDimensionNumbers.get(*numbers)


def convolution_attribute(numbers: ConvolutionNumbers) -> Attribute:
    return stablehlo.ConvDimensionNumbers.get(**numbers._asdict())


class Window(NamedTuple):
    """Of a convolution or a pooling. Each list has an entry for each axis that the window moves along."""

    strides: list[int]
    padding: list[tuple[int, int]]
    input_dilations: list[int]
    window_dilations: list[int]

    @property
    def is_plain(self) -> bool:
        """Whether the window reads the input at fixed steps, with nothing cut off the input or put inside it."""
        return set(self.input_dilations) <= {1} and all(amount >= 0 for edge in self.padding for amount in edge)


def window(op: Op) -> Window:
    is_convolution = "window_dimensions" not in op.attributes
    rank = op.operands[0].type.rank - 2 * is_convolution
    names = ("lhs_dilation", "rhs_dilation") if is_convolution else ("base_dilations", "window_dilations")
    strides, *dilations = (integers(op, name) or [1] * rank for name in ("window_strides", *names))
    padding = integers(op, "padding") or [0] * 2 * rank
    return Window(strides, list(zip(padding[::2], padding[1::2], strict=True)), *dilations)
