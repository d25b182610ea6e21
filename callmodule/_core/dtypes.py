"""Element types, as NumPy and MLIR spell them."""

import functools
import importlib
import sys
from typing import Any, TypeAlias

import numpy as np

from callmodule.errors import CallModuleError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

_OF_NUMPY = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_OF_NUMPY |= {f"{ours}{n}": f"{theirs}{n}" for ours, theirs in (("i", "int"), ("ui", "uint")) for n in (8, 16, 32, 64)}
_OF_NUMPY |= {f"f{n}": f"float{n}" for n in (16, 32, 64)}
_OF_ML_DTYPES = {
    "i2": "int2",
    "i4": "int4",
    "ui2": "uint2",
    "ui4": "uint4",
    "f4E2M1FN": "float4_e2m1fn",
    "f8E3M4": "float8_e3m4",
    "f8E4M3": "float8_e4m3",
    "f8E4M3B11FNUZ": "float8_e4m3b11fnuz",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E4M3FNUZ": "float8_e4m3fnuz",
    "f8E5M2": "float8_e5m2",
    "f8E5M2FNUZ": "float8_e5m2fnuz",
    "f8E8M0FNU": "float8_e8m0fnu",
    "bf16": "bfloat16",
}
NAMES = _OF_NUMPY | _OF_ML_DTYPES
"""NumPy's name for each of MLIR's."""
_MLIR_NAMES = {theirs: ours for ours, theirs in NAMES.items()}


def ml_dtypes() -> Any:
    """Importing it is a twentieth of a start from a bundle, and can happen while the executable loads."""
    return importlib.import_module("ml_dtypes")


@functools.cache
def from_mlir(name: str) -> DType:
    if name not in NAMES:
        raise CallModuleError(f"the element type {name} is not supported at a model's inputs and outputs")
    return np.dtype(NAMES[name] if name in _OF_NUMPY else getattr(ml_dtypes(), NAMES[name]))


def find(name: str) -> DType | None:
    """None if MLIR's type has no dtype."""
    return from_mlir(name) if name in NAMES else None


@functools.cache
def to_mlir(dtype: DType) -> str:
    if dtype.name not in _MLIR_NAMES or not dtype.isnative:
        raise CallModuleError(f"XLA has no element type for {dtype}")
    return _MLIR_NAMES[dtype.name]


def from_name(name: str) -> DType:
    """The dtype with this NumPy name or MLIR name."""
    return from_mlir(_MLIR_NAMES.get(name, name))


def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


@functools.cache
def is_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def is_builtin(dtype: DType) -> bool:
    """Whether NumPy knows the type by itself, so that it can pass through the buffer protocol."""
    return dtype.type.__module__ == "numpy"


def bits(dtype: DType) -> int:
    if is_builtin(dtype):
        return dtype.itemsize * 8
    return int((ml_dtypes().iinfo if is_integer(dtype) else ml_dtypes().finfo)(dtype).bits)


def integer_range(dtype: DType) -> tuple[int, int]:
    info = (np if is_builtin(dtype) else ml_dtypes()).iinfo(dtype)
    return int(info.min), int(info.max)


def value_range(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value of an integer or float type."""
    if is_integer(dtype):
        return integer_range(dtype)
    info = ml_dtypes().finfo(dtype)
    return float(info.min), float(info.max)


def key_data(value: Any) -> Any:
    """The words of a `jax.random.key`, which is how a module takes one. Any other value comes back as it is."""
    return sys.modules["jax"].random.key_data(value) if is_key(value) else value


def is_key(value: Any) -> bool:
    return type(value).__name__ == "PRNGKeyArray"


def tensor_text(shape: tuple[int, ...], dtype: DType) -> str:
    """A static type as MLIR spells it, for the small modules that are compiled without loading MLIR."""
    return f"tensor<{''.join(f'{size}x' for size in shape)}{to_mlir(dtype)}>"
