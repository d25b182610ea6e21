"""Keeping a special token's spelling in a message from becoming that token.

Its first character is swapped for an alias before the template runs. The tokenizer looks for special tokens, and only
then swaps the aliases back, so the text around them is split as it always is.
"""

import functools
import json
import secrets
from typing import Any

_PRIVATE_USE = 0xF0000


class Specials:
    def __init__(self, library: Any, unknown: str | None) -> None:
        """`library` is a `tokenizers.Tokenizer`, and `unknown` the spelling of its token for unknown text."""
        self._library, self._unknown = library, (unknown, getattr(library.model, "unk_token", None))
        added = library.get_added_tokens_decoder()
        self._spellings = {id_: token.content for id_, token in added.items() if token.special}
        self._mark = "".join(chr(_PRIVATE_USE + secrets.randbelow(0xFFFE)) for _ in range(4))
        self._whole = sorted(set(self._spellings.values()))
        self._longest = max(map(len, self._whole), default=0)
        self._starts = {text[:count] for text in self._whole for count in range(1, len(text))}
        self._aliases = {text[0]: self._alias(text[0]) for text in self._whole}

    def hidden(self, text: str) -> str:
        for spelling in self._whole:
            while spelling in text:
                text = text.replace(spelling, self._aliases[spelling[0]] + spelling[1:])
        # A message may also end with the start of one, and the next go on with the rest.
        end = len(text.rstrip())
        places = [at for at in reversed(range(max(end - self._longest, 0), end)) if text[at:end] in self._starts]
        for at in places:
            text = text[:at] + self._aliases[text[at]] + text[at + 1 :]
        return text

    def _alias(self, character: str) -> str:
        return self._mark + "".join(chr(_PRIVATE_USE + part) for part in divmod(ord(character), 0x1000))

    def tokens(self, text: str) -> list[int]:
        """Of what a template has made of `hidden` texts."""
        plain = functools.reduce(lambda text, pair: text.replace(pair[1], pair[0]), self._aliases.items(), text)
        found = self._marked(self._library, plain)
        is_spelled = plain != text and any(plain.count(each) != text.count(each) for each in self._whole)
        if is_spelled or any(is_false for _, is_false in found):
            found = self._marked(self._revealing, text)
        return [each for token, is_false in found for each in (self._spelled(token) if is_false else [token])]

    @functools.cached_property
    def _revealing(self) -> Any:
        parts = json.loads(self._library.to_str())
        steps = [
            {"type": "Replace", "pattern": {"String": alias}, "content": own} for own, alias in self._aliases.items()
        ]
        parts["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *filter(None, [parts["normalizer"]])]}
        for token in parts["added_tokens"]:
            token["normalized"] &= not token["special"]
        return self._library.from_str(json.dumps(parts))

    def _marked(self, library: Any, text: str) -> list[tuple[int, bool]]:
        """Each token, and whether it is a special one that the text does not spell.

        A normalizer can make one of other characters, and a vocabulary can have it as a word.
        """
        encoding, spellings = library.encode(text, add_special_tokens=False), self._spellings
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return [(token, token in spellings and spellings[token] not in text[slice(*span)]) for token, span in spans]

    def _spelled(self, token: int) -> list[int]:
        """Letter by letter. The token for unknown text is special too, and stays."""
        if (text := self._spellings[token]) in self._unknown:
            return [token]
        return [each.id for letter in text for each in self._library.model.tokenize(letter) if each.id != token]
