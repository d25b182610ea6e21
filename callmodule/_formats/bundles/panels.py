"""Weights that a bundle holds only as the CPU kernels' panels, from which any other machine gets them back."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from callmodule._core.dtypes import Array
from callmodule._core.weights import Weight
from callmodule._formats.bundles.manifest import InPanels

_WIDTH = 16
_LEAST_BYTES = 64 << 10
"""A bundle with only smaller weights keeps an older version of the format."""


def matrices(panels: Array, count: int) -> Array:
    """The `count` elements that the panels hold, as [matrices, depth, columns]."""
    panels = panels.reshape(-1, *panels.shape[-3:])
    wide = panels.swapaxes(1, 2).reshape(len(panels), panels.shape[2], -1)
    return wide[..., : count // (wide.shape[0] * wide.shape[1])]


def restored(panels: Array, shape: Sequence[int], order: Sequence[int]) -> Array:
    transposed = matrices(panels, math.prod(shape)).reshape([shape[axis] for axis in order])
    return np.ascontiguousarray(transposed.transpose(np.argsort(order)))


def find(weights: Iterable[Weight], lifted: Sequence[Weight]) -> dict[str, InPanels]:
    """Those of `weights` whose every bit is in one of the lifted ones."""
    names, candidates = {each.name for each in lifted}, collections.defaultdict(list)
    for each in lifted:
        if len(each.shape) >= 3 and each.shape[-1] == _WIDTH and each.dtype == np.float32 and each.nbytes:
            candidates[each.read().flat[0].tobytes()].append(each)
    found = {}
    for weight in weights:
        is_matrix = 2 <= len(weight.shape) <= 4 and weight.dtype == np.float32
        if is_matrix and weight.nbytes >= _LEAST_BYTES and weight.name not in names:
            array = weight.read()
            for panels in candidates[array.flat[0].tobytes()]:
                if (order := _order(array.view(np.uint32), panels.read().view(np.uint32))) is not None:
                    found[weight.name] = InPanels(panels.name, order)
                    break
    return found


def _order(array: Array, panels: Array) -> tuple[int, ...] | None:
    columns, rest = divmod(array.size * _WIDTH * panels.shape[-3], panels.size)
    if rest or math.ceil(columns / _WIDTH) != panels.shape[-3]:
        return None
    start = panels.flat[: min(columns, _WIDTH)]
    for order in itertools.permutations(range(array.ndim)):
        moved = array.transpose(order)
        if (moved.flat[: len(start)] == start).all() and (
            matrices(panels, array.size).reshape(moved.shape) == moved
        ).all():
            return order
    return None
