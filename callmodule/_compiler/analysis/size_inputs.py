"""Finding the inputs whose values decide a shape. Each value of such an input needs a compile of its own."""

import re

from callmodule import _ir as ir


def find(main: ir.Op) -> tuple[int, ...]:
    """Their positions among the flat inputs."""
    candidates = {
        argument: parameter.position
        for argument, parameter in zip(ir.body(main).arguments, ir.parameters(main), strict=True)
        if parameter.role == "input" and re.fullmatch(r"tensor<(\d\d?x)?u?i(32|64)>", str(argument.type))
    }
    pending = [value for op in ir.walk(main) for value in _deciding_operands(op)] if candidates else []
    seen = set()
    while pending:
        value = pending.pop()
        op = ir.producer(value)
        if value not in seen and op is not None and op.name != "stablehlo.get_dimension_size":
            pending += op.operands
        seen.add(value)
    return tuple(position for argument, position in candidates.items() if argument in seen)


def _deciding_operands(op: ir.Op) -> list[ir.Value]:
    operands = ir.shape_operands(op)
    if op.name == "stablehlo.real_dynamic_slice":
        # A slice from `start` to `start + size` has the same shape wherever it starts.
        start, limit, strides = operands
        adding = ir.producer(limit)
        if adding is not None and adding.name == "stablehlo.add" and start in list(adding.operands):
            return [strides, *(value for value in adding.operands if value != start)]
    return operands
