"""A loaded model that answers requests, whose tensors have names."""

import asyncio
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from callmodule._core.dtypes import Array
from callmodule._core.program import Request
from callmodule._core.signature import Spec, dimension_of
from callmodule._runtime.arguments import conform
from callmodule._runtime.generation.contract import Contract
from callmodule._runtime.generation.loop import Loop
from callmodule._runtime.generation.slots import Slots
from callmodule._runtime.generation.tokenizing import Tokenizer
from callmodule._server import inference
from callmodule._server.messages import Built, Generate, Generated, Infer, Load, Loaded, Timing
from callmodule._server.worker import embeddings, loading
from callmodule._server.worker.embeddings import Embeddings
from callmodule._server.worker.scheduler import Announce, Scheduler
from callmodule._server.worker.states import States
from callmodule._server.worker.texts import Texts
from callmodule.errors import ArgumentError, CallModuleError, listed

_T = TypeVar("_T")


class ServedModel:
    def __init__(self, load: Load, tell: Callable[[Built], None], on_stuck: Callable[[], None]) -> None:
        """`tell` may be called from any thread."""
        loaded = loading.load(load)

        def on_built(request: Request, seconds: float, was_stored: bool) -> None:
            is_guess = request in self._scheduler.guessed
            tell(Built(request, tuple(request.shapes[at] for at in loaded.free), seconds, was_stored, is_guess))

        for spec in (*loaded.inputs, *loaded.outputs):
            inference.tensor_metadata(spec)
        self._load, self._unknown = load, loading.unknown_names(loaded, load.settings)
        self._runner, self.states = loaded, States(loaded, load.settings.state)
        self._scheduler = Scheduler(loaded, load.settings, self.states.pairs(), on_stuck)
        loaded.engine.on_built = on_built
        self._inputs = {spec.name: spec for spec in loaded.inputs}
        self._outputs = {spec.name: position for position, spec in enumerate(loaded.outputs)}
        _check_names(load.settings.labels, self._outputs, "output")
        self._texts = _offered(lambda: Contract(loaded), lambda: self._start_texts(on_stuck))
        self._embeddings = _offered(
            lambda: embeddings.check_signature(loaded),
            lambda: Embeddings(loaded, Tokenizer(loaded.engine.artifact.source), self._scheduler),
        )

    def _start_texts(self, on_stuck: Callable[[], None]) -> Texts:
        settings, tokenizer = self._load.settings, Tokenizer(self._runner.engine.artifact.source)
        slots = Slots(self._runner, settings.slots, settings.context, min(settings.max_batch, settings.max_sequences))
        return Texts(Loop(slots, tokenizer), on_stuck)

    def warm_up(self) -> None:
        loading.warm_up(self._runner, self._scheduler.merger, self._load)
        if isinstance(self._texts, Texts):
            slots = self._texts.loop.slots
            slots.warm_up()
            # A restarted worker may be generating already, and a model with `state` is meant for tensors.
            slots.allocate([] if self._load.is_restart or self._load.settings.state else slots.all)

    async def guess(self) -> bool:
        """An operator who has named shapes knows the traffic better, and text has all its executables."""
        is_settled = self._load.settings.warmup or self._runner.engine.store.shipped or isinstance(self._texts, Texts)
        return not is_settled and await self._scheduler.guess()

    def description(self) -> Loaded:
        runner, devices = self._runner, self._runner.engine.devices
        kind, merged_along = devices.all[0].device_kind, dimension_of(self._scheduler.merger.variable)
        optional = frozenset(
            [*runner.defaults, *dict(runner.signature.zeros), *(spec.name for spec in self.states.fed_back)]
        )
        context = next((each.context for each in (self._texts, self._embeddings) if not isinstance(each, str)), 0)
        return Loaded(
            runner.inputs, runner.outputs, devices.platform, kind, merged_along, optional, self._unknown, context
        )

    async def generate(self, asked: Generate, on_piece: Callable[[str], None]) -> Generated:
        if isinstance(self._texts, str):
            raise ArgumentError(self._texts)
        return await self._texts.generate(asked, on_piece)

    async def embed(self, texts: Sequence[object]) -> tuple[Mapping[str, Array], Timing]:
        if isinstance(self._embeddings, str):
            raise ArgumentError(self._embeddings)
        return await self._embeddings.embed(texts)

    async def infer(self, request: Infer, announce: Announce) -> tuple[Mapping[str, Array], Timing]:
        _check_names(request.inputs, self._inputs, "input")
        _check_names(request.outputs, self._outputs, "output")
        given: dict[str, Any] = {name: conform(array, self._inputs[name]) for name, array in request.inputs.items()}
        step, fed_back = request.step, self.states.fed_back.values() if request.step else ()
        names = request.outputs or [name for name, position in self._outputs.items() if position not in fed_back]
        wanted = [self._outputs[name] for name in names]
        if step is None:
            results, timing = await self._scheduler.infer(self._arguments(given), range(len(self._outputs)), announce)
            return {name: results[position] for name, position in zip(names, wanted, strict=True)}, timing
        results, timing = await self._scheduler.infer(
            self._arguments(self.states.around(given, step)), wanted, announce, True
        )
        arrays = await asyncio.to_thread(lambda: [np.asarray(results[position]) for position in wanted])
        self.states.keep(step, results)
        return dict(zip(names, arrays, strict=True)), timing

    def _arguments(self, given: Mapping[str, Any]) -> list[Any]:
        given = self._runner.completed(given)
        if missing := [spec for spec in self._runner.inputs if spec.name not in given]:
            raise ArgumentError(f"the request lacks the inputs: {listed(missing)}")
        return self._runner.with_bound([given[name] for name in self._inputs])


def _offered(check_signature: Callable[[], object], start: Callable[[], _T]) -> _T | str:
    """A service for text, or why the model has none. It still answers requests for tensors then."""
    has_signature = False
    try:
        check_signature()
        has_signature = True
        return start()
    except CallModuleError as error:
        if has_signature:
            warnings.warn(f"it is not served under /v1: {error}", stacklevel=1)
        return str(error)


def _check_names(names: Iterable[str], known: Mapping[str, Spec | int], side: str) -> None:
    for name in names:
        if name not in known:
            raise ArgumentError(f"the model has no {side} {name[:80]!r}; it has: {listed(known)}")
