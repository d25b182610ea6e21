import os
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np

from callmodule._api.compare import compare
from callmodule._api.loading import load_runner
from callmodule._cli import inputs, options, output
from callmodule._core import dtypes, signature
from callmodule._formats import array_files
from callmodule._runtime.comparator import Comparison
from callmodule._runtime.runner import Runner
from callmodule.errors import CallModuleError, listed

_TOLERANCES = {"bfloat16": 0.1, "int8": 0.25, "int4": 0.5}
"""With --precision, the default is that of a float of as many bits."""


@click.command("compare")
@click.argument("first", metavar="A", type=options.PATH)
@click.argument("second", metavar="[B]", required=False)
@click.argument("words", metavar="[INPUT]...", nargs=-1)
@options.tolerance
@click.option("--rtol", type=click.FloatRange(0), help="With --atol: require |b-a| <= atol + rtol * |a| instead.")
@click.option("--atol", type=click.FloatRange(0), help="See --rtol.")
@click.option("--ulps", type=click.IntRange(0), help="Allow this many units in the last place instead.")
@options.dims
@options.ranges
@options.seed
@options.weights
@options.device
@click.option("--device-b", help="The device of model B. [default: as for A]")
@click.option(
    "--precision", type=click.Choice(list(_TOLERANCES)), help="Run B at this precision. Without B, A stands for it."
)
@options.strict_numerics
@options.reading
@click.option(
    "--plain-b",
    is_flag=True,
    help="Apply the seven options above and --weights to A alone, as when B is a rewrite of A.",
)
@options.as_json
def command(first: Path, second: str | None, words: tuple[str, ...], read: dict[str, Any], **flags: Any) -> None:
    """Compare two array files, or what two models give for the same inputs.

    A is what is expected. Models run on each INPUT, given as for `run`, and on random values for the rest.

    \b
      callmodule compare expected.npz out.npz --tolerance 1e-3
      callmodule compare model.jaxexport model.jaxexport --device cpu --device-b cuda --dim b=4
      callmodule compare model.jaxexport ids.npy mask.npy --precision int8
    """
    limits = {name: flags[name] for name in ("tolerance", "rtol", "atol", "ulps")}
    if flags["precision"] and second is not None and (_is_arrays(Path(second)) or not os.path.exists(second)):
        words, second = (second, *words), None
    if second is None and not flags["precision"]:
        raise click.UsageError("Missing argument 'B'. Only with --precision can it be left out")
    paths, cosines = [first] if second is None else [first, Path(second)], {}
    if any(map(_is_arrays, paths)):
        if flags["precision"] or flags["strict_numerics"]:
            raise click.UsageError("--precision and --strict-numerics are for models, not for array files")
        if words or flags["weights"]:
            raise click.UsageError("inputs are for models, and A and B are array files")
        sides = [array_files.read(path) for path in paths]
        if not all(isinstance(side, dict) and len(side) > 1 for side in sides):
            sides = [next(iter(side.values())) if isinstance(side, dict) and len(side) == 1 else side for side in sides]
        comparison = compare(*sides, **limits, device=flags["device"])
    else:
        expected, actual = _run_both(*_load_both(paths, read, flags), words, flags)
        if flags["precision"] and set(limits.values()) == {None}:
            limits["tolerance"] = _TOLERANCES[flags["precision"]]
        comparison = compare(expected, actual, **limits)
        if flags["precision"]:
            floats = [name for name, array in expected.items() if dtypes.is_float(array.dtype) and 0 not in array.shape]
            cosines = {name: _least_cosine(expected[name], actual[name]) for name in floats}
    if flags["as_json"]:
        output.say_json(as_report(comparison) | ({"least_cosine": cosines} if flags["precision"] else {}))
    else:
        for line in str(comparison).splitlines():
            output.say(line)
        for name, cosine in cosines.items():
            output.say(f"{name}: least cosine similarity of a row {cosine:.6f}")
    sys.exit(int(not comparison))


def _is_arrays(path: Path) -> bool:
    return path.suffix in array_files.SUFFIXES or (os.path.exists(path) and array_files.holds_arrays(path))


def _load_both(paths: list[Path], read: dict[str, Any], flags: dict[str, Any]) -> tuple[Runner, Runner]:
    sources = list(map(options.source, paths))
    if flags["weights"]:
        read = read | {"weights": options.checkpoint(flags["weights"])}
    for_a = read | {"strict_numerics": flags["strict_numerics"]}
    # A model that stands for B must be read in the same way again.
    for_b = for_a if not flags["plain_b"] else read if len(paths) == 1 else {}
    return (
        load_runner(sources[0], device=flags["device"], **for_a),
        load_runner(sources[-1], device=flags["device_b"] or flags["device"], precision=flags["precision"], **for_b),
    )


def _least_cosine(expected: Any, actual: Any) -> float:
    """Over the rows along the last axis. Equal rows give 1, also if they are zero or not finite."""
    a, b = (np.atleast_1d(np.asarray(side).astype(np.float64)) for side in (expected, actual))
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    # A masked logit is -inf on both sides, and must not hide how the others agree.
    a, b = (np.where(same & ~np.isfinite(side), 0, side) for side in (a, b))
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
        cosines = np.where(norms == 0, 0, (a * b).sum(-1) / norms)
    return float(np.where(same.all(-1), 1, cosines).min())


def _run_both(first: Runner, second: Runner, words: tuple[str, ...], flags: dict[str, Any]) -> list[dict[str, Any]]:
    if len(first.inputs) != len(second.inputs) or len(first.outputs) != len(second.outputs):
        signatures = [f"({listed(model.inputs)}) -> ({listed(model.outputs)})" for model in (first, second)]
        raise CallModuleError(f"the models' signatures differ: A is {signatures[0]}, and B is {signatures[1]}")
    # A static model, such as a specialized one, decides the shapes for both.
    leader = second if all(isinstance(dim, int) for spec in second.inputs for dim in spec.shape or ("?",)) else first
    positions = inputs.gather(first.inputs, words)
    ranges = signature.by_position(first.inputs, flags["ranges"])
    arguments = inputs.complete(leader, positions, flags["sizes"] if leader is first else {}, flags["seed"], ranges)
    with output.progress("compiling and running"):
        results = [model.on_device().run(arguments) for model in (first, second)]
    return [{spec.name: array for spec, array in zip(first.outputs, side, strict=True)} for side in results]


def as_report(comparison: Comparison) -> dict[str, Any]:
    return {
        "match": bool(comparison),
        "limit": comparison.limit,
        "size": comparison.size,
        "max_error": comparison.max_error,
        "mismatch_count": comparison.mismatch_count,
        "mismatches": [mismatch._asdict() for mismatch in comparison.mismatches],
    }
