import sys
from pathlib import Path
from typing import Any

import click

from callmodule._api.compare import compare
from callmodule._api.loading import load_runner
from callmodule._cli import inputs, options, output
from callmodule._core import signature
from callmodule._formats import array_files
from callmodule._runtime.comparator import Comparison
from callmodule._runtime.runner import Runner
from callmodule.errors import CallModuleError, listed


@click.command("compare")
@click.argument("first", metavar="A", type=options.PATH)
@click.argument("second", metavar="B", type=options.PATH)
@click.argument("words", metavar="[INPUT]...", nargs=-1)
@options.tolerance
@click.option("--rtol", type=click.FloatRange(0), help="With --atol: require |b-a| <= atol + rtol * |a| instead.")
@click.option("--atol", type=click.FloatRange(0), help="See --rtol.")
@click.option("--ulps", type=click.IntRange(0), help="Allow this many units in the last place instead.")
@options.dims
@options.ranges
@options.seed
@options.device
@click.option("--device-b", help="The device of model B. [default: as for A]")
@options.reading
@click.option("--plain-b", is_flag=True, help="Apply the five options above to A alone, as when B is a rewrite of A.")
@options.as_json
def command(first: Path, second: Path, words: tuple[str, ...], read: dict[str, Any], **flags: Any) -> None:
    """Compare two array files, or what two models give for the same inputs.

    A is what is expected. Models run on each INPUT, given as for `run`, and on random values for the rest.

    \b
      callmodule compare expected.npz out.npz --tolerance 1e-3
      callmodule compare model.jaxexport model.jaxexport --device cpu --device-b cuda --dim b=4
    """
    limits = {name: flags[name] for name in ("tolerance", "rtol", "atol", "ulps")}
    if any(path.suffix in array_files.SUFFIXES or array_files.holds_arrays(path) for path in (first, second)):
        if words:
            raise click.UsageError("inputs are for models, and A and B are array files")
        sides = [array_files.read(path) for path in (first, second)]
        if not all(isinstance(side, dict) and len(side) > 1 for side in sides):
            sides = [next(iter(side.values())) if isinstance(side, dict) and len(side) == 1 else side for side in sides]
        comparison = compare(*sides, **limits, device=flags["device"])
    else:
        expected = load_runner(options.source(first), device=flags["device"], **read)
        actual = load_runner(
            options.source(second), device=flags["device_b"] or flags["device"], **({} if flags["plain_b"] else read)
        )
        comparison = compare(*_run_both(expected, actual, words, flags), **limits)
    if flags["as_json"]:
        output.say_json(as_report(comparison))
    else:
        for line in str(comparison).splitlines():
            output.say(line)
    sys.exit(int(not comparison))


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
