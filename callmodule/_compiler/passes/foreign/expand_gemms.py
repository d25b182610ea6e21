import json
import math
from typing import Any

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass
from callmodule._core import dtypes
from callmodule._ir import array_ops as ops

GEMMS = ("__cublas$gemm", "__cublas$lt$matmul")
_EPILOGUES = ("DEFAULT", "BIAS", "RELU", "BIAS_RELU", "GELU", "BIAS_GELU")
_AXES = ("lhs_batch", "rhs_batch", "lhs_contracting", "rhs_contracting")


class ExpandGemms(Pass):
    """Turns the calls to cuBLAS in an optimized GPU dump back into a product, with its scale, biases and activation.

    A call whose meaning is not plain from its configuration, such as one with an auxiliary result, is left alone.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, ir.CUSTOM_CALL):
            if ir.target(op) in GEMMS:
                try:
                    with ir.before(op):
                        _expand(op, json.loads(ir.text(op, "backend_config")))
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    ir.decline(op, f"its configuration is not understood: {error!r}")


def _precision(config: dict[str, Any]) -> Any:
    """The highest stands in for any algorithm that the call names."""
    asked = config.get("precision_config", {})
    names = asked.get("operand_precision") or ["DEFAULT"] * 2
    if asked.get("algorithm", "ALG_UNSET") != "ALG_UNSET" or not {*names} <= {"DEFAULT", "HIGH"}:
        names = ["HIGHEST"] * 2
    return ir.mlir.Attribute.parse(f"[{', '.join(f'#stablehlo<precision {name}>' for name in (names * 2)[:2])}]")


def _expand(op: ir.Op, whole: dict[str, Any]) -> None:
    config, (left, right, *biases) = whole.get("gemm_backend_config", whole), op.operands
    epilogue, beta = config.get("epilogue", "DEFAULT"), float(config.get("beta", 0))
    alpha, types = float(config["alpha_real"]), [leaf for type_ in op.results.types for leaf in ir.leaf_types(type_)]
    if (
        epilogue not in _EPILOGUES
        or float(config.get("alpha_imag", 0))
        or len(biases) != bool(beta) + ("BIAS" in epilogue)
    ):
        raise ValueError(epilogue)
    numbers = ir.DotNumbers(
        *([int(n) for n in config["dot_dimension_numbers"].get(f"{a}_dimensions", [])] for a in _AXES)
    )
    stored, shape = ir.dtype_of(types[0]), types[0].shape
    # cuBLAS scales, adds and activates in float32, and only then rounds to a narrower result.
    dtype = np.dtype(np.float32) if dtypes.is_float(stored) and stored.itemsize < 4 else stored
    if dtypes.is_integer(dtype) and (alpha % 1 or beta % 1):
        raise ValueError("it scales integers by a fraction")
    if "BIAS" in epilogue and biases[-1].type.shape != shape[-1:]:
        raise ValueError("the bias is not along the last axis")
    attributes = {"dot_dimension_numbers": ir.dot_attribute(numbers), "precision_config": _precision(config)}
    result = ir.emit("dot_general", [left, right], ir.tensor_type(tuple(shape), dtype), **attributes)

    def times(value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else ops.apply("multiply", value, factor)

    result = times(result, alpha)
    if beta:
        result = ops.apply("add", result, times(ops.convert(biases[0], dtype), beta))
    if "BIAS" in epilogue:
        result = ops.apply("add", result, ops.broadcast(ops.convert(biases[-1], dtype), [len(shape) - 1], shape))
    if epilogue.endswith("RELU"):
        result = ops.apply("maximum", result, 0)
    if epilogue.endswith("GELU"):  # cuBLAS has the form with tanh.
        cubed = ops.apply("multiply", result, ops.apply("multiply", result, result))
        curve = ops.apply("tanh", times(ops.apply("add", result, times(cubed, 0.044715)), (2 / math.pi) ** 0.5))
        result = ops.apply("multiply", times(result, 0.5), ops.apply("add", curve, 1))
    # The other result is a workspace, which nothing reads.
    values = [ops.convert(result, stored), *(ops.full(type_.shape, 0, ir.dtype_of(type_)) for type_ in types[1:])]
    is_tuple = isinstance(op.results[0].type, ir.mlir.TupleType)
    ir.replace(op, [ir.emit("tuple", values, op.result.type)] if is_tuple else values)
