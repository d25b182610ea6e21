"""An op on bounded sizes gives what the static op gives at the true sizes, whatever lies in the padding."""

import re

import numpy as np
import pytest
from helpers import refused

import callmodule

BOUNDS = {"n": 8, "m": 4}
DTYPES = {"f32": "float32", "i8": "int8", "i32": "int32", "i64": "int64", "ui32": "uint32"}
# A size in braces varies.
VECTOR, ROWS, INDEX, SCALAR = "{n}xf32", "{n}x3xf32", "i32", "f32"


def region(op, result="f32"):
    return f"""{{ ^bb0(%p: tensor<f32>, %q: tensor<f32>):
      %s = stablehlo.{op} %p, %q : (tensor<f32>, tensor<f32>) -> tensor<{result}>
      stablehlo.return %s : tensor<{result}> }}"""


def lists(**numbers):
    return ", ".join(f"{name} = array<i64: {value}>" for name, value in numbers.items())


def padding(low, high):
    return f"padding = dense<[[{low}, {high}]]> : tensor<1x2xi64>"


def gather(numbers, sizes):
    return (
        f"gather {{dimension_numbers = #stablehlo.gather<{numbers}, index_vector_dim = 1>, {lists(slice_sizes=sizes)}}}"
    )


def scatter(numbers):
    return (
        f"scatter ({region('add')}) {{scatter_dimension_numbers = #stablehlo.scatter<{numbers}, index_vector_dim = 1>}}"
    )


def window(size, *more):
    return f"reduce_window ({region('maximum')}) {{{', '.join([lists(window_dimensions=size), *more])}}}"


def spread_back(*attributes):
    return f"select_and_scatter ({region('compare GE,', 'i1')}, {region('add')}) {{{', '.join(attributes)}}}"


def pad(low, high, interior):
    return f"pad {{{lists(edge_padding_low=low, edge_padding_high=high, interior_padding=interior)}}}"


def part(starts, limits, strides):
    return f"slice {{{lists(start_indices=starts, limit_indices=limits, strides=strides)}}}"


def dot(numbers):
    return f"dot_general {{dot_dimension_numbers = #stablehlo.dot<{numbers}>}}"


def convolution(features=1, batches=1):
    groups = f"feature_group_count = {features} : i64, batch_group_count = {batches} : i64"
    return f"convolution {{dimension_numbers = #stablehlo.conv<[b,0,f]x[0,i,o]->[b,0,f]>, {groups}}}"


