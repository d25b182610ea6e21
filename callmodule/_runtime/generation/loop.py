"""The loop that steps all sequences at once. It does no I/O and starts no thread; its callers turn it."""

import collections
import itertools
from collections.abc import Sequence

from callmodule._core.dtypes import Array
from callmodule._core.sampling import Sampling, Usage
from callmodule._runtime.generation.choosing import Chooser
from callmodule._runtime.generation.slots import Slot, Slots
from callmodule._runtime.generation.streaming import TextStream
from callmodule._runtime.generation.tokenizing import Tokenizer
from callmodule.errors import ArgumentError, CallModuleError

_BLOCK = 32
"""Part of another prompt is reused only in such blocks. Otherwise a client could time guesses at it, token by token."""
_LOST_FOR_EACH_REUSED = 4
"""Many chats begin alike, and a new one must not take the slot of a long one for the sake of a few tokens."""


class Text:
    """One sequence. Any thread may take its `pieces`, and set `is_abandoned`."""

    def __init__(self, prompt: list[int], sampling: Sampling, stream: TextStream, stops: set[int], most: int) -> None:
        self.prompt, self.is_seeded = prompt, sampling.seed is not None and sampling.temperature > 0
        self.tokens: list[int] = []
        self.pieces: collections.deque[str] = collections.deque()
        self.outcome: Usage | Exception | None = None
        """It is set after the last piece."""
        self.cached, self.is_abandoned = 0, False
        self._chooser, self._stream, self._stops, self._most = Chooser(sampling), stream, stops, most

    def extend(self, logits: Array) -> None:
        self.tokens.append(token := self._chooser.next(logits))
        is_stop, is_full = token in self._stops, len(self.tokens) == self._most
        if piece := self._stream.add([] if is_stop else [token], is_stop or is_full):
            self.pieces.append(piece)
        if (is_stop := is_stop or self._stream.has_stopped) or is_full:
            self.outcome = Usage("stop" if is_stop else "length", len(self.prompt), self.cached, len(self.tokens))


class Loop:
    """Any thread may prepare and submit a text. One at a time may call `turn`."""

    def __init__(self, slots: Slots, tokenizer: Tokenizer) -> None:
        slots.check_model()
        self.slots, self._tokenizer = slots, tokenizer
        self._waiting: collections.deque[Text] = collections.deque()
        self._running: dict[Text, Slot] = {}
        self._idle = list(slots.all)
        """The least recently used comes first."""
        self._prompt_lengths = dict.fromkeys(slots.all, 0)

    def prepare(self, prompt: object, sampling: Sampling) -> Text:
        """`prompt` is a string, a list of token ids, or a chat's messages."""
        sampling, context, tokenizer = sampling.checked(), self.slots.context, self._tokenizer
        tokens, is_chat = tokenizer.prompt(prompt, context)
        if len(tokens) >= context:
            raise ArgumentError(
                f"the prompt is too long: it has {len(tokens)} tokens, and with its answer it may have {context}"
            )
        if (highest := max(*tokens, *sampling.stop_tokens, 0)) >= (count := self.slots.contract.vocabulary):
            raise ArgumentError(f"the token {highest} is not among the model's {count}")
        stream = TextStream(tokenizer.decode, [] if is_chat else tokens, sampling.stop)
        most = min(sampling.max_tokens or context, context - len(tokens))
        return Text(tokens, sampling, stream, {*tokenizer.ends, *sampling.stop_tokens}, most)

    def submit(self, text: Text) -> None:
        self._waiting.append(text)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def turn(self) -> list[Text]:
        """Admit what waits, read a piece of a prompt, and take one step. This gives the texts of that step."""
        try:
            self._release()
            self._admit()
            self._read()
            stepped = self._step()
        except BaseException as error:
            # The call may have used up any cache, since idle ones fill it.
            stepped = []
            for slot in self.slots.all:
                slot.discard()
            for text in self._running:
                text.outcome = error if isinstance(error, Exception) else CallModuleError("its step was interrupted")
            if not isinstance(error, Exception):
                raise
        self._release()
        return stepped

    def _release(self) -> None:
        for text in [text for text in self._running if text.outcome is not None or text.is_abandoned]:
            self._idle.append(slot := self._running.pop(text))
            # Only finite logits show that no NaN has spread through the cache.
            if not text.tokens or isinstance(text.outcome, Exception):
                slot.discard()

    def _admit(self) -> None:
        while self._waiting and self._idle:
            if not (text := self._waiting.popleft()).is_abandoned:
                # The last token is read again, for its logits.
                slot, text.cached = self._slot_for([] if self._needs_same_calls(text) else text.prompt[:-1])
                self._idle.remove(slot)
                self._running[text], self._prompt_lengths[slot] = slot, len(text.prompt) - 1
                self.slots.rewind(slot, text.cached)

    def _needs_same_calls(self, text: Text) -> bool:
        """Whether it must have the executables that it would have alone, to give the same text."""
        return text.is_seeded and not self.slots.are_bits_stable

    def _slot_for(self, prompt: Sequence[int]) -> tuple[Slot, int]:
        """An idle slot, and how many of the prompt's first tokens it holds."""
        shared = {slot: _shared(slot.tokens, prompt) for slot in self._idle}
        shared = {slot: n if n >= self._prompt_lengths[slot] else n - n % _BLOCK for slot, n in shared.items()}
        fitting = [slot for slot, n in shared.items() if n and len(slot.tokens) - n <= _LOST_FOR_EACH_REUSED * n]
        slot = max(fitting, key=shared.__getitem__, default=self._idle[0])
        return slot, shared[slot]

    def _read(self) -> None:
        """The shortest prompts come first, so a long one holds up no other."""
        room = self.slots.longest_piece
        for text, slot in sorted(self._running.items(), key=lambda pair: _unread(*pair)):
            while room > 0 and _unread(text, slot) > 0:
                room -= self.slots.read(slot, text.prompt[len(slot.tokens) : -1])

    def _step(self) -> list[Text]:
        if not (texts := [text for text, slot in self._running.items() if _unread(text, slot) <= 0]):
            return []
        slots, tokens = [self._running[text] for text in texts], [(text.tokens or text.prompt)[-1] for text in texts]
        every = self.slots.step(slots, tokens, any(map(self._needs_same_calls, texts)))
        for text, logits in zip(texts, every, strict=True):
            try:
                text.extend(logits)
            except CallModuleError as error:
                text.outcome = error
        return texts


def _unread(text: Text, slot: Slot) -> int:
    return len(text.prompt) - 1 - len(slot.tokens)


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
