import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from callmodule import _ir as ir
from callmodule._compiler.passes import Pass

_Flag = Callable[[int], int]
"""Gives the value of the old call's scalar operand at a position."""


class _Upgrade(NamedTuple):
    """An old kernel took its options and sizes as leading scalars, and returned its workspaces."""

    scalars: int
    arrays: int
    results: tuple[int, ...]
    """The old result that each new one stands for."""
    options: Callable[[_Flag], dict[str, str | int]] = lambda flag: {}
    complex_results: tuple[int, ...] = ()
    """The same for the complex kernels, where it differs."""
    lost_status: int | None = None
    """An old `info` result that the new kernel lacks. It was 0 unless the call itself was malformed."""


def _triangle(lower: int) -> str:
    return "L" if lower else "U"


def _trsm(flag: _Flag) -> dict[str, str | int]:
    side, transpose, diagonal = "L" if flag(0) else "R", "NTC"[flag(2) % 3], "U" if flag(3) else "N"
    return {"side": side, "uplo": _triangle(flag(1)), "trans_x": transpose, "diag": diagonal}


def _letter(code: int) -> str:
    return chr(code % 256)


_UPGRADES = {
    "potrf": _Upgrade(3, 1, (0, 1), lambda flag: {"uplo": _triangle(flag(0))}),
    "getrf": _Upgrade(3, 1, (0, 1, 2)),
    "geqrf": _Upgrade(4, 1, (0, 1), lost_status=2),
    "orgqr": _Upgrade(5, 2, (0,), lost_status=1),
    "gesdd": _Upgrade(6, 1, (0, 1, 2, 3, 4), lambda flag: {"mode": "N" if not flag(1) else "A" if flag(0) else "S"}),
    "syevd": _Upgrade(3, 1, (0, 1, 2), lambda flag: {"mode": "V", "uplo": _triangle(flag(0))}),
    "geev": _Upgrade(
        4,
        1,
        (3, 4, 5, 6, 7),
        lambda flag: {"compute_left": _letter(flag(2)), "compute_right": _letter(flag(3))},
        complex_results=(2, 3, 4, 5),
    ),
    "gees": _Upgrade(
        4,
        1,
        (0, 3, 1, 2, 4, 5),
        lambda flag: {"mode": _letter(flag(2)), "sort": _letter(flag(3))},
        complex_results=(0, 3, 2, 4, 5),
    ),
    "gehrd": _Upgrade(6, 1, (0, 1, 2), lambda flag: {"low": flag(1), "high": flag(2)}),
    "sytrd": _Upgrade(5, 1, (0, 1, 2, 3, 4), lambda flag: {"uplo": _triangle(flag(1))}),
    "trsm": _Upgrade(8, 2, (0,), _trsm),
}
_COMPLEX_SPELLINGS = {"ungqr": "orgqr", "heevd": "syevd", "hetrd": "sytrd"}


class UpgradeKernels(Pass):
    """Rewrites the CPU LAPACK and BLAS calls of JAX 0.4.22 to 0.5.3 for the kernels that jaxlib has today.

    It covers Cholesky, LU, QR, SVD, both eigendecompositions, Schur, Hessenberg, tridiagonal reduction and triangular
    solve, in all four dtypes and with polymorphic shapes. The `info` results keep their meaning, so the module still
    turns a failure into NaN. A call of any other form is left, and loading then reports its kernel as missing.
    """

    def run(self, module: ir.Module) -> None:
        for op in ir.walk(module, ir.CUSTOM_CALL):
            found = re.fullmatch(r"(?:lapack|blas)_([sdcz])([a-z0-9]+)(_ffi)?", ir.target(op))
            if not found:
                continue
            kind, routine = found[1], found[2]
            with ir.before(op):
                try:
                    if not found[3]:
                        _upgrade(op, kind, routine)
                    elif routine == "trsm" and len(op.operands) - len(op.results) * _is_dynamic(op) == 3:
                        _replace(op, ir.target(op), [0, 1], (0,), None, alpha=op.operands[2])
                except LookupError:
                    ir.decline(op, f"@{ir.target(op)} is not in a form that JAX wrote")


