"""The one table of cases for our CPU kernels. The tests check all of them, and the benchmark times the large ones.

A case is a function of a library and some arrays. With `Jax` it is exported, and with `Float64` it is the reference.
"""

import itertools
import math
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax

import callmodule
from callmodule._compiler.kernels import exact_forms
from callmodule._core.program import PRECISIONS


def _weight(*shape, seed=0):
    """Multiples of a power of two, so that sums of their products with whole numbers are exact."""
    values = np.random.default_rng([seed, *shape]).integers(-8, 9, shape)
    return np.float32(values / 2 ** math.ceil(2 + math.log2(max(math.prod(shape[:-1]), 1)) / 2))


class Jax:
    np, special, byte = jnp, jax.scipy.special, "int8"
    weight = staticmethod(lambda *shape, seed=0: jnp.asarray(_weight(*shape, seed=seed)))
    softmax, scan = (
        staticmethod(jax.nn.softmax),
        staticmethod(lambda step, x, xs: lax.scan(lambda *a: (step(*a), 0), x, xs)[0]),
    )

    @staticmethod
    def sums_of_bytes(function, *arguments):
        return function(*arguments, preferred_element_type=np.int32)

    @staticmethod
    def convolve(x, kernel, strides, padding, dilations, spread, groups, **options):
        names = ("NWC", "WIO", "NWC") if x.ndim == 3 else ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, strides, padding, spread, dilations, names, groups, **options)

    @staticmethod
    def pool(x, name, window, strides, padding):
        start, reducer = (-np.inf, lax.max) if name == "max" else (0.0, lax.add)
        return lax.reduce_window(x, start, reducer, (1, *window, 1), (1, *strides, 1), [(0, 0), *padding, (0, 0)])


