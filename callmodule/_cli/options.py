"""Options that several commands share."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import click

from callmodule._core.program import PRECISIONS

Command: TypeAlias = Callable[..., Any]
PATH = click.Path(path_type=Path)

device = click.option("--device", help="cpu, cuda, cuda:1, rocm or tpu. [default: the best that the model lists]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
seed = click.option("--seed", type=click.IntRange(0), default=0, help="The seed of random inputs. [default: 0]")
tolerance = click.option("--tolerance", type=click.FloatRange(0), help="The bound on |a-b| / (max(|a|,|b|) + 1).")
is_random = click.option("--random", "is_random", is_flag=True, help="Make up the inputs that are not given.")
weights = click.option(
    "--weights", multiple=True, type=PATH, help="Take inputs from .safetensors, .npz, .eqx or a folder of shards."
)
timeout = click.option(
    "--timeout", type=click.FloatRange(0, 1e9, min_open=True), help="Give up after this many seconds."
)
precision = click.option(
    "--precision", type=click.Choice(PRECISIONS), help="Round the weights to this type, on the CPU."
)
context = click.option(
    "--context",
    type=click.IntRange(2),
    help="Tokens in a prompt and its answer, if the model allows so many. [default: 4096]",
)
strict_numerics = click.option(
    "--strict-numerics", is_flag=True, help="Run XLA's own kernels on the module as written, with no tuning."
)


def pairs(convert: Callable[[str], Any], form: str, split: bool = False) -> Callable[..., dict[str, Any]]:
    """The callback of a repeatable NAME=VALUE option. With `split`, commas separate several."""

    def callback(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
        found = {}
        for entry in [part for text in given for part in (text.split(",") if split else [text])]:
            name, _, value = entry.partition("=")
            try:
                if not name or not value or name in found:
                    raise ValueError
                found[name.strip()] = convert(value)
            except ValueError:
                raise click.BadParameter(f"expected {form}, once for each name; got {entry!r}") from None
        return found

    return callback


def _bounds(text: str) -> tuple[float, float]:
    low, high = (int(part) if re.fullmatch(r"-?[0-9]+", part) else float(part) for part in text.split(":"))
    return low, high


def _named_shapes(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, str] | None:
    found: dict[str, str] = {}
    for entry in given:
        name, _, shape = map(str.strip, entry.rpartition(":"))
        if not name or name in found:
            raise click.BadParameter(f"expected 'NAME: SHAPE', once for each name; got {entry!r}")
        found[name] = shape
    return found or None


dims = click.option(
    "--dim",
    "sizes",
    multiple=True,
    metavar="NAME=SIZE",
    callback=pairs(int, "NAME=SIZE", split=True),
    help="The size of a dimension variable. '?' stands for all the unnamed ones.",
)
ranges = click.option(
    "--range",
    "ranges",
    multiple=True,
    metavar="INPUT=LOW:HIGH",
    callback=pairs(_bounds, "INPUT=LOW:HIGH"),
    help="The values of a random input. [default: normal floats, integers 0:7]",
)
_READING = (
    click.option("--platforms", metavar="A,B", help="The platforms of a bare module, in the order of its index."),
    click.option("--version", type=int, help="The calling convention of a bare module, 4 to 10."),
    click.option("--dim-args-spec", metavar="0.1,8", help="For each dimension argument: argument.axis, or its value."),
    click.option(
        "--disable-check",
        "disabled_checks",
        multiple=True,
        type=click.Choice(["platform", "shape_assertions"]),
        help="Skip this check.",
    ),
    click.option("--signature", help="Which function of a SavedModel, a torch_xla folder or a module."),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="'ids: b, s'",
        callback=_named_shapes,
        help="The name and shape of an input that has only argN and '?'. Repeat it for each, in order.",
    ),
)


def reading(command: Command) -> Command:
    """Adds the options for reading a model. The command gets them as `read`, the keywords of `load`."""

    @functools.wraps(command)
    def wrapper(*, platforms: str | None, dim_args_spec: str | None, **others: Any) -> Any:
        read = {name: others.pop(name) for name in ("version", "disabled_checks", "signature", "inputs")}
        if platforms is not None:
            read["platforms"] = [name.strip() for name in platforms.split(",")]
        if dim_args_spec:
            read["dim_args_spec"] = [int(e) if e.isdecimal() else e for e in map(str.strip, dim_args_spec.split(","))]
        return command(read=read, **others)

    for option in reversed(_READING):
        wrapper = option(wrapper)
    return wrapper


def calling(command: Command) -> Command:
    """Adds the options for loading a model and giving it its inputs, which `run` and `profile` share."""
    shared = (is_random, dims, ranges, seed, weights, device, precision, strict_numerics, reading, timeout)
    for option in reversed(shared):
        command = option(command)
    return command


def source(path: Path) -> Path | bytes:
    """What to load for a model's path on the command line, where `-` is standard input."""
    return sys.stdin.buffer.read() if str(path) == "-" else path


def checkpoint(paths: Sequence[Path], **choices: bool) -> object:
    """The option `weights` of `load`, for the files of `--weights`."""
    if not paths:
        return None
    from callmodule._runtime.checkpoints import Files

    return Files(tuple(paths), **choices)
