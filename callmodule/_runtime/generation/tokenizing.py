"""A model's tokenizer and chat template, from the files that transformers writes."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from callmodule._core.sampling import is_whole
from callmodule._formats.source import Source
from callmodule._runtime.generation.specials import Specials
from callmodule.errors import ArgumentError, CallModuleError, gist

if TYPE_CHECKING:
    from callmodule._runtime.generation.chat import Template

_TOKENIZER, _TEMPLATE = "tokenizer.json", "chat_template.jinja"
_SETTINGS = ("generation_config.json", "config.json", "tokenizer_config.json")
_MOST_CHARACTERS = 100
"""For each token that a text may have. A longer text is refused before it is tokenized, which could take minutes."""


def _files(source: Source) -> dict[str, str]:
    """A bundle's own, or else those in the model's folder."""
    names, inside = (_TOKENIZER, _TEMPLATE, *_SETTINGS), source.bundle.files() if source.bundle else {}
    try:
        if _TOKENIZER not in inside and source.name is not None:
            folder = Path(source.name) if Path(source.name).is_dir() else Path(source.name).parent
            inside = {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
        return {name: bytes(inside[name]).decode("utf-8-sig") for name in names if name in inside}
    except (OSError, UnicodeDecodeError) as error:
        raise CallModuleError(f"cannot read the tokenizer's files, which must be in UTF-8: {error}") from None


class Tokenizer:
    def __init__(self, source: Source) -> None:
        if _TOKENIZER not in (files := _files(source)):
            raise CallModuleError(f"text needs a {_TOKENIZER}, in the bundle or beside the model")
        generation, model, self._settings = (_object_in(name, files.get(name, "{}")) for name in _SETTINGS)
        self._source = files.get(_TEMPLATE, self._settings.get("chat_template"))
        self._named = {
            name: text
            for name, token in self._settings.items()
            if name.endswith("_token")
            and isinstance(text := token.get("content") if type(token) is dict else token, str)
        }
        self._library = _parsed(files[_TOKENIZER])
        self.size = int(self._library.get_vocab_size())
        self._specials = Specials(self._library, self._named.get("unk_token"))
        ends = [each["eos_token_id"] for each in (generation, model) if each.get("eos_token_id") is not None]
        ends += [self._library.token_to_id(self._named.get("eos_token", ""))]
        self.ends = {end for end in (ends[0] if isinstance(ends[0], list) else ends[:1]) if is_whole(end)}
        """The tokens that end a text."""

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._library.decode(tokens, skip_special_tokens=True))

    def tokens(self, text: object, most: int) -> list[int]:
        """Of a string, or of a list of ids. The caller checks that there are at most `most`."""
        if isinstance(text, str):
            found = self._library.encode(_checked(text, most)).ids
        elif isinstance(text, list | tuple) and len(text) > most:
            raise ArgumentError(f"the text is too long: it has {len(text)} tokens, and the limit is {most}")
        elif isinstance(text, list | tuple) and all(is_whole(token, 0) for token in text):
            found = text
        else:
            raise ArgumentError(f"a text must be a string or a list of token ids, not {text!r:.80}")
        if not found:
            raise ArgumentError("the text is empty")
        return list(map(int, found))

    def prompt(self, prompt: object, most: int) -> tuple[list[int], bool]:
        """Its tokens, and whether it is a chat."""
        prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
            return self.tokens(prompt, most), False
        from callmodule._runtime.generation import chat

        if len(prompt) > most:
            raise ArgumentError(f"the text is too long: it has {len(prompt)} messages")
        messages = chat.plain(prompt)
        _checked("".join(message["content"] for message in messages), most)
        text = self._template.render([{**each, "content": self._specials.hidden(each["content"])} for each in messages])
        return self.tokens(self._specials.tokens(text), most), True

    @functools.cached_property
    def _template(self) -> "Template":
        from callmodule._runtime.generation.chat import Template

        source = self._source
        if isinstance(source, list):
            source = next((e.get("template") for e in source if type(e) is dict and e.get("name") == "default"), None)
        if not isinstance(source, str):
            raise ArgumentError("the model has no chat template, so it takes a prompt and no messages")
        return Template(source, self._named)


def _checked(text: str, most: int) -> str:
    if len(text) > _MOST_CHARACTERS * most:
        raise ArgumentError(f"the text is too long: it has {len(text)} characters, and the limit is {most} tokens")
    if re.search("[\ud800-\udfff]", text):
        raise ArgumentError("the text is not valid Unicode: it has half of a surrogate pair")
    return text


def _object_in(name: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise CallModuleError(f"{name} must hold a JSON object: {gist(error)}") from None


def _parsed(text: str) -> Any:
    try:
        import jinja2  # noqa: F401
        import tokenizers
    except ModuleNotFoundError as error:
        raise CallModuleError(f"text needs the extra [text]: {error.name} is not installed") from None
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library has no class for its errors.
        raise CallModuleError(f"cannot read {_TOKENIZER}: {gist(error)}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
