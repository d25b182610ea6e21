import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from callmodule._cli import options
from callmodule._core.sampling import MOST_SLOTS
from callmodule._server.settings import ModelSettings, Settings
from callmodule.errors import CallModuleError


def _sizes(text: str) -> list[int] | str:
    return text if text == "auto" else [int(size) for size in text.split(",")]


def _each(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[dict[str, int]]:
    return [options.pairs(int, "NAME=SIZE,...", split=True)(context, parameter, [text]) for text in given]


def _limit(name: str, least: int | None, text: str) -> Callable[[options.Command], options.Command]:
    """With no `least`, it is in seconds."""
    default = getattr(ModelSettings, name.replace("-", "_"))
    kind = click.FloatRange(0, 1e9, min_open=True) if least is None else click.IntRange(least)
    return click.option(f"--{name}", type=kind, default=default, show_default=True, help=text)


@click.command("serve")
@click.argument("paths", metavar="[NAME=PATH]...", nargs=-1, callback=options.pairs(Path, "NAME=PATH"))
@click.option("--repository", type=options.PATH, help="Serve each folder in this one as a model, and watch for more.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@click.option("--grpc-port", type=click.IntRange(0, 65535), help="Serve gRPC too, on this port.")
@click.option("--tls-cert", type=options.PATH, help="Use TLS on both ports, with this PEM certificate chain.")
@click.option("--tls-key", type=options.PATH, help="The certificate's private key.")
@click.option("--token-file", type=options.PATH, help="Require the bearer token in this file, or in CALLMODULE_TOKEN.")
@click.option(
    "--warmup", multiple=True, metavar="b=1,s=16", callback=_each, help="Compile these sizes before being ready."
)
@click.option(
    "--bucket",
    "buckets",
    multiple=True,
    metavar="s=16,32",
    callback=options.pairs(_sizes, "NAME=SIZE,..."),
    help="Pad a dimension to these sizes.",
)
@_limit("max-batch", 1, "Rows in a merged call.")
@_limit("max-body", 1, "Bytes in a request, also once decompressed.")
@_limit("max-result", 1, "Bytes in a request's result.")
@_limit("max-queue", 1, "Requests in flight for a model.")
@_limit("max-compiles", 0, "Compiles in a minute for a model. With 0, only warmed-up and cached shapes are served.")
@_limit("max-sequences", 1, "Sequences whose state a model keeps, with the texts that it is asked for.")
@click.option(
    "--slots",
    type=click.IntRange(1, MOST_SLOTS),
    help="Texts that a language model generates at once. [default: 8, if their caches fit in memory]",
)
@options.context
@_limit("timeout", None, "Seconds until a request gets 504 and its call is stopped.")
@_limit("sequence-timeout", None, "Seconds with no request until a sequence expires.")
@_limit("load-timeout", None, "Seconds that a load may go on with no progress.")
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="The form of a log line.",
)
@click.option("--log-requests", is_flag=True, help="Log each request that is answered, too.")
@click.option(
    "--poll",
    type=click.FloatRange(0.05),
    default=Settings.poll,
    show_default=True,
    help="Seconds between looks for a new model or version.",
)
@click.option(
    "--weights", multiple=True, metavar="[NAME=]PATH", help="Take inputs from these weights, for one model or for all."
)
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="cuda:0,cpu",
    help="Run each model on all of these devices. [default: the best that the model lists]",
)
@options.precision
@options.strict_numerics
@options.reading
def command(token_file: Path | None, read: dict[str, Any], weights: Sequence[str], **flags: Any) -> None:
    """Serve models over HTTP and gRPC, with the Open Inference Protocol.

    PATH is a model or a bundle, or a folder of numbered versions. Triton's and KServe's clients work unchanged.
    A language model or a sentence encoder is also served with OpenAI's API, under /v1.

    \b
      callmodule serve encoder=encoder.jaxexport --port 8000
      callmodule serve --repository models --grpc-port 8001 --timeout 30
    """
    if not flags["paths"] and flags["repository"] is None:
        raise click.UsageError("name a model as NAME=PATH, or a folder of them with --repository")
    if any("/" in name for name in flags["paths"]):
        raise click.UsageError("a model's name cannot hold '/'")
    if (flags["tls_cert"] is None) != (flags["tls_key"] is None):
        raise click.UsageError("--tls-cert and --tls-key go together")
    try:
        from callmodule._server.process import serve
    except ModuleNotFoundError as error:
        raise CallModuleError(f"the server needs POSIX and the extra [serve]: {error.name} is not installed") from None
    flags["load"] = read | {name: flags.pop(name) for name in ("precision", "strict_numerics")}
    flags["devices"] = [name.strip() for text in flags["devices"] for name in text.split(",")] or [None]
    owned = _weights(weights, flags["paths"], flags["repository"])
    for_models = {
        field.name: flags.pop(field.name) for field in dataclasses.fields(ModelSettings) if field.name in flags
    }
    model = ModelSettings(weights=owned.pop("", ()), **for_models)
    serve(Settings(model, weights=owned, token=_token(token_file), **flags))


def _weights(given: Sequence[str], paths: dict[str, Path], repository: Path | None) -> dict[str, tuple[Path, ...]]:
    """By the name of their model, which is empty for those that all the models take."""
    found: dict[str, tuple[Path, ...]] = {}
    for text in given:
        name, is_named, path = text.partition("=")
        if not is_named or not (name in paths or (repository is not None and not os.path.exists(text))):
            name, path = "", text
        found[name] = (*found.get(name, ()), Path(path))
    return found


def _token(path: Path | None) -> str | None:
    try:
        token = os.environ.get("CALLMODULE_TOKEN") if path is None else path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CallModuleError(f"cannot read the token from {path}: {error}") from None
    if token is not None and not token.strip():
        raise CallModuleError("the bearer token is empty")
    return token and token.strip()
