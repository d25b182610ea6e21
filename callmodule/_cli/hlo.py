from pathlib import Path
from typing import Any

import click

from callmodule import hlo
from callmodule._cli import options, output

_FORMATS = {".pb": "proto", ".dot": "dot", ".gv": "dot"}


@click.command("hlo")
@click.argument("path", metavar="FILE", type=options.PATH)
@click.option(
    "--add", multiple=True, type=options.PATH, help="Add another module's entry computation, with its callees."
)
@click.option("--clone-computation", "clones", multiple=True, metavar="NAME", help="Add a copy named NAME.copy.")
@click.option(
    "--replace",
    multiple=True,
    metavar="OLD=NEW",
    callback=options.pairs(str, "OLD=NEW"),
    help="Call NEW wherever OLD is called, and remove OLD.",
)
@click.option("--remove", multiple=True, metavar="NAME", help="Remove a computation that nothing calls.")
@click.option("--clone", "suffix", metavar="SUFFIX", help="Clone the module, with this suffix on its computations.")
@click.option(
    "--post-order", is_flag=True, help="List the computations, callees first, instead of printing the module."
)
@click.option("--only", metavar="A,B", help="With --post-order, list just these.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "proto", "dot"]),
    help="[default: by the suffix: .pb, .dot; else text]",
)
@click.option("--no-large-constants", is_flag=True, help="Print large constants as {...}. Such text cannot be run.")
@click.option("-o", "--output", "target", type=options.PATH, help="Where to write. [default: standard output]")
@options.as_json
def command(
    path: Path, target: Path | None, only: str | None, form: str | None, suffix: str | None, **flags: Any
) -> None:
    """Print, convert or edit an HLO module.

    FILE is HLO text, a proto or a dump. Edits apply in the order of the options below.

    \b
      callmodule hlo sort.hlo --add descending.hlo --replace less=greater -o sorted.hlo
      callmodule hlo module.hlo.pb --format dot
    """
    module = hlo.Module.load(options.source(path))
    for other in flags["add"]:
        module.add(hlo.Module.load(other).entry)
    for name in flags["clones"]:
        module.clone_computation(name)
    module.replace(flags["replace"])
    for name in flags["remove"]:
        module.remove(name)
    module = module if suffix is None else module.clone(suffix)
    if flags["post_order"] or flags["as_json"] or only is not None:
        _list(module.post_order(None if only is None else filter(None, only.split(","))), module, flags["as_json"])
        return
    form = form or _FORMATS.get(target.suffix if target else "", "text")
    text = module.to_graphviz() if form == "dot" else module.to_text(large_constants=not flags["no_large_constants"])
    output.write_module(target, module.to_proto() if form == "proto" else text.encode(), is_text=form != "proto")


def _list(computations: list[hlo.Computation], module: hlo.Module, as_json: bool) -> None:
    rows = [
        {
            "name": c.name,
            "id": c.id,
            "signature": c.signature,
            "entry": c is module.entry,
            "calls": [x.name for x in c.callees],
        }
        for c in computations
    ]
    if as_json:
        output.say_json(rows)
        return
    for row in rows:
        output.say(f"{row['name']} {row['signature']}{' ENTRY' if row['entry'] else ''}")
