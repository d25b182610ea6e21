"""The linear algebra of old JAX releases, and JAX's own compatibility data."""

import functools
import importlib
import pkgutil

import numpy as np
import pytest
import scipy.linalg
from helpers import DATA, assert_close, refused
from jax._src.internal_test_util import export_back_compat_test_data as jax_data

import callmodule

FILES = sorted((DATA / "old").glob("linalg-*"))
DTYPES = ("float32", "float64", "complex64", "complex128")


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


@functools.cache
def run(path):
    generator, inputs = np.random.default_rng(0), {}
    for dtype in DTYPES:
        parts = generator.normal(size=(2, 3, 6, 4))
        tall = (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)
        hermitian = adjoint(tall) @ tall
        hermitian[2] *= -1
        inputs[dtype] = {"tall": tall, "square": tall[:, 1:5] + 3 * np.eye(4, dtype=dtype), "hermitian": hermitian}
    return inputs, callmodule.load(path)(inputs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_old_linear_algebra(path, dtype):
    x, found = (side[dtype] for side in run(path))
    tall, square, hermitian = x["tall"], x["square"], x["hermitian"]
    close = functools.partial(assert_close, tolerance=1e-3 if dtype in ("float32", "complex64") else 1e-10)
    close(found["cholesky"][:2], np.linalg.cholesky(hermitian[:2]))
    assert np.isnan(np.diagonal(found["cholesky"][2])).all()
    lu, _, order = found["lu"]
    close((np.tril(lu, -1) + np.eye(6, 4)) @ np.triu(lu[:, :4]), np.take_along_axis(tall, order[..., None], 1))
    for q, r in (found["qr"], found["qr_full"]):
        close(q @ np.triu(r), tall)
        close(adjoint(q) @ q, np.broadcast_to(np.eye(q.shape[2]), (3, q.shape[2], q.shape[2])))
    for u, s, vh in (found["svd"], found["svd_full"]):
        close(u[..., :4] * s[:, None] @ vh, tall)
    close(found["svd_values"], np.linalg.svd(tall, compute_uv=False))
    for name, triangle in (("eigh_lower", "L"), ("eigh_upper", "U")):
        vectors, values = found[name]
        expected_values, expected_vectors = np.linalg.eigh(square, triangle)
        close(
            vectors * values[:, None] @ adjoint(vectors),
            expected_vectors * expected_values[:, None] @ adjoint(expected_vectors),
        )
    values, left, right = found["eig"]
    close(adjoint(left) @ square, values[..., None] * adjoint(left))
    for values, vectors in ((found["eig"][0], right), found["eig_right"]):
        close(vectors * values[:, None] @ np.linalg.inv(vectors), square)
    a, b = square[0], tall[0]
    close(np.tril(a) @ found["solve_lower"], b[:4])
    close(adjoint(np.triu(a)) @ found["solve_adjoint"], b[:4])
    close(found["solve_right_unit"] @ (np.triu(a, 1) + np.eye(4)).T, b.T[:, :4])
    form, vectors = found["schur"]
    close(vectors @ np.triu(form, -1) @ adjoint(vectors), square)
    if "static" in path.name:
        close(np.triu(found["hessenberg"][0][0], -1), scipy.linalg.hessenberg(square[0]))
        _, diagonal, beside, _ = found["tridiagonal"]
        close(scipy.linalg.eigvalsh_tridiagonal(diagonal[0], beside[0]), np.linalg.eigvalsh(hermitian[0]))


def test_a_kernel_with_no_upgrade_names_its_release():
    module = b"""func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %0 = stablehlo.custom_call @ducc_fft(%x) : (tensor<4xf32>) -> tensor<4xf32>
      return %0 : tensor<4xf32>
    }"""
    with refused("ducc_fft. They came from JAX 0.4.2"):
        callmodule.load(module)


def jax_cases(value=None, name=""):
    if value is None:
        for found in pkgutil.iter_modules(jax_data.__path__):
            names = vars(importlib.import_module(f"{jax_data.__name__}.{found.name}"))
            yield from jax_cases({key: item for key, item in names.items() if key.startswith("data")}, found.name)
    elif isinstance(value, dict) and "mlir_module_serialized" in value:
        yield from [pytest.param(value, id=name)] if value["platform"] == "cpu" else ()
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from jax_cases(item, f"{name}/{key}")


def invariants(name, results):
    """Vectors are unique only up to a factor, so the matrix that they decompose stands for them."""
    if "cpu_eig_" in name:
        values, left, right = results
        return [values, right * values @ np.linalg.pinv(right), np.linalg.pinv(adjoint(left)) * values @ adjoint(left)]
    if "cpu_eigh_" in name:
        return [results[1], results[0] * results[1] @ adjoint(results[0])]
    if "cpu_schur_" in name:
        return [np.diagonal(results[0]), results[1] @ results[0] @ adjoint(results[1])]
    return results


@pytest.mark.slow
@pytest.mark.parametrize("case", list(jax_cases()))
def test_jaxs_compatibility_data(case, request):
    model = callmodule.load(case["mlir_module_serialized"], platforms=["cpu"], version=case["xla_call_module_version"])
    sides = (
        invariants(request.node.name, side) for side in (model.call_flat(*case["inputs"]), case["expected_outputs"])
    )
    for actual, expected in zip(*sides, strict=True):
        assert_close(actual, expected, 1e-3)
