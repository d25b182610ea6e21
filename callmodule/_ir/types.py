"""MLIR's types as shapes and dtypes."""

import math
import re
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
    return str(type_) in ("!stablehlo.token", "!mhlo.token")


def is_inexact(type_: Type) -> bool:
    """Whether it is a tensor of floats or of complex numbers."""
    return isinstance(getattr(type_, "element_type", None), mlir.FloatType | mlir.ComplexType)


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
    element = str(type_.element_type)
    if element.startswith("!") and (stored := re.match(r"!quant\.uniform<([iu])(\d+)", element)):
        element = f"{'ui' if stored[1] == 'u' else 'i'}{stored[2]}"  # Callers pass and get the stored integers.
    return dtypes.from_mlir(element)


def array_type(type_: Type) -> ArrayType:
    """Of a static tensor, or the most that a bounded one can be."""
    return ArrayType(bounds_of(type_) or tuple(type_.shape), dtype_of(type_))


def bounds_of(type_: Type) -> tuple[int, ...] | None:
    """The greatest shape of a tensor that has a bounded size, with -1 for a size that has no bound."""
    if not isinstance(type_, mlir.RankedTensorType) or type_.has_static_shape or type_.encoding is None:
        return None
    found = re.fullmatch(r"#\w+\.(?:bounds<|type_extensions<bounds = \[)([^\]>]*)\]?>", str(type_.encoding))
    bounds = [int(bound) if bound.strip().isdigit() else -1 for bound in found[1].split(",")] if found else []
    return tuple(map(max, type_.shape, bounds)) or None


def element_count(type_: Type) -> int | None:
    """None unless the type is a tensor of static shape."""
    return math.prod(type_.shape) if isinstance(type_, mlir.RankedTensorType) and type_.has_static_shape else None
