"""A sentence encoder's vectors for texts. Each text is a call of its own, which the scheduler merges with others."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np

from callmodule._core.dtypes import Array
from callmodule._core.samples import SizeSpace
from callmodule._runtime.generation.tokenizing import Tokenizer
from callmodule._runtime.runner import Runner
from callmodule._server.messages import Timing
from callmodule._server.worker.scheduler import Scheduler
from callmodule.errors import ArgumentError, CallModuleError

_RESULT = "sentence_embedding"
_FILLS = {"attention_mask": 1, "token_type_ids": 0}
_LONGEST, _AT_ONCE = 8192, 32


def check_signature(runner: Runner) -> None:
    names, shapes = {spec.name for spec in runner.inputs}, [spec.shape or () for spec in runner.inputs]
    takes_text = names - _FILLS.keys() == {"input_ids"} and all(len(s) == 2 and isinstance(s[1], str) for s in shapes)
    if not takes_text or not any(spec.name == _RESULT and len(spec.shape or ()) == 2 for spec in runner.outputs):
        raise CallModuleError(f"the model gives no embeddings: it must take input_ids, and give {_RESULT}")


class Embeddings:
    def __init__(self, runner: Runner, tokenizer: Tokenizer, scheduler: Scheduler) -> None:
        self._runner, self._tokenizer, self._scheduler = runner, tokenizer, scheduler
        self._result = [spec.name for spec in runner.outputs].index(_RESULT)
        length = str((runner.inputs[0].shape or ())[1])
        self.context = SizeSpace(runner.inputs, runner.engine.constraints).nearest({length: _LONGEST})[length]

    async def embed(self, texts: Sequence[object]) -> tuple[dict[str, Array], Timing]:
        every = await asyncio.to_thread(lambda: list(map(self._tokens, texts)))
        # Texts of like lengths can be merged.
        order, found = sorted(range(len(every)), key=lambda at: len(every[at])), dict[int, tuple[Array, Timing]]()
        for part in (order[start : start + _AT_ONCE] for start in range(0, len(order), _AT_ONCE)):
            found.update(zip(part, await asyncio.gather(*(self._vector(every[at]) for at in part)), strict=True))
        vectors = np.array([found[at][0] for at in range(len(every))], np.float32)
        if not np.isfinite(vectors).all():
            raise CallModuleError("the model gave an embedding that is not finite")
        return {"vectors": vectors, "tokens": np.array(sum(map(len, every)))}, found[order[0]][1]

    def _tokens(self, text: object) -> list[int]:
        if len(tokens := self._tokenizer.tokens(text, self.context)) > self.context:
            raise ArgumentError(f"a text is too long: it has {len(tokens)} tokens, and the limit is {self.context}")
        if max(tokens) >= self._tokenizer.size:
            raise ArgumentError(f"the token {max(tokens)} is not among the model's {self._tokenizer.size}")
        return tokens

    async def _vector(self, tokens: list[int]) -> tuple[Array, Timing]:
        inputs: list[Any] = [
            np.full((1, len(tokens)), _FILLS.get(s.name, tokens), s.dtype) for s in self._runner.inputs
        ]
        results, timing = await self._scheduler.infer(self._runner.with_bound(inputs), (), lambda _: asyncio.sleep(0))
        return results[self._result][0], timing
