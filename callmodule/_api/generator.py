"""`Generator`: text from a language model."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from callmodule._api.loading import load_runner
from callmodule._core.sampling import MOST_SLOTS, Sampling, Usage, is_whole
from callmodule._formats.source import SourceLike
from callmodule._runtime.engine import Stats
from callmodule._runtime.generation.loop import Loop, Text
from callmodule._runtime.generation.slots import Slots
from callmodule._runtime.generation.tokenizing import Tokenizer
from callmodule.errors import CallModuleError


class Generator:
    """A language model with its tokenizer. Texts that are read at the same time, on any threads, share their steps."""

    def __init__(
        self, source: SourceLike, *, slots: int | None = None, context: int | None = None, **options: Any
    ) -> None:
        """It needs the extra [text].

        Args:
            source: a bundle from `callmodule export`, or another model with that signature and a tokenizer beside it.
            slots: how many texts can be generated at once. By default 8, if their caches fit in memory.
            context: how many tokens a prompt and its answer may have, if the model allows so many. By default 4,096.
            options: those of `load`.
        """
        if slots is not None and not (is_whole(slots, 1) and slots <= MOST_SLOTS):
            raise CallModuleError(f"slots must be a whole number from 1 to {MOST_SLOTS}, not {slots!r}")
        if context is not None and not is_whole(context, 2):
            raise CallModuleError(f"context must be a whole number, 2 or more, not {context!r}")
        runner = load_runner(source, **options)
        self._engine = runner.engine
        with self._engine.artifact.named_in_errors():
            self._loop = Loop(Slots(runner, slots, context), Tokenizer(self._engine.artifact.source))
        self._turned, self._is_turning = threading.Condition(), False
        if not self._engine.compiles_on_call:
            self._loop.slots.warm_up()

    @property
    def context(self) -> int:
        return self._loop.slots.context

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def generate(
        self,
        prompt_or_messages: str | Sequence[int] | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        stop_tokens: Sequence[int] | None = None,
    ) -> "Completion":
        """The text that follows a prompt, or the answer to a chat, in pieces. With no temperature it is greedy."""
        sampling = Sampling(max_tokens, temperature, top_k, top_p, seed, stop, stop_tokens)
        text = self._loop.prepare(prompt_or_messages, sampling)
        return Completion(text, self._pieces(text))

    def _pieces(self, text: Text) -> Iterator[str]:
        self._loop.submit(text)
        try:
            while text.outcome is None or text.pieces:
                if text.pieces:
                    yield text.pieces.popleft()
                else:
                    self._advance(text)
        finally:
            text.is_abandoned = True
        if isinstance(text.outcome, Exception):
            raise text.outcome

    def _advance(self, text: Text) -> None:
        """Whoever lacks a piece turns the loop, for everybody."""
        with self._turned:
            if self._is_turning:
                self._turned.wait()
                return
            self._is_turning = True
        try:
            if text.outcome is None and not text.pieces:
                self._loop.turn()
        finally:
            with self._turned:
                self._is_turning = False
                self._turned.notify_all()


class Completion(Iterator[str]):
    """The pieces of one text. Dropping it or closing it frees its slot."""

    def __init__(self, text: Text, pieces: Any) -> None:
        self._text, self._pieces = text, pieces

    def __next__(self) -> str:
        return str(next(self._pieces))

    def close(self) -> None:
        self._pieces.close()

    @property
    def tokens(self) -> list[int]:
        """Those that have been generated so far, with the one that ended the text."""
        return list(self._text.tokens)

    @property
    def usage(self) -> Usage | None:
        """None until the text has ended."""
        return self._text.outcome if isinstance(self._text.outcome, Usage) else None
