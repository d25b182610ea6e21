import sys
from pathlib import Path
from typing import Any

import click

from callmodule._api.self_check import run_checks
from callmodule._cli import options, output
from callmodule._cli.compare import as_report
from callmodule.errors import CallModuleError


@click.command("check")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=options.PATH)
@options.tolerance
@options.device
@options.as_json
def command(paths: tuple[Path, ...], tolerance: float | None, device: str | None, as_json: bool) -> None:
    """Run self-checking StableHLO programs.

    check.expect_eq must hold exactly, check.expect_close within 3 units in the last place, and
    check.expect_almost_eq within 0.001, unless --tolerance replaces these. A folder stands for its .mlir files.
    """
    reports = []
    for path in [file for given in paths for file in sorted(given.glob("*.mlir")) or [given]]:
        report: dict[str, Any] = {"file": str(path), "checks": [], "error": None}
        try:
            outcomes = run_checks(options.source(path), device, tolerance)
            report["checks"] = [{"check": name, **as_report(comparison)} for name, comparison in outcomes]
            problems = [f"{name}: {comparison}" for name, comparison in outcomes if not comparison]
        except CallModuleError as error:
            report["error"], problems = str(error), [str(error)]
        reports.append(report | {"passed": not problems})
        for line in [] if as_json else "\n".join(f"FAIL {path}: {problem}" for problem in problems).splitlines():
            output.say(line)
    passed = sum(report["passed"] for report in reports)
    if as_json:
        output.say_json({"passed": passed, "failed": len(reports) - passed, "files": reports})
    else:
        click.echo(f"{passed} passed, {len(reports) - passed} failed")
    sys.exit(int(passed < len(reports)))
