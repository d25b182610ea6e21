"""The `callmodule` command. Each subcommand has a file, which is imported only when it is needed."""

import importlib
import signal
import warnings
from typing import Any

import click

from callmodule._cli import output
from callmodule._core.escaping import printable
from callmodule._core.version import __version__
from callmodule.errors import CallModuleError

COMMANDS = (
    "run",
    "generate",
    "profile",
    "inspect",
    "export",
    "compile",
    "specialize",
    "convert",
    "opt",
    "update-checks",
    "hlo",
    "compare",
    "locate",
    "reduce",
    "check",
    "serve",
    "cache",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"callmodule._cli.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CallModuleError as error:
            raise click.ClickException(printable(str(error), keep="\n")) from None
        except MemoryError:
            raise click.ClickException("there is not enough memory for this model and these shapes") from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="callmodule")
def commands() -> None:
    """Load, rewrite and run serialized StableHLO.

    The exit status is 0 for success, 1 for a refused input or a failed comparison, and 2 for wrong usage.
    """


def main() -> None:
    # Python's own handler cannot run while XLA compiles or loops.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {printable(str(message))}", err=True)
    output.check_standard_output()
    commands(prog_name="callmodule")
