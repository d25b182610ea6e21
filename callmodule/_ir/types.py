"""MLIR's types as shapes and dtypes."""

import math
from collections.abc import Sequence
from typing import Any

from callmodule._core import dims, dtypes
from callmodule._core.dtypes import DType
from callmodule._core.signature import ArrayType, SpecShape
from callmodule._ir.handles import Type
from callmodule._xla.mlir import ir as mlir
from callmodule.errors import CallModuleError

INDEX_TYPES = ("tensor<i32>", "tensor<i64>")


def is_token(type_: Type) -> bool:
    return str(type_) == "!stablehlo.token"


def tuple_types(type_: Any) -> list[Type]:
    return [type_.get_type(index) for index in range(type_.num_types)]


def leaf_types(type_: Type) -> list[Type]:
    """The types in `type_` that a caller sees: tuples flattened depth first, tokens left out."""
    if isinstance(type_, mlir.TupleType):
        return [leaf for item in tuple_types(type_) for leaf in leaf_types(item)]
    return [] if is_token(type_) else [type_]


def tensor_type(shape: SpecShape, dtype: DType) -> Type:
    sizes = "*x" if shape is None else "".join(f"{dim if isinstance(dim, int) else '?'}x" for dim in shape)
    type_: Type = mlir.Type.parse(f"tensor<{sizes}{dtypes.to_mlir(dtype)}>")
    return type_


def shape_of(type_: Type) -> SpecShape:
    if not isinstance(type_, mlir.RankedTensorType):
        return None
    return tuple(size if size >= 0 else dims.UNKNOWN for size in type_.shape)


def admits(type_: Type, shape: Sequence[object]) -> bool:
    """Whether an array of this shape has the tensor type."""
    declared = shape_of(type_)
    if declared is None:
        return True
    return len(declared) == len(shape) and all(
        d in (size, dims.UNKNOWN) for d, size in zip(declared, shape, strict=True)
    )


def dtype_of(type_: Type) -> DType:
    if not isinstance(type_, mlir.RankedTensorType | mlir.UnrankedTensorType):
        raise CallModuleError(f"main's arguments and results must be tensors, tuples or tokens, not {type_}")
    return dtypes.from_mlir(str(type_.element_type))


def array_type(type_: Type) -> ArrayType:
    """Of a static tensor."""
    return ArrayType(tuple(type_.shape), dtype_of(type_))


def element_count(type_: Type) -> int | None:
    """None unless the type is a tensor of static shape."""
    return math.prod(type_.shape) if isinstance(type_, mlir.RankedTensorType) and type_.has_static_shape else None
