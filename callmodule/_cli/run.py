import contextlib
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from callmodule._api.loading import load_runner
from callmodule._cli import inputs, options, output
from callmodule._core import dtypes
from callmodule._core.dtypes import Array
from callmodule._core.program import Cluster
from callmodule._core.signature import describe
from callmodule._formats import array_files
from callmodule.errors import listed

_SHOWN = 24


@click.command("run", context_settings={"ignore_unknown_options": True})
@click.argument("path", metavar="MODEL", type=options.PATH)
@click.argument("words", metavar="[INPUT]...", nargs=-1)
@click.option(
    "-o", "--output", "target", type=options.PATH, help="Write the results to a .npz, .npy or .safetensors file."
)
@options.calling
@click.option("--no-cache", is_flag=True, help="Do not read or write the disk cache.")
@click.option("--coordinator", metavar="HOST:PORT", help="Run across processes; process 0 listens here.")
@click.option("--process-count", type=click.IntRange(1), help="How many processes there are.")
@click.option("--process-id", type=click.IntRange(0), help="Which of them this is, from 0.")
@click.option(
    "--peer-timeout", type=click.IntRange(1), default=30, help="Seconds to wait for a silent process. [default: 30]"
)
@options.as_json
def command(path: Path, words: tuple[str, ...], target: Path | None, read: dict[str, Any], **flags: Any) -> None:
    """Run a model once, and summarise its results.

    An INPUT is a .npy, .npz or .safetensors file, or a literal such as 3 or '[[1,2],[3,4]]'. Inputs go by position,
    or by name as NAME=INPUT; `callmodule inspect` shows the names. MODEL or one INPUT can be - for standard input.

    \b
      callmodule run encoder.jaxexport ids.npy mask=mask.npy -o out.npz
      callmodule run encoder.jaxexport --random --dim b=4
    """
    inputs.check_usage([str(path), *words], flags)
    if target is not None and target.suffix.lower() not in array_files.SUFFIXES:
        raise click.UsageError(f"the output file must end in one of: {listed(array_files.SUFFIXES)}")
    cluster = _cluster(flags)
    quiet = output.native_output_hidden() if cluster else contextlib.nullcontext()
    with output.deadline(flags["timeout"]), quiet:
        start = time.perf_counter()
        with output.progress("loading"):
            model = load_runner(
                options.source(path),
                device=flags["device"],
                cluster=cluster,
                cache_dir=False if flags["no_cache"] else None,
                precision=flags["precision"],
                strict_numerics=flags["strict_numerics"],
                weights=options.checkpoint(flags["weights"], may_lack_some=True),
                **read,
            )
        arguments = inputs.for_call(model, words, flags)
        with output.progress("compiling and running"):
            results = dict(zip((spec.name for spec in model.outputs), model.run(arguments), strict=True))
        seconds = time.perf_counter() - start
    if target is not None:
        with output.writing(target) as file:
            array_files.write(file, results, target.suffix.lower())
    platform, summaries = model.engine.devices.platform, [_summary(name, array) for name, array in results.items()]
    if flags["as_json"]:
        output.say_json(
            {"device": platform, "seconds": seconds, "stats": model.engine.stats._asdict(), "outputs": summaries}
        )
        return
    for summary, array in zip(summaries, results.values(), strict=True):
        figures = [f"{key} {_figure(summary[key])}" for key in ("min", "mean", "max", "non_finite") if key in summary]
        output.say(f"{summary['name']}: {describe(array.shape, array.dtype)}  {'  '.join(figures)}".rstrip())
        click.echo("  " + np.array2string(array, threshold=_SHOWN, edgeitems=2, max_line_width=110, prefix="  "))
    store = (
        "from the bundle" if model.engine.store.shipped.keys() & dict(model.engine.memory.items()) else "from the cache"
    )
    click.echo(f"ran on {platform} in {seconds:.2f} s ({'compiled' if model.engine.stats.compiles else store})")


def _figure(value: float) -> str:
    return f"{value:d}" if isinstance(value, int) else f"{value:.6g}"


def _cluster(flags: dict[str, Any]) -> Cluster | None:
    given = [flags[name] for name in ("coordinator", "process_count", "process_id")]
    if given.count(None) in (1, 2):
        raise click.UsageError("--coordinator, --process-count and --process-id go together")
    return None if None in given else Cluster(given[0], given[1], given[2], flags["peer_timeout"])


def _summary(name: str, array: Array) -> dict[str, Any]:
    summary: dict[str, Any] = {"name": name, "shape": array.shape, "dtype": array.dtype.name}
    wider = np.int8 if dtypes.is_integer(array.dtype) else np.float32
    plain = array if dtypes.is_builtin(array.dtype) else array.astype(wider)
    if array.size <= _SHOWN:
        summary["values"] = plain.tolist()
    finite = plain[np.isfinite(plain)]
    if finite.size > 1 and array.dtype.kind != "c":
        with np.errstate(all="ignore"):
            summary |= {"min": finite.min().item(), "mean": finite.mean(dtype=np.float64), "max": finite.max().item()}
    return summary | ({"non_finite": array.size - finite.size} if finite.size < array.size else {})