TAKE, PUT = "collapsed_slice_dims = [0], start_index_map = [0]", "scatter_dims_to_operand_dims = [0]"
IN_EACH_ROW = "operand_batching_dims = [0], start_indices_batching_dims = [0], start_index_map = [1]"
IN_COLUMNS = "update_window_dims = [0], inserted_window_dims = [1], scatter_dims_to_operand_dims = [1]"
CASES = [
    *((f"dynamic_slice {{{lists(slice_sizes=2)}}}", [VECTOR, index], "2xf32") for index in ("i8", "i64", "ui32")),
    (f"dynamic_slice {{{lists(slice_sizes='{n}, 2')}}}", [ROWS, INDEX, INDEX], "{n}x2xf32"),
    ("dynamic_update_slice", [VECTOR, "2xf32", INDEX], VECTOR),
    ("dynamic_update_slice", ["8xf32", VECTOR, INDEX], "8xf32"),
    ("dynamic_update_slice", [ROWS, "{m}x1xf32", INDEX, INDEX], ROWS),
    *((gather(TAKE, 1), [VECTOR, f"6x{index}"], "6xf32") for index in ("i64", "ui32")),
    (gather(TAKE, 1), [VECTOR, "{m}x1xi32"], "{m}xf32"),
    (gather("offset_dims = [1, 2], start_index_map = [1, 0]", "2, 2"), [ROWS, "6x2xi32"], "6x2x2xf32"),
    (gather("offset_dims = [0], collapsed_slice_dims = [1], start_index_map = [1]", "{n}, 1"), [ROWS, "3xi32"], ROWS),
    (gather(f"collapsed_slice_dims = [1], {IN_EACH_ROW}", "1, 1"), [ROWS, "{n}xi32"], VECTOR),
    (scatter(f"update_window_dims = [1], {PUT}"), [VECTOR, "6xi64", "6x2xf32"], VECTOR),
    (scatter(f"inserted_window_dims = [0], {PUT}"), ["200xf32", "{n}xi8", VECTOR], "200xf32"),
    (scatter(IN_COLUMNS), [ROWS, "2xi32", "{m}x2xf32"], ROWS),
    (f"reverse {{{lists(dimensions='0, 1')}}}", ["{n}x{m}xf32"], "{n}x{m}xf32"),
    (f"sort ({region('compare GT,', 'i1')}) {{dimension = 0 : i64}}", [ROWS], ROWS),
    (pad(1, 2, 2), [VECTOR, SCALAR], "{3*n+1}xf32"),
    (pad(-1, -1, 0), [VECTOR, SCALAR], "{n-2}xf32"),
    ("concatenate {dimension = 0 : i64}", [VECTOR, "2xf32", "{m}xf32"], "{n+m+2}xf32"),
    (part(1, "{n}", 2), [VECTOR], "{n//2}xf32"),
    (part("0, 1", "{n}, 3", "1, 1"), [ROWS], "{n}x2xf32"),
    ("reshape", ["3x{n}xf32"], "{3*n}xf32"),
    ("reshape", ["{3*n}xf32"], "3x{n}xf32"),
    ("reshape", ["{n}x{m}xf32"], "{n*m}xf32"),
    *((f"reduce ({region(op)}) {{{lists(dimensions=0)}}}", [ROWS, SCALAR], "3xf32") for op in ("add", "maximum")),
    (window(1, padding(1, 1)), [VECTOR, SCALAR], "{n+2}xf32"),
    (window("{n}", padding("{n-1}", 0)), [VECTOR, SCALAR], VECTOR),
    (window(2, lists(base_dilations=2)), [VECTOR, SCALAR], "{2*n-2}xf32"),
    (window(2, lists(window_dilations=2, window_strides=2), padding(-1, 2)), [VECTOR, SCALAR], "{n//2}xf32"),
    (spread_back(lists(window_dimensions=2, window_strides=2)), [VECTOR, "{n//2}xf32", SCALAR], VECTOR),
    (dot("lhs_contracting_dimensions = [0], rhs_contracting_dimensions = [0]"), [ROWS, ROWS], "3x3xf32"),
    (dot("lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1]"), [ROWS, "{m}x3xf32"], "{n}x{m}xf32"),
    (convolution(), ["1x3x{n}xf32", "2x{n}x2xf32"], "1x2x2xf32"),
    (convolution(features=2), ["{n}x3x2xf32", "2x1x2xf32"], "{n}x2x2xf32"),
]


def at(text, sizes):
    return re.sub(r"\{([-+*/\dnm]+)\}", lambda found: str(eval(found[1], {}, sizes)), text)


def bounded(type_):
    bounds = ", ".join(at(size, BOUNDS) if "{" in size else "?" for size in type_.split("x")[:-1])
    return f"tensor<{re.sub('{.*?}', '?', type_)}{f', #stablehlo.bounds<{bounds}>' * ('{' in type_)}>"


def module(cases, sizes=None, sets_sizes=False):
    """Static at `sizes`, or else bounded. With `sets_sizes`, each padded argument is followed by its true sizes."""
    spelled = (lambda type_: f"tensor<{at(type_, sizes)}>") if sizes else bounded
    arguments, lines = [], []
    for index, (op, operands, result) in enumerate(cases):
        values = []
        for type_ in operands:
            parts = (at(type_, BOUNDS) if sets_sizes else type_).split("x")
            arguments.append(f"{(value := f'%a{len(arguments)}')}: {spelled('x'.join(parts))}")
            for axis, size in enumerate(type_.split("x")):
                if size != parts[axis]:
                    old, parts[axis] = bounded("x".join(parts)), size
                    arguments.append(f"{value}_size: tensor<i32>")
                    types = f"({old}, tensor<i32>) -> {bounded('x'.join(parts))}"
                    lines.append(
                        f"{value}_ = stablehlo.set_dimension_size {value}, {value}_size, dim = {axis} : {types}"
                    )
                    value += "_"
            values.append(value)
        name, _, rest = at(op, sizes or BOUNDS).partition(" ")
        types = f"({', '.join(map(spelled, operands))}) -> {spelled(result)}"
        lines.append(f'%r{index} = "stablehlo.{name}"({", ".join(values)}) {rest} : {types}')
    results = ", ".join(spelled(result) for _, _, result in cases)
    lines.append(f"return {', '.join(f'%r{index}' for index in range(len(cases)))} : {results}")
    return f"func.func @main({', '.join(arguments)}) -> ({results}) {{\n" + "\n".join(lines) + "\n}"


