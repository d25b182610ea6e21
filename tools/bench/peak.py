"""The machine's peak rate in float32, and how much of that work a network needs."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import jax

from callmodule import _ir as ir
from callmodule._ir.parsing import opened
from callmodule._kernels import library

TRIES, SECONDS_IN_A_TRY = 7, 0.04


def multiply_adds_a_second():
    """The best of several short tries of fused multiply-adds in registers, on every core that we may use."""
    spin, cores = library.load().callmodule_spin, len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores) as pool:

        def timed(rounds):
            start = time.perf_counter()
            return sum(pool.map(spin, [rounds] * cores)), time.perf_counter() - start

        rounds = 1 << 16
        while min(timed(rounds)[1] for _ in range(2)) < SECONDS_IN_A_TRY:
            rounds *= 2
        return max(done / seconds for done, seconds in map(timed, [rounds] * TRIES))


def multiply_adds(path):
    """Those of the products and convolutions in one call of an export that has static shapes and no loops."""
    with opened(jax.export.deserialize(bytearray(path.read_bytes())).mlir_module_serialized) as module:
        return _in_function(ir.main(module))


def _in_function(function):
    return sum(map(_in_op, ir.walk(function, "func.call", "stablehlo.dot_general", "stablehlo.convolution")))


def _in_op(op):
    if op.name == "func.call":
        return _in_function(ir.callee(op))
    weights = op.operands[1].type.shape
    if op.name == "stablehlo.dot_general":
        axes = ir.dot_numbers(op).rhs_contracting_dimensions
    else:
        numbers = ir.convolution_numbers(op)
        axes = [numbers.kernel_input_feature_dimension, *numbers.kernel_spatial_dimensions]
    return math.prod(op.results[0].type.shape) * math.prod(weights[axis] for axis in axes)
