import contextlib
from pathlib import Path
from typing import Any

import click
import numpy as np

from callmodule._api import loading
from callmodule._api.specializing import specialize
from callmodule._cli import inputs, options, output
from callmodule._compiler import static
from callmodule._core import files, signature
from callmodule._formats import array_files
from callmodule._runtime.arguments import conform

_BY_SUFFIX = {".mlir": "text", ".txt": "text", ".hlo": "hlo", ".pb": "hlo-proto"}


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.replace("x", ",").split(","))


@click.command("specialize")
@click.argument("path", metavar="MODEL", type=options.PATH)
@click.option("-o", "--output", "target", type=options.PATH, help="Where to write. [default: standard output, as text]")
@options.dims
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="INPUT=2x3",
    callback=options.pairs(_shape, "INPUT=2x3"),
    help="The whole shape of an input.",
)
@click.option("--platform", help="Any that the model lists. [default: cpu if it is listed, else the first]")
@click.option(
    "--format",
    "form",
    type=click.Choice(static.FORMATS),
    help="[default: by the suffix: .mlir, .hlo, .pb; else artifact]",
)
@click.option(
    "--freeze", multiple=True, metavar="INPUT=VALUE", help="Make an input a constant, from a file or a literal."
)
@click.option(
    "--weights-out", type=options.PATH, help="Write the weights to this .safetensors file, as the last arguments."
)
@options.weights
@options.reading
def command(path: Path, target: Path | None, weights_out: Path | None, read: dict[str, Any], **flags: Any) -> None:
    """Write a static module for one platform and one set of shapes.

    The platform's device need not be present. Any PJRT runtime can compile the result.

    \b
      callmodule specialize encoder.jaxexport --dim b=1 --dim s=128 --platform tpu -o encoder.mlirbc
    """
    artifact = loading.uncached(options.source(path), **read)
    weights = {
        **artifact.bound,
        **loading.weights_for(artifact, options.checkpoint(flags["weights"], may_lack_some=True)),
    }
    export, specs = artifact.read(), artifact.description.signature.inputs
    platforms = export.description.convention.platforms
    platform = flags["platform"] or ("cpu" if "cpu" in platforms or not platforms else platforms[0])
    form = flags["form"] or (_BY_SUFFIX.get(target.suffix, "artifact") if target and str(target) != "-" else "text")
    frozen = {at: np.asarray(conform(value, specs[at])) for at, value in inputs.gather(specs, flags["freeze"]).items()}
    frozen = {at: np.asarray(weights[spec.name]) for at, spec in enumerate(specs) if spec.name in weights} | frozen
    shapes = flags["sizes"]
    if given := signature.by_position(specs, flags["shapes"]):
        for position, shape in given.items():
            specs[position].check_shape(shape)
        known = signature.solve([specs[position] for position in given], list(given.values())) | shapes
        shapes = [
            given[at] if at in given else spec.shape_for(known) for at, spec in enumerate(specs) if at not in frozen
        ]
    with output.progress("specializing"):
        result = specialize(export, shapes, platform, frozen, weights_out is not None, form)
    with contextlib.ExitStack() as stack:
        if weights_out is not None:
            suffix = ".npz" if weights_out.suffix == ".npz" else ".safetensors"
            array_files.write(file := stack.enter_context(output.writing(weights_out)), result.weights, suffix)
            if str(weights_out) != "-":
                files.store(file)  # The module must not be replaced unless its weights can be.
        output.write_module(target, result.module, is_text=form in ("text", "hlo"))