def operand(type_, sizes, random):
    *shape, element = at(type_, sizes).split("x")
    dtype = np.dtype(DTYPES[element])
    extremes = [] if element == "f32" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.asarray(random.choice([*range(-2, 10), *extremes], list(map(int, shape)))).astype(dtype)


def with_padding(type_, array, random):
    *bounds, element = at(type_, BOUNDS).split("x")
    whole = np.full(list(map(int, bounds)), random.choice([np.nan, 1e9]) if element == "f32" else 1, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return [whole, *(np.int32(size) for size, own in zip(array.shape, type_.split("x"), strict=False) if "{" in own)]


def assert_all_equal(results, expected):
    for case, result, wanted in zip(CASES, results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, str(case), strict=True)


def test_ops_stop_at_the_true_size():
    random, types = np.random.default_rng(0), [type_ for _, operands, _ in CASES for type_ in operands]
    from_data = callmodule.load(module(CASES, sets_sizes=True).encode())
    for sizes in ({"n": 2, "m": 1}, {"n": 5, "m": 3}):
        static = callmodule.load(module(CASES, sizes).encode(), strict_numerics=True)
        for _ in range(10):
            arrays = [operand(type_, sizes, random) for type_ in types]
            padded = [each for pair in zip(types, arrays, strict=True) for each in with_padding(*pair, random)]
            assert_all_equal(from_data(*padded), static(*arrays))
    assert_all_equal(callmodule.load(module(CASES).encode())(*arrays), static(*arrays))


def test_a_static_operand_takes_the_size_of_a_bounded_one():
    rows, batched = "lhs_batching_dimensions = [0], rhs_batching_dimensions = [0]", "{n}x3x3xf32"
    cases = [
        ("add", ["8x3xf32", ROWS], ROWS),
        ("concatenate {dimension = 1 : i64}", ["8x3xf32", ROWS], "{n}x6xf32"),
        (dot(rows), ["8x3xf32", ROWS], batched),
    ]
    whole, x = np.arange(24, dtype="f4").reshape(8, 3), np.arange(15, dtype="f4").reshape(5, 3)
    expected = [whole[:5] + x, np.hstack([whole[:5], x]), whole[:5, :, None] * x[:, None]]
    results = callmodule.load(module(cases).encode())(*[whole, x] * 3)
    assert [each.tolist() for each in results] == [each.tolist() for each in expected]


def test_a_loop_carries_the_true_size():
    vector = bounded(VECTOR)
    text = f"""func.func @main(%x: {vector}) -> tensor<1xf32> {{
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %one = stablehlo.constant dense<1> : tensor<i32>
      %seven = stablehlo.constant dense<7> : tensor<i32>
      %count, %y = stablehlo.while(%i = %zero, %v = %x) : tensor<i32>, {vector} cond {{
        %more = stablehlo.compare LT, %i, %seven : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      }} do {{
        %old = stablehlo.dynamic_slice %v, %i, sizes = [1] : ({vector}, tensor<i32>) -> tensor<1xf32>
        %new = stablehlo.add %old, %old : tensor<1xf32>
        %w = stablehlo.dynamic_update_slice %v, %new, %i : ({vector}, tensor<1xf32>, tensor<i32>) -> {vector}
        %next = stablehlo.add %i, %one : tensor<i32>
        stablehlo.return %next, %w : tensor<i32>, {vector}
      }}
      %last = stablehlo.dynamic_slice %y, %count, sizes = [1] : ({vector}, tensor<i32>) -> tensor<1xf32>
      return %last : tensor<1xf32>
    }}"""
    assert callmodule.load(text.encode())([1, 2, 3]).tolist() == [3 * 2**5]


@pytest.mark.parametrize(
    "case",
    [
        ("cholesky", ["{n}x{n}xf32"], "{n}x{n}xf32"),
        (convolution(features=2), ["1x3x{2*n}xf32", "2x{n}x2xf32"], "1x2x2xf32"),
        (convolution(batches=2), ["{2*n}x3x2xf32", "2x2x2xf32"], "{n}x2x2xf32"),
        (scatter(f"update_window_dims = [1], {PUT}"), ["10xf32", "3xi32", "3x{n}xf32"], "10xf32"),
        (spread_back(lists(window_dimensions=3), padding(1, 1)), [VECTOR, VECTOR, SCALAR], VECTOR),
    ],
)
def test_an_op_that_would_see_the_padding_is_refused(case):
    arrays = [operand(type_, {"n": 5}, np.random.default_rng(0)) for type_ in case[1]]
    with refused("cannot work on a bounded size"):
        callmodule.load(module([case]).encode())(*arrays)
