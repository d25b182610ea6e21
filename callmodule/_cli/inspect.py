from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from callmodule._api import inspection, loading
from callmodule._cli import options, output
from callmodule._core import dtypes
from callmodule._core.signature import describe
from callmodule._runtime import devices
from callmodule.errors import CallModuleError


@click.command("inspect")
@click.argument("path", metavar="MODEL", type=options.PATH, required=False)
@click.option("--devices", "of_machine", is_flag=True, help="List this machine's plugins and devices instead.")
@options.device
@options.weights
@click.option("--verify", is_flag=True, help="Check every byte of a bundle now.")
@options.reading
@options.as_json
def command(
    path: Path | None,
    of_machine: bool,
    device: str | None,
    weights: tuple[Path, ...],
    verify: bool,
    read: dict[str, Any],
    as_json: bool,
) -> None:
    """Describe a model, and say whether this machine can run it."""
    if of_machine == (path is not None):
        raise click.UsageError("give either a MODEL or --devices")
    if path is None:
        _show_devices(as_json)
        return
    artifact = loading.uncached(options.source(path), **read)
    if verify:
        if artifact.source.bundle is None:
            raise CallModuleError(f"{path} is not a bundle, so it has no checksum to verify")
        artifact.source.bundle.file.verify()
    report = inspection.report(artifact, device, loading.weights_for(artifact, options.checkpoint(weights)))
    if as_json:
        output.say_json(report)
        return
    dimensions = [
        f"{name}: rows are independent" if verdict["rows_independent"] else f"{name}: not proved: {verdict['obstacle']}"
        for name, verdict in report["dimensions"].items()
    ]
    padding = [
        f"{name}: can be padded" if verdict["can_be_padded"] else f"{name}: stays exact: {verdict['obstacle']}"
        for name, verdict in report["padding"].items()
    ]
    rows: dict[str, list[Any]] = {
        "format": [report["format"]],
        "producer": [report["producer"] or "not recorded"],
        "StableHLO": [report["stablehlo_version"] or "unversioned"],
        "convention": [report["calling_convention"] or "not stated"],
        "platforms": [", ".join(report["platforms"]) or "any"],
        "disabled checks": report["disabled_checks"],
        "devices": [report["device_count"]],
        "inputs": [
            _spec_text(spec) + " (unused)" * (spec["name"] in report["unused_inputs"]) for spec in report["inputs"]
        ]
        or ["none"],
        "outputs": list(map(_spec_text, report["outputs"])) or ["none"],
        "constraints": report["constraints"],
        "dimensions": dimensions,
        "padding": padding,
        "weights": [] if report["weight_bytes"] is None else [output.size_text(report["weight_bytes"])],
        "kernels": report["kernels"] or ["none"] * (report["weight_bytes"] is not None),
        "CPU kernels": [_kernels_text(**report["cpu_kernels"])] if report["cpu_kernels"] else [],
        "runs here": [
            f"yes, on {report['device']}"
            if report["can_run"]
            else f"{'not known' if report['can_run'] is None else 'no'}: {report['problem']}"
        ],
    }
    if "bundle" in report:
        rows |= _bundle_rows(report["bundle"], verify)
    for title, lines in rows.items():
        _say_row(title, lines, 16)


def _kernels_text(instruction_set: str | None, problem: str | None) -> str:
    return f"callmodule's, for {instruction_set}" if instruction_set else f"XLA's, since {problem}"


def _say_row(title: str, lines: Iterable[object], width: int) -> None:
    for index, line in enumerate(lines):
        output.say(f"{'' if index else title:{width}}{line}")


def _show_devices(as_json: bool) -> None:
    found = devices.survey()
    if as_json:
        output.say_json({"platforms": found})
        return
    for entry in found:
        lines = [entry["plugin"], *(f"{each['name']}: {each['kind']}" for each in entry["devices"]), entry["problem"]]
        _say_row(entry["platform"], filter(None, lines), 8)


def _spec_text(spec: dict[str, Any]) -> str:
    return f"{spec['name']}: {describe(spec['shape'], dtypes.from_name(spec['dtype']))}"


def _bundle_rows(bundle: dict[str, Any], is_verified: bool) -> dict[str, list[Any]]:
    compiled = []
    for target in bundle["targets"]:
        found, verdict = (
            target["conditions"],
            "fits this machine" if target["fits"] else f"does not fit: {target['problem']}",
        )
        card, _, index = found["devices"].split(", ")[0].rpartition(" ")
        device = "cpu" if found["platform"] == "cpu" else f"{found['platform']}{f':{index}' * (index != '0')} ({card})"
        numerics = found["precision"] + ", strict" * (found["strict_numerics"] == "True")
        compiled.append(f"{device}, jaxlib {found['jaxlib']}, {numerics}: {verdict}")
        compiled += [f"  {_executable_text(executable)}" for executable in target["executables"]]
    buckets = {
        name: sizes if sizes == "auto" else ", ".join(map(str, sizes)) for name, sizes in bundle["buckets"].items()
    }
    return {
        "bundle": [f"version {bundle['version']}{', every checksum matches' * is_verified}"],
        "buckets": [f"{name}: {sizes}" for name, sizes in buckets.items()],
        "compiled for": compiled or ["nothing"],
    }


def _executable_text(executable: dict[str, Any]) -> str:
    sizes = [f"{name}={size}" for name, size in sorted(executable["sizes"].items())]
    shapes = [f"{name}={'x'.join(map(str, shape))}" for name, shape in executable["shapes"].items()]
    donated = f" (donating {len(executable['donated'])} inputs)" * bool(executable["donated"])
    return (" ".join(sizes or shapes) or "its fixed shapes") + donated
