import re
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from callmodule._api.loading import for_gpu_target, load_runner
from callmodule._cli import options, output
from callmodule._formats.bundles.manifest import Target
from callmodule._runtime import bundling
from callmodule._runtime.dispatch import ahead


def _size_lists(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, list[int]]:
    """`b=1,8,s=16` names two sizes of b, and one of s."""
    entries = [entry for text in given for entry in re.split(r",(?=[^,=]*=)", text)]
    return options.pairs(lambda text: list(map(int, text.split(","))), "NAME=SIZE,...")(context, parameter, entries)


def _warn_of_lost(before: Sequence[Target], after: Sequence[Target]) -> None:
    """A bundle has one set of weights and options, which the last compile sets for every machine."""
    own, kept = after[-1].conditions, [target.conditions for target in after]
    for old in (target.conditions for target in before if target.conditions["devices"] != own["devices"]):
        if old not in kept or any(old[name] != own[name] for name in ("precision", "strict_numerics")):
            message = f"the executables for {old['platform']} had other weights or options; compile those again"
            warnings.warn(message, stacklevel=2)


@click.command("compile")
@click.argument("path", metavar="MODEL", type=options.PATH)
@click.option("-o", "--output", "target", required=True, type=options.PATH, help="The bundle to write.")
@click.option("--dim", "exact", multiple=True, metavar="b=1,8", callback=_size_lists, help="Compile for these sizes.")
@click.option(
    "--max",
    "most",
    multiple=True,
    metavar="s=128",
    callback=options.pairs(int, "NAME=SIZE", split=True),
    help="Compile every bucket up to this size. The bundle then pads its calls.",
)
@options.weights
@options.device
@click.option("--gpu-target", type=options.PATH, help="Compile for the GPU that this file of XLA's describes.")
@options.precision
@options.strict_numerics
@options.reading
def command(
    path: Path, target: Path, exact: dict[str, list[int]], most: dict[str, int], read: dict[str, Any], **flags: Any
) -> None:
    """Write a bundle: one file with a model, its weights and its executables for this machine, or for a GPU.

    MODEL can be a bundle. It keeps what it has for other machines, and with no sizes it is compiled for theirs.

    \b
      callmodule compile encoder.jaxexport --max b=8 --max s=128 -o encoder.bundle
    """
    if exact.keys() & most.keys() or min(most.values(), default=1) < 1:
        raise click.UsageError("give each dimension either --dim, or a --max of 1 or more")
    if str(target) == "-" or not target.parent.is_dir() or target.is_dir():
        raise click.UsageError(f"the output must be a file in a folder that exists, and {target} is not")
    if flags["gpu_target"] and flags["precision"]:
        raise click.UsageError("--precision applies only to the CPU, so it cannot go with --gpu-target")
    with output.progress("loading"):
        flags["weights"] = options.checkpoint(flags["weights"], replace_code=True)
        if (gpu_target := flags.pop("gpu_target")) is None:
            runner = load_runner(options.source(path), **read, **flags)
        else:
            runner = for_gpu_target(options.source(path), gpu_target, read, **flags)
    requests = list(dict.fromkeys(code.request for each in runner.engine.artifact.targets for code in each.executables))
    if exact or most or not requests:
        runner, requests = ahead.plan(runner, exact, most)
    turn = threading.Lock()
    with click.progressbar(
        length=len(requests), label="compiling", show_pos=True, file=sys.stderr, hidden=not sys.stderr.isatty()
    ) as bar:

        def advance() -> None:
            with turn:
                bar.update(1)

        compiled = bundling.compile_all(runner.engine, requests, advance)
    with output.unwinding(), output.progress("writing"):
        targets = bundling.save(runner, target, compiled).targets
    if (before := runner.engine.artifact.source.bundle) is not None:
        _warn_of_lost(before.manifest.targets, targets)
    devices = runner.engine.devices
    card = f" ({devices.all[0].device_kind})" * (devices.platform != "cpu")
    others = f", and those for {len(targets) - 1} other target(s)" * (len(targets) > 1)
    output.say(
        f"wrote {target} ({output.size_text(target.stat().st_size)}) with {len(targets[-1].executables)} "
        f"executable(s) for {devices.platform}{card}{others}"
    )
