"""The matrices of Winograd's algorithm, which gives a tile of a 3 x 3 convolution with fewer multiplications.

A tile is `output @ ((kernel @ g) * (input @ d))`, where `g` is a flat kernel and `d` a flat patch of the image, two
wider than the tile. The one-dimensional matrices interpolate at 0, 1, -1 and infinity, and for tiles of 4 at 2 and -2.
"""

import functools
from typing import NamedTuple

import numpy as np

from callmodule._core.dtypes import Array


class Matrices(NamedTuple):
    input: Array
    kernel: Array
    output: Array


@functools.cache
def matrices(tile: int) -> Matrices:
    """For tiles of 2 x 2 or 4 x 4 results, in float64."""
    points = np.array([0, 1, -1, 2, -2][: tile + 1], np.float64)

    def evaluation(coefficients: int) -> Array:
        return np.vstack([np.vander(points, coefficients, increasing=True), np.eye(coefficients)[-1]])

    interpolation = np.linalg.inv(evaluation(tile + 2)).T
    # With whole numbers in the input's matrix, it adds no rounding error of its own.
    scales = np.array([*(np.prod(point - points[points != point]) for point in points), 1])[:, None]
    parts = (interpolation * scales).round(), evaluation(3) / scales, evaluation(tile).T
    return Matrices(*(np.kron(part, part) + 0.0 for part in parts))  # The sign of a zero is noise.