def _taps(x, window, strides, padding, dilations, spread):
    """For each place in a window: that place, the windows that find a pixel there, and their pixels."""
    sizes = x.shape[1:-1]
    extents = [(size - 1) * gap + 1 + sum(edges) for size, gap, edges in zip(sizes, spread, padding, strict=True)]
    steps = [(n - (k - 1) * d - 1) // s + 1 for n, k, d, s in zip(extents, window, dilations, strides, strict=True)]
    found = []
    for tap in itertools.product(*map(range, window)):
        places = [np.arange(n) * strides[at] + tap[at] * dilations[at] - padding[at][0] for at, n in enumerate(steps)]
        real = [(p >= 0) & (p % gap == 0) & (p // gap < n) for p, gap, n in zip(places, spread, sizes, strict=True)]
        sources = np.ix_(*(p[is_real] // gap for p, is_real, gap in zip(places, real, spread, strict=True)))
        found.append((tap, (slice(None), *np.ix_(*real)), x[:, *sources]))
    return steps, found


class Float64:
    np, special, byte = np, scipy.special, "float64"
    sums_of_bytes = staticmethod(lambda function, *arguments: function(*arguments))
    weight = staticmethod(lambda *shape, seed=0: np.float64(_weight(*shape, seed=seed)))

    @staticmethod
    def softmax(x, axis=-1):
        weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
        return weights / weights.sum(axis, keepdims=True)

    @staticmethod
    def scan(step, x, xs):
        for each in xs:
            x = step(x, each)
        return x

    @staticmethod
    def convolve(x, kernel, strides, padding, dilations, spread, groups):
        steps, taps = _taps(x, kernel.shape[:-2], strides, padding, dilations, spread)
        result, inputs = np.zeros((len(x), *steps, kernel.shape[-1])), kernel.shape[-2]
        for tap, windows, pixels in taps:
            grouped = pixels.reshape(*pixels.shape[:-1], groups, inputs), kernel[tap].reshape(inputs, groups, -1)
            result[windows] += np.einsum("...gi,igo->...go", *grouped).reshape(*pixels.shape[:-1], kernel.shape[-1])
        return result

    @staticmethod
    def pool(x, name, window, strides, padding):
        steps, taps = _taps(x, window, strides, padding, *[[1] * len(window)] * 2)
        result = np.full((len(x), *steps, x.shape[-1]), -np.inf if name == "max" else 0.0)
        for _, windows, pixels in taps:
            result[windows] = (np.maximum if name == "max" else np.add)(result[windows], pixels)
        return result


def loaded(case, storage="f32", **options):
    """The table's weights fit in every type of float, so the choice among those is made here."""
    if storage in PRECISIONS:
        return callmodule.load(case.exported(), precision=storage, cache_dir=False, **options)
    with mock.patch.object(exact_forms, "_fits", lambda _, element_type: element_type == storage):
        return callmodule.load(case.exported(), cache_dir=False, **options)


class Case(NamedTuple):
    kernels: str
    """Those that the call takes, in order."""
    function: object
    shapes: list
    """The first axis of the first input counts independent rows."""
    is_exact: bool = False
    """Whether whole numbers give an exact result."""
    multiply_adds: int = 0

    def inputs(self, seed=0):
        return [
            np.random.default_rng([seed, at]).standard_normal(shape, np.float32) for at, shape in enumerate(self.shapes)
        ]

    def expected(self, inputs):
        with np.errstate(all="ignore"):
            return self.function(Float64, *map(np.float64, inputs))

    def exported(self):
        specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in self.shapes]
        return bytes(jax.export.export(jax.jit(lambda *xs: self.function(Jax, *xs)))(*specs).serialize())


def relu(lib, x):
    return lib.np.maximum(x, 0)


def gelu(lib, x):
    return 0.5 * x * lib.special.erfc(-x * 0.5**0.5)


def batch_norm(lib, x):
    mean, spread, scale, shift = (lib.weight(x.shape[-1], seed=seed) for seed in range(4))
    return lib.np.clip((x - mean) * spread * scale + shift, 0, 6)


def dense(rows, depth, columns, after=relu):
    def function(lib, x, residual):
        return after(lib, x @ lib.weight(depth, columns) + lib.weight(columns) + residual)

    return Case("product", function, [(rows, depth), (rows, columns)], after is relu, rows * depth * columns)


def quantized(rows, depth, columns, group):
    random, shape = np.random.default_rng(0), (columns, depth // group)
    codes, zeros = (random.integers(256, size=(*shape, count), dtype=np.uint8) for count in (group, 1))
    scales = np.float32(2.0 ** random.integers(-12, -9, (*shape, 1)))

    def function(lib, x):
        steps = lib.np.asarray(codes).astype(x.dtype) - lib.np.asarray(zeros).astype(x.dtype)
        return x @ (steps * scales).reshape(columns, depth).T

    return Case("product", function, [(rows, depth)], True)


def _bytes(lib, x, *shape):
    """Both operands reach -128, and `x` does not depend on rounding."""
    rows = lib.np.where(x < -1, -128, lib.np.where(x > 0, 127, lib.np.where(x > -0.5, 3, 0)))
    weights = np.random.default_rng(0).integers(-160, 128, shape).clip(-128)
    return rows.astype(lib.byte), weights.astype(lib.byte)


def product_of_bytes(lib, x):
    return lib.sums_of_bytes(lib.np.matmul, *_bytes(lib, x, 1100, 35))


def convolution_of_bytes(lib, x):
    return lib.sums_of_bytes(lib.convolve, *_bytes(lib, x, 3, 3, 7, 18), [1, 2], [(1, 1)] * 2, [1, 1], [1, 1], 1)


def einsum(formula, *shapes, kernels="product"):
    return Case(kernels, lambda lib, *xs: lib.np.einsum(formula, *xs), list(shapes), True)


def weighted(formula, shape, weight):
    return Case("product", lambda lib, x: lib.np.einsum(formula, x, lib.weight(*weight)), [shape], True)


def after_product(function, *shapes):
    return Case("product", lambda lib, x, *xs: function(lib, x @ lib.weight(20, 27), *xs), [(13, 20), *shapes])


def convolution(image, kernel, stride=1, padding=None, dilation=1, spread=1, is_passed=False):
    count, groups = len(image) - 2, image[-1] // kernel[-2]
    padding = padding or [(size // 2 * dilation,) * 2 for size in kernel[:count]]
    window = [stride] * count, padding, [dilation] * count, [spread] * count

    def function(lib, x, *given):
        return batch_norm(lib, lib.convolve(x, given[0] if given else lib.weight(*kernel), *window, groups))

    is_depthwise = groups > 1 and image[-1] == kernel[-1] and kernel[-2] in (1, 2, 4, 8, 16)
    is_pointwise = math.prod(kernel[:count]) == stride == spread == 1 and not np.any(padding)
    name = "depthwise" if is_depthwise else "product" if is_pointwise else "convolution"
    pixels = math.prod(-(-size // stride) for size in image[1:-1]) * image[0]  # A spread image's gaps do not count.
    return Case(name * bool(image[0]), function, [image, kernel][: 1 + is_passed], True, pixels * math.prod(kernel))


def pooling(name, image, window, stride, padding):
    count = len(image) - 2
    return Case(
        "pooling",
        lambda lib, x: lib.pool(x, name, [window] * count, [stride] * count, [padding] * count) / 4,
        [image],
        True,
    )


def attention(batch, heads, queries, keys, depth, shared=1, width=None, scores=lambda lib, s: s):
    def function(lib, q, k, v):
        k, v = (lib.np.repeat(each, shared, 2) for each in (k, v))
        weights = lib.softmax(scores(lib, lib.np.einsum("bqhd,bkhd->bhqk", q, k) * depth**-0.5))
        return lib.np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(batch, queries, heads * (width or depth))

    shapes = [(batch, queries, heads, depth), *((batch, keys, heads // shared, n) for n in (depth, width or depth))]
    return Case("attention" * bool(batch), function, shapes, False, batch * heads * queries * keys * 2 * depth)


def over_stacks(case):
    """The same attention, with an array of keys and one of values for each of its two rows."""

    def function(lib, queries, *parts):
        rows = [part.reshape(1, *part.shape) for part in parts]
        return case.function(lib, queries, lib.np.concatenate(rows[:2]), lib.np.concatenate(rows[2:]))

    return case._replace(
        function=function, shapes=[case.shapes[0], *(s[1:] for s in case.shapes[1:] for _ in range(2))]
    )


def causal(lib, scores):
    return lib.np.where(np.tri(*scores.shape[-2:], scores.shape[-1] - scores.shape[-2], bool), scores, -1e30)


def biased(lib, scores):
    return scores + lib.np.where(np.tri(*scores.shape[-2:], 3, bool), lib.weight(*scores.shape[-3:]) * 9, -np.inf)


def with_an_empty_row(lib, scores):
    return lib.np.where(np.tri(*scores.shape[-2:], -1, bool), scores, -1e9)


def normalized(shape, axes, is_centered=True):
    def function(lib, x):
        x = x - x.mean(axes, keepdims=True) if is_centered else x
        return x / lib.np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5) * lib.weight(shape[-1]) + lib.weight(
            shape[-1], seed=1
        )

    return Case("normalization" * bool(shape[0]), function, [shape])


def log_softmax(lib, x):
    x = x - x.max(-1, keepdims=True)
    return x - lib.np.log(lib.np.exp(x).sum(-1, keepdims=True))


def comparisons(lib, y, z):
    picks = [y < z, y <= 0.5, y > z, y >= -0.5, y == abs(y), ~((y != z) & (y > 0)) | (y < -1), (y > 0) ^ (y > z)]
    return sum(lib.np.where(pick, y * (at + 1), z) for at, pick in enumerate(picks)) + (y > 0)


CASES = {
    **{f"dense {m}x{k}x{n}": dense(m, k, n) for m, k, n in [(1, 33, 17), (7, 5, 70), (17, 801, 9), (101, 19, 130)]},
    "dense, deep and wide": dense(20, 1601, 200),
    "dense, no rows": dense(0, 20, 20)._replace(kernels=""),
    "dense, no depth": dense(3, 0, 20)._replace(kernels=""),
    "dense, one column": dense(9, 300, 1),
    "weight transposed": weighted("bsk,nk->bsn", (3, 5, 21), (35, 21)),
    "weight on the left": Case("product", lambda lib, x: (lib.weight(19, 23) @ x.T).T, [(9, 23)], True),
    "into heads": weighted("bsd,hdk->bhsk", (2, 7, 19), (3, 19, 11)),
    "out of heads": weighted("bhsk,dkh->bsd", (2, 3, 7, 11), (19, 11, 3)),
    "experts": weighted("bek,nek->ben", (7, 3, 20), (17, 3, 20)),
    "stacked layers": Case(
        "product", lambda lib, x: lib.scan(lambda x, w: relu(lib, x @ w.T), x, lib.weight(3, 91, 91)), [(5, 91)]
    ),
    "passed weight": einsum("mk,kn->mn", (40, 1000), (1000, 75)),
    "passed weight transposed": einsum("mk,nk->mn", (5, 803), (75, 803)),
    "batched": einsum("bhmk,bhkn->bhmn", (2, 3, 8, 9), (2, 3, 9, 31)),
    "batched, both transposed": einsum("bkm,nbk->bmn", (3, 9, 8), (21, 3, 9)),
    "matrix times vector": einsum("mk,k->m", (50, 37), (37,)),
    "strided operand": Case("product", lambda lib, x, w: x[:, 1:12] @ w[::2, 3::3], [(9, 14), (22, 60)], True),
    "inner products": einsum("bk,bk->b", (5, 40), (5, 40), kernels=""),
    "gelu": after_product(gelu),
    "gelu by erf": after_product(lambda lib, y: y / 2 * (1 + lib.special.erf(y))),
    "gelu by tanh": after_product(lambda lib, y: y / 2 * (1 + lib.np.tanh(0.8 * (y + 0.044715 * (y * y * y))))),
    "gate": after_product(lambda lib, y, z: y / (1 + lib.np.exp(-y)) * z, (13, 27)),
    "scaled rows": after_product(lambda lib, y, z: z - lib.np.sqrt(abs(y)) * z / (z - 9), (13, 1)),
    "transposed residual": after_product(lambda lib, y, z: lib.np.minimum(lib.np.maximum(y, z.T), -y), (27, 13)),
    "comparisons": after_product(comparisons, (13, 27)),
    "3x3": convolution((2, 7, 9, 5), (3, 3, 5, 19)),
    "3x3, deep": convolution((2, 4, 5, 100), (3, 3, 100, 40)),
    "stem": convolution((2, 21, 23, 3), (7, 7, 3, 16), 2),
    "pointwise": convolution((2, 5, 7, 24), (1, 1, 24, 24)),
    "pointwise with a stride": convolution((2, 5, 7, 24), (1, 1, 24, 24), 2),
    "dilated": convolution((2, 9, 8, 6), (3, 2, 6, 17), dilation=2),
    "cropped and padded": convolution((2, 9, 8, 6), (3, 2, 6, 17), padding=[(-1, 4), (3, -2)]),
    "smaller than its kernel": convolution((3, 1, 2, 9), (5, 5, 9, 8)),
    "transposed": convolution((2, 4, 9, 7), (4, 3, 7, 18), spread=2),
    "transposed, with gaps": convolution((2, 20, 7), (2, 7, 18), stride=2, spread=3),
    "1-D": convolution((2, 101, 1), (10, 1, 33), 5),
    "1-D in groups": convolution((2, 15, 48), (33, 24, 48)),
    "channel multiplier": convolution((2, 5, 6, 4), (3, 3, 1, 12)),
    "passed kernel": convolution((2, 6, 7, 90), (3, 3, 90, 21), is_passed=True),
    "no images": convolution((0, 5, 5, 8), (3, 3, 8, 8)),
    "pointwise, wide": convolution((2, 5, 7, 96), (1, 1, 96, 70)),
    "transposed, wide": convolution((2, 3, 4, 32), (3, 3, 32, 33), spread=2),
    "wide groups": convolution((2, 9, 64), (3, 32, 70)),
    "dense, whole blocks": dense(55, 800, 83),
    "scaled codes": quantized(9, 50, 37, group=50),
    "scaled codes, many rows": quantized(40, 801, 70, group=801),
    "codes scaled in groups": quantized(3, 1000, 21, group=40),
    "bytes": Case("product", product_of_bytes, [(23, 1100)], True),
    "bytes, convolved": Case("convolution", convolution_of_bytes, [(2, 5, 6, 7)], True),
    "depthwise": convolution((2, 8, 15, 75), (3, 3, 1, 75)),
    "depthwise with a stride": convolution((2, 9, 14, 16), (5, 5, 1, 16), 2),
    "depthwise in 1-D": convolution((2, 50, 70), (7, 1, 70), dilation=3),
    "depthwise, transposed": convolution((2, 3, 9, 68), (4, 4, 1, 68), spread=2),
    "depthwise, passed": convolution((2, 5, 7, 67), (3, 3, 1, 67), is_passed=True),
    **{f"groups of {n}": convolution((2, 4, 9, 80 + n), (3, 3, n, 80 + n)) for n in (2, 4, 8, 16)},
    "max pooling": pooling("max", (2, 9, 15, 70), 3, 2, (1, 1)),
    "average pooling": pooling("sum", (2, 7, 8, 21), 2, 1, (0, 1)),
    "pooling in 1-D": pooling("max", (2, 40, 5), 4, 3, (2, 0)),
    "global average pooling": Case("pooling", lambda lib, x: x.sum((1, 2)) / 4, [(7, 5, 9, 37)], True),
    "global max pooling": Case("pooling", lambda lib, x: x.max(2), [(2, 3, 50, 21)], True),
    "attention": attention(2, 3, 13, 21, 10),
    "attention, long": attention(2, 1, 160, 531, 72, width=19),
    "attention, grouped": attention(2, 6, 9, 9, 16, shared=3, scores=causal),
    "attention, causal": attention(2, 2, 300, 300, 8, scores=causal),
    "attention, biased": attention(2, 2, 40, 45, 8, scores=biased),
    "attention, a row all masked": attention(2, 2, 20, 20, 8, scores=with_an_empty_row),
    "attention, capped": attention(2, 2, 7, 19, 8, scores=lambda lib, s: 3 * lib.np.tanh(s / 3)),
    "attention, one query": attention(2, 4, 1, 700, 24, shared=2),
    "attention, stacks": over_stacks(attention(2, 3, 8, 30, 16, scores=causal)),
    "attention, no batch": attention(0, 2, 5, 5, 8),
    "layer norm": normalized((7, 3, 37), -1),
    "RMS norm": normalized((2, 5000), -1, is_centered=False),
    "instance norm": normalized((2, 5, 7, 70), (1, 2)),
    "group norm": normalized((2, 13, 3, 10), (1, 3)),
    "no rows to normalize": normalized((0, 20), -1),
    "softmax": Case("normalization", lambda lib, x: lib.softmax(x * 9), [(8, 75)]),
    "softmax down columns": Case("normalization", lambda lib, x: lib.softmax(x, 1), [(2, 20, 9)]),
    "log softmax": Case("normalization", log_softmax, [(5, 1001)]),
    "variance in one pass": Case(
        "normalization",
        lambda lib, x: (x - x.mean(1)[:, None]) / lib.np.sqrt((x * x).mean(1) - x.mean(1) ** 2)[:, None],
        [(9, 50)],
    ),
}

STORAGES = ("f32", "bf16", "f16", "bfloat16", "int8", "int4")
"""The types that hold the table's weights exactly, and then the values of `precision`."""
IN_EVERY_STORAGE = (
    *("dense 1x33x17", "dense 17x801x9", "dense 101x19x130", "dense, whole blocks", "into heads", "experts"),
    *("stacked layers", "3x3, deep", "pointwise, wide", "transposed, wide", "wide groups"),
)

TIMED = {
    "Product, 1 x 2048 x 2048": dense(1, 2048, 2048),
    "Product, 16 x 768 x 3072": dense(16, 768, 3072),
    "Product, 1024 x 768 x 768": dense(1024, 768, 768),
    "Product with GELU, 1024 x 384 x 1536": dense(1024, 384, 1536, gelu),
    "Convolution, 3 x 3 at 28 x 28 x 128": convolution((1, 28, 28, 128), (3, 3, 128, 128)),
    "Convolution, 1 x 1 at 56 x 56, 24 to 144": convolution((1, 56, 56, 24), (1, 1, 24, 144)),
    "Convolution, transposed 4 x 4 at 16 x 16 x 128": convolution((1, 16, 16, 128), (4, 4, 128, 128), spread=2),
    "Convolution, groups of 4 at 56 x 56 x 128": convolution((1, 56, 56, 128), (3, 3, 4, 128)),
    "Convolution, depthwise 3 x 3 at 56 x 56 x 144": convolution((1, 56, 56, 144), (3, 3, 1, 144)),
    "Attention, 96 heads of 128 x 128 x 32": attention(8, 12, 128, 128, 32),
    "Attention, 6 heads of 1024 x 1024 x 64": attention(1, 6, 1024, 1024, 64),
    "The same, causal": attention(1, 6, 1024, 1024, 64, scores=causal)._replace(multiply_adds=6 * 1024 * 1025 * 64),
    "Attention, one query over 4096 keys": attention(1, 16, 1, 4096, 64, shared=4),
    "Layer norm, 1024 x 768": normalized((1024, 768), -1),
    "Softmax, 512 x 2048": Case("normalization", lambda lib, x: lib.softmax(x), [(512, 2048)]),
}
