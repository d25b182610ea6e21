import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from callmodule._api.generator import Generator
from callmodule._cli import options
from callmodule._core.escaping import printable
from callmodule._core.sampling import Sampling
from callmodule.errors import CallModuleError


@click.command("generate")
@click.argument("path", metavar="BUNDLE", type=options.PATH)
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Answer PROMPT as a user's message, with the chat template.")
@click.option("--system", metavar="TEXT", help="The chat's system message. It implies --chat.")
@click.option("--max-tokens", type=click.IntRange(1), help="Stop after so many. [default: when the context is full]")
@click.option("--temperature", type=float, default=0.0, help="Sample the tokens. [default: 0, which is greedy]")
@click.option("--top-k", type=click.IntRange(0), help="Sample only from so many of the likeliest tokens.")
@click.option("--top-p", type=float, default=1.0, help="Sample only from the likeliest that have this probability.")
@click.option("--seed", type=int, help="Sample the same text each time.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this text.")
@click.option("--stop-token", "stop_tokens", multiple=True, type=int, help="End at the token with this id.")
@options.context
@options.weights
@options.device
@options.precision
@options.strict_numerics
@options.reading
def command(
    path: Path, prompt: str, chat: bool, system: str | None, weights: Sequence[Path], read: dict[str, Any], **flags: Any
) -> None:
    """Print the text that follows PROMPT, as it is generated. It needs the extra [text].

    With - for PROMPT, it is read from standard input.

    \b
      callmodule generate smollm2.bundle 'What is the capital of France?' --chat
    """
    sampling = Sampling(**{name: flags.pop(name) for name in Sampling._fields}).checked()
    try:
        prompt = sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt
    except UnicodeDecodeError as error:
        raise CallModuleError(f"standard input must be text in UTF-8: {error}") from None
    messages = [
        {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text is not None
    ]
    generator = Generator(path, slots=1, weights=options.checkpoint(weights), **read, **flags)
    for piece in generator.generate(messages if chat or system is not None else prompt, **sampling._asdict()):
        # A model can write a terminal's control codes.
        click.echo(printable(piece, keep="\n\t") if sys.stdout.isatty() else piece, nl=False, color=True)
    click.echo()
