"""Element types, as NumPy and MLIR spell them."""

import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from callmodule.errors import CallModuleError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

_SCALAR_TYPES: dict[str, Any] = {
    "i1": np.bool_,
    "i2": ml_dtypes.int2,
    "i4": ml_dtypes.int4,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "ui2": ml_dtypes.uint2,
    "ui4": ml_dtypes.uint4,
    "ui8": np.uint8,
    "ui16": np.uint16,
    "ui32": np.uint32,
    "ui64": np.uint64,
    "f4E2M1FN": ml_dtypes.float4_e2m1fn,
    "f8E3M4": ml_dtypes.float8_e3m4,
    "f8E4M3": ml_dtypes.float8_e4m3,
    "f8E4M3B11FNUZ": ml_dtypes.float8_e4m3b11fnuz,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "f8E8M0FNU": ml_dtypes.float8_e8m0fnu,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "complex<f32>": np.complex64,
    "complex<f64>": np.complex128,
}
BY_MLIR_NAME: dict[str, DType] = {name: np.dtype(scalar) for name, scalar in _SCALAR_TYPES.items()}
_MLIR_NAMES = {dtype: name for name, dtype in BY_MLIR_NAME.items()}
_BY_NAME = {dtype.name: dtype for dtype in _MLIR_NAMES}


def from_mlir(name: str) -> DType:
    if name not in BY_MLIR_NAME:
        raise CallModuleError(f"the element type {name} is not supported at a model's inputs and outputs")
    return BY_MLIR_NAME[name]


def to_mlir(dtype: DType) -> str:
    if dtype not in _MLIR_NAMES:
        raise CallModuleError(f"XLA has no element type for {dtype}")
    return _MLIR_NAMES[dtype]


def from_name(name: str) -> DType:
    """The dtype with this NumPy name or MLIR name."""
    return _BY_NAME[name] if name in _BY_NAME else from_mlir(name)


def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


def is_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def is_builtin(dtype: DType) -> bool:
    """Whether NumPy knows the type by itself, so that it can pass through the buffer protocol."""
    return dtype.type.__module__ == "numpy"


def bits(dtype: DType) -> int:
    if is_builtin(dtype):
        return dtype.itemsize * 8
    return int((ml_dtypes.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)).bits)


def integer_range(dtype: DType) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def value_range(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value of an integer or float type."""
    if is_integer(dtype):
        return integer_range(dtype)
    info = ml_dtypes.finfo(dtype)
    return float(info.min), float(info.max)


def key_data(value: Any) -> Any:
    """The words of a `jax.random.key`, which is how a module takes one. Any other value comes back as it is."""
    return sys.modules["jax"].random.key_data(value) if is_key(value) else value


def is_key(value: Any) -> bool:
    return type(value).__name__ == "PRNGKeyArray"
