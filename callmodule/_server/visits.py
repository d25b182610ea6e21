"""One request for a model, whatever its transport: its limits, and its way to a version."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractContextManager

from callmodule._core.dtypes import Array
from callmodule._core.sampling import Sampling
from callmodule._core.signature import Spec
from callmodule._server.classification import classified
from callmodule._server.inference import Inference
from callmodule._server.memory import Share
from callmodule._server.messages import Generated, Timing
from callmodule._server.models.served import Served
from callmodule._server.models.version import Version
from callmodule._server.models.worker_process import OnPiece
from callmodule._server.ordering import Place
from callmodule._server.refusals import Refusal

_COPIES_AS_NUMBERS = 16
"""A float32 takes about so many times its size as a Python number and its digits."""


class _Visit:
    def __init__(self, served: Served, number: str | None, share: Share, facts: dict[str, object]) -> None:
        self.settings, self.share = served.settings_for(number), share
        self._served, self._number, self._facts = served, number, facts

    def queued(self) -> AbstractContextManager[None]:
        return self._served.queue.place(self.settings.max_queue)

    @contextlib.asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.settings.timeout):
                yield
        except TimeoutError:
            raise Refusal(504, f"there was no answer within the limit of {self.settings.timeout:g} s") from None

    def _note(self, version: Version, timing: Timing) -> None:
        self._facts["version"] = version.shown_number
        self._facts |= {"queued": round(timing.queued, 6), "computing": round(timing.computing, 6)}


class TextVisit(_Visit):
    async def generate(self, prompt: object, sampling: Sampling, on_piece: OnPiece | None) -> Generated:
        served, version = self._served, self._served.version(None)
        if served.texts + len(served.sequences) >= self.settings.max_sequences:
            raise Refusal(503, f"the model has its limit of {self.settings.max_sequences} sequences")
        served.texts += 1
        try:
            async with self._in_time():
                text = await version.generate(prompt, sampling, on_piece)
        finally:
            served.texts -= 1
        self._note(version, text.timing)
        return text

    async def embed(self, texts: Sequence[object]) -> Mapping[str, Array]:
        version = self._served.version(None)
        async with self._in_time():
            answer = await version.embed(texts)
            self.share.count(self.share.size + _COPIES_AS_NUMBERS * answer.results["vectors"].nbytes)
        self._note(version, answer.timing)
        return answer.results


class Visit(_Visit):
    def __init__(self, served: Served, number: str | None, share: Share, facts: dict[str, object], place: Place):
        super().__init__(served, number, share, facts)
        self._place = place

    def needed_inputs(self) -> list[Spec]:
        loaded = self._served.version(self._number).loaded[0]
        return [spec for spec in loaded.inputs if spec.name not in loaded.optional]

    async def infer(self, inference: Inference, copies: int) -> tuple[Mapping[str, str], Mapping[str, Array]]:
        """The response's names, and its tensors. Sending them will take `copies` times their size."""
        self._place.identify(inference.step)
        self.share.hold(max(self.share.size, sum(array.nbytes for array in inference.inputs.values())))
        inference = inference._replace(make_room=lambda size: self.share.make_room(copies * size))
        head = {"model_name": self._served.name}
        if inference.id is not None:
            head["id"], self._facts["id"] = inference.id, inference.id[:200]
        async with self._in_time():
            if inference.step is not None and self._served.has_state:
                await self._place.wait_for_turn()
            version, answer = await self._served.infer(self._number, inference)
        self._place.has_run, head["model_version"] = True, version.shown_number
        self._note(version, answer.timing)
        if inference.classes:
            return head, await asyncio.to_thread(classified, answer.results, inference.classes, version.settings.labels)
        return head, answer.results