def _is_dynamic(op: ir.Op) -> bool:
    return "indices_of_shape_operands" in op.attributes


def _upgrade(op: ir.Op, kind: str, routine: str) -> None:
    upgrade = _UPGRADES[_COMPLEX_SPELLINGS.get(routine, routine)]
    results = upgrade.complex_results if kind in "cz" and upgrade.complex_results else upgrade.results
    dropped = [result for index, result in enumerate(op.results) if index not in (*results, upgrade.lost_status)]
    count = upgrade.scalars + upgrade.arrays + len(op.results) * _is_dynamic(op)
    if len(op.operands) != count or any(map(ir.is_used, dropped)):
        raise LookupError
    options = upgrade.options(lambda position: (ir.small_integers(op.operands[position]) or [])[0])
    arrays = list(range(upgrade.scalars, upgrade.scalars + upgrade.arrays))
    alpha = op.operands[7] if routine == "trsm" else None
    _replace(op, f"lapack_{kind}{routine}_ffi", arrays, results, options, alpha, upgrade.lost_status)


def _replace(
    op: ir.Op,
    target: str,
    arrays: list[int],
    results: tuple[int, ...],
    options: dict[str, str | int] | None,
    alpha: ir.Value | None = None,
    lost_status: int | None = None,
) -> None:
    """Call `target` on the old operands at `arrays`. Without `options`, the old call's own stay."""
    shapes = ir.integers(op, "indices_of_shape_operands")
    positions = arrays + [shapes[index] for index in results if shapes]
    types = [op.results[index].type for index in results]
    attributes: dict[str, Any] = {name: op.attributes[name] for name in op.attributes} if options is None else {}
    attributes["call_target_name"] = ir.mlir.StringAttr.get(target)
    for name, chosen in (("operand_layouts", positions), ("result_layouts", results)):
        attributes[name] = ir.mlir.ArrayAttr.get([op.attributes[name][index] for index in chosen])
    if options is not None:
        entries = [f"{n} = {ord(v)} : ui8" if isinstance(v, str) else f"{n} = {v} : i32" for n, v in options.items()]
        attributes["mhlo.backend_config"] = ir.mlir.Attribute.parse(f"{{{', '.join(entries)}}}")
    if shapes:
        attributes["indices_of_shape_operands"] = ir.dense(np.arange(len(arrays), len(positions), dtype=np.int64))
    new = ir.create(ir.CUSTOM_CALL, [op.operands[index] for index in positions], types, attributes)
    values = dict(zip(results, new.results, strict=True))

    def spread(scalar: ir.Value, index: int) -> ir.Value:
        none = ir.axes([])
        name, extent = (
            ("dynamic_broadcast_in_dim", [op.operands[shapes[index]]]) if shapes else ("broadcast_in_dim", [])
        )
        return ir.emit(name, [scalar, *extent], op.results[index].type, broadcast_dimensions=none)

    # JAX always passed 1, and multiplying a complex infinity even by that would make it NaN.
    if alpha is not None and not _is_one(alpha):
        factor, zero = spread(alpha, 0), spread(ir.scalar(0, ir.dtype_of(alpha.type)), 0)
        scaled = ir.emit("multiply", [values[0], factor], types[0])
        # With a factor of 0, BLAS does not read the matrices.
        values[0] = ir.emit("select", [ir.compare("EQ", factor, zero), zero, scaled], types[0])
    if lost_status is not None:
        values[lost_status] = spread(ir.scalar(0, np.dtype(np.int32)), lost_status)
    for index, value in values.items():
        op.results[index].replace_all_uses_with(value)
    op.erase()


def _is_one(value: ir.Value) -> bool:
    op = ir.producer(value)
    one = r"dense<(1\.0+e\+00|\(1\.0+e\+00,0\.0+e\+00\))>"
    return op is not None and op.name == ir.CONSTANT and bool(re.search(one, ir.printed(op)))
