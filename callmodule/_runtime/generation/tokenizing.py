"""A model's tokenizer and chat template, from the files that transformers writes."""

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from callmodule._core.sampling import is_whole
from callmodule._formats.source import Source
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
        self._mark = "".join(chr(0xF0000 + secrets.randbelow(0xFFFE)) for _ in range(4))
        """Characters for private use, in an order that no text has."""
        self._library = _parsed(files[_TOKENIZER])
        self.size = int(self._library.get_vocab_size())
        added = self._library.get_added_tokens_decoder()
        self._specials = {id_: token.content for id_, token in added.items() if token.special}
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
        text = self._template.render([{**each, "content": self._hidden(each["content"])} for each in messages])
        found = self._marked(self._library, text)
        if self._mark in text or any(is_false for _, is_false in found):
            found = self._marked(self._revealing, text)
        return self.tokens(
            [n for token, is_false in found for n in (self._spelled(token) if is_false else [token])], most
        ), True

    @functools.cached_property
    def _template(self) -> "Template":
        from callmodule._runtime.generation.chat import Template

        source = self._source
        if isinstance(source, list):
            source = next((e.get("template") for e in source if type(e) is dict and e.get("name") == "default"), None)
        if not isinstance(source, str):
            raise ArgumentError("the model has no chat template, so it takes a prompt and no messages")
        return Template(source, self._named)

    @functools.cached_property
    def _spellings(self) -> re.Pattern[str]:
        """The first character of a special token. A text may also end with its start, and the next one go on."""
        whole = set(self._specials.values())
        starts = {text[:count] for text in whole for count in range(1, len(text))}
        either = ["|".join(map(re.escape, sorted(texts))) or "(?!)" for texts in (whole, starts)]
        return re.compile(rf"(?s)(?={either[0]}|(?:{either[1]})\s*\Z).")

    def _alias(self, character: str) -> str:
        return self._mark + "".join(chr(0xF0000 + part) for part in divmod(ord(character), 0x1000))

    def _hidden(self, text: str) -> str:
        return self._spellings.sub(lambda found: self._alias(found[0]), text)

    @functools.cached_property
    def _revealing(self) -> Any:
        """A tokenizer that looks for special tokens first, and only then puts the hidden characters back."""
        parts = json.loads(self._library.to_str())
        firsts = sorted({text[0] for text in self._specials.values()})
        steps = [{"type": "Replace", "pattern": {"String": self._alias(each)}, "content": each} for each in firsts]
        parts["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *filter(None, [parts["normalizer"]])]}
        for token in parts["added_tokens"]:
            token["normalized"] &= not token["special"]
        return _parsed(json.dumps(parts))

    def _marked(self, library: Any, text: str) -> list[tuple[int, bool]]:
        """Each token, and whether it is a special one that the text does not spell.

        A normalizer can make one of other characters, and a vocabulary can have it as a word.
        """
        encoding, specials = library.encode(text, add_special_tokens=False), self._specials
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return [(token, token in specials and specials[token] not in text[slice(*span)]) for token, span in spans]

    def _spelled(self, token: int) -> list[int]:
        """Letter by letter. The token for unknown text is special too, and stays."""
        text, model = self._specials[token], self._library.model
        if text in (self._named.get("unk_token"), getattr(model, "unk_token", None)):
            return [token]
        return [each.id for letter in text for each in model.tokenize(letter) if each.id != token]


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
