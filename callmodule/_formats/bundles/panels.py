"""Weights that a bundle holds only as the CPU kernels' panels, from which any other machine gets them back."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from callmodule._core.dtypes import Array, DType
from callmodule._core.weights import Weight
from callmodule._formats.bundles.manifest import InPanels

_WIDTHS = (1, 16)
"""Of a table's panels, and of a product's."""
_FLOATS = ("bfloat16", "float16", "float32")
_LEAST_BYTES = 64 << 10
"""A bundle with only smaller weights keeps an older version of the format."""


def matrices(panels: Array, count: int) -> Array:
    """The `count` elements that the panels hold, as [matrices, depth, columns]."""
    panels = panels.reshape(-1, *panels.shape[-3:])
    wide = panels.swapaxes(1, 2).reshape(len(panels), panels.shape[2], -1)
    return wide[..., : count // (wide.shape[0] * wide.shape[1])]


def restored(panels: Array, shape: Sequence[int], dtype: DType, order: Sequence[int]) -> Array:
    transposed = matrices(panels, math.prod(shape)).reshape([shape[axis] for axis in order])
    return np.ascontiguousarray(transposed.transpose(np.argsort(order)), dtype)


def find(weights: Iterable[Weight], lifted: Sequence[Weight]) -> dict[str, InPanels]:
    """Those of `weights` whose every bit is in one of the lifted ones."""
    names, candidates = {each.name for each in lifted}, collections.defaultdict(list)
    for each in lifted:
        if len(each.shape) >= 3 and each.shape[-1] in _WIDTHS and each.dtype.name in _FLOATS and each.nbytes:
            candidates[_first(each.read())].append(each)
    found = {}
    for weight in weights:
        is_matrix = 2 <= len(weight.shape) <= 4 and weight.dtype.name in _FLOATS
        if is_matrix and weight.nbytes >= _LEAST_BYTES and weight.name not in names:
            array = weight.read()
            for panels in candidates[_first(array)]:
                if (order := _order(_bits(array), _bits(np.asarray(panels.read(), array.dtype)))) is not None:
                    found[weight.name] = InPanels(panels.name, order)
                    break
    return found


def _first(array: Array) -> bytes:
    return np.float32(array.flat[0]).tobytes()


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _order(array: Array, panels: Array) -> tuple[int, ...] | None:
    width = panels.shape[-1]
    columns, rest = divmod(array.size * width * panels.shape[-3], panels.size)
    if rest or math.ceil(columns / width) != panels.shape[-3]:
        return None
    start = panels.flat[: min(columns, width)]
    for order in itertools.permutations(range(array.ndim)):
        moved = array.transpose(order)
        if (moved.flat[: len(start)] == start).all() and (
            matrices(panels, array.size).reshape(moved.shape) == moved
        ).all():
            return order
    return None
