"""A chat's messages, and the template that makes a prompt of them. It is the model's code, so it runs in a sandbox."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError, ext, nodes, parser, sandbox

from callmodule.errors import ArgumentError, CallModuleError, gist, listed

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def plain(messages: Sequence[Any]) -> list[dict[str, str]]:
    """Each with a role and one string. A key that has no value is taken as absent, as clients send such keys."""
    found = []
    for message in messages:
        if not isinstance(message, Mapping):
            raise ArgumentError(f"a message must have a role and a content, unlike {message!r:.80}")
        if others := [key for key, value in message.items() if key not in ("role", "content") and value]:
            raise ArgumentError(f"a message has only a role and a content; not supported: {listed(others):.80}")
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or role not in _ROLES:
            raise ArgumentError(f"the role {role!r:.40} is not supported; these are: {listed(_ROLES)}")
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise ArgumentError("a message's content must be a string, or a list of parts of the type text")
        found.append({"role": _ROLES[role], "content": content})
    return found


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


class _Generation(ext.Extension):
    """Some templates mark the assistant's words with this block, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: object) -> NoReturn:
    raise ArgumentError(f"the chat template refuses these messages: {gist(message)}")


class Template:
    """It has the settings and the functions that templates from Hugging Face expect."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        """`tokens` has variables such as `eos_token`."""
        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
        try:
            self._template = jinja.from_string(source, {**tokens, **functions, "tools": None, "documents": None})
        except TemplateError as error:
            raise CallModuleError(f"the chat template is not valid: {gist(error)}") from None

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except ArgumentError:
            raise
        except Exception as error:
            raise CallModuleError(f"the chat template failed: {gist(error)}") from None
