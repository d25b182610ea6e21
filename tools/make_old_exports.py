#!/usr/bin/env python3
"""Make the test exports of old JAX releases, each in a virtual environment of its own.

Usage, with Python 3.11: make_old_exports.py [--into FOLDER] [RELEASE...]

The files hold no expected values: tests/formats/test_old_kernels.py checks them with NumPy and the definitions.
"""

import argparse
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

RELEASES = ("0.4.22", "0.4.30", "0.4.35", "0.5.3")
DTYPES = ("float32", "float64", "complex64", "complex128")


def routines(is_static):
    from jax.lax import linalg

    def solve(x, **options):
        a, b = x["square"][0], x["tall"][0]
        return linalg.triangular_solve(a, b.T[:, :4] if options.get("left_side") is None else b[:4], **options)

    found = {
        "cholesky": lambda x: linalg.cholesky(x["hermitian"], symmetrize_input=False),
        "lu": lambda x: linalg.lu(x["tall"]),
        "qr": lambda x: linalg.qr(x["tall"], full_matrices=False),
        "qr_full": lambda x: linalg.qr(x["tall"], full_matrices=True),
        "svd": lambda x: linalg.svd(x["tall"], full_matrices=False),
        "svd_full": lambda x: linalg.svd(x["tall"], full_matrices=True),
        "svd_values": lambda x: linalg.svd(x["tall"], compute_uv=False),
        "eigh_lower": lambda x: linalg.eigh(x["square"], lower=True, symmetrize_input=False),
        "eigh_upper": lambda x: linalg.eigh(x["square"], lower=False, symmetrize_input=False),
        "eig": lambda x: linalg.eig(x["square"]),
        "eig_right": lambda x: linalg.eig(x["square"], compute_left_eigenvectors=False),
        "solve_lower": lambda x: solve(x, left_side=True, lower=True),
        "solve_adjoint": lambda x: solve(x, left_side=True, transpose_a=True, conjugate_a=True),
        "solve_right_unit": lambda x: solve(x, transpose_a=True, unit_diagonal=True),
        "schur": lambda x: linalg.schur(x["square"]),
    }
    if is_static:  # These two had no polymorphic lowering.
        found["hessenberg"] = lambda x: linalg.hessenberg(x["square"])
        found["tridiagonal"] = lambda x: linalg.tridiagonal(x["hermitian"])
    return found


def export_here(folder):
    import jax

    jax.config.update("jax_enable_x64", True)
    try:
        from jax import export

        save = export.Exported.serialize
    except ImportError:
        from jax.experimental.export import export, serialization

        save = serialization.serialize
    for kind, batch in (("static", "3"), ("polymorphic", "b")):
        table = routines(kind == "static")
        (size,) = export.symbolic_shape(f"({batch},)")
        rows = {"square": 4, "hermitian": 4, "tall": 6}
        specs = {d: {name: jax.ShapeDtypeStruct((size, m, 4), d) for name, m in rows.items()} for d in DTYPES}

        def everything(inputs, table=table):
            return {dtype: {name: routine(x) for name, routine in table.items()} for dtype, x in inputs.items()}

        unlisted = [f"lapack_{t}{name}" for t in "sdcz" for name in ("gehrd", "sytrd", "hetrd")]
        checks = [export.DisabledSafetyCheck.custom_call(name + end) for name in unlisted for end in ("", "_ffi")]
        exported = export.export(jax.jit(everything), disabled_checks=checks)(specs)
        (folder / f"linalg-{jax.__version__}-{kind}.jaxexport").write_bytes(save(exported))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="*", default=RELEASES)
    parser.add_argument("--into", type=Path, default=Path(__file__).parents[1] / "tests" / "data" / "old")
    arguments = parser.parse_args()
    arguments.into.mkdir(parents=True, exist_ok=True)
    for release in arguments.releases:
        with tempfile.TemporaryDirectory() as folder:
            venv.create(folder, with_pip=True)
            python = Path(folder, "bin", "python")
            pins = ["numpy<2", "scipy<1.13"] if release.startswith("0.4.2") else ["numpy<2.3"]
            packages = [f"jax=={release}", f"jaxlib=={release}", "flatbuffers", "absl-py", *pins]
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages], check=True)
            # Read from standard input, so that the debug locations in the files name no path.
            script = Path(__file__).read_bytes()
            subprocess.run([python, "-", "--here", arguments.into], input=script, check=True)


if __name__ == "__main__":
    export_here(Path(sys.argv[2])) if sys.argv[1:2] == ["--here"] else main()
