"""The caches of sequences on the device, and the few executables that read tokens into them.

The lengths are ours, and a model looks only at the places before a token. So a call is filled up with tokens that it
writes past a cache's length, and going back in a text only takes a smaller length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from callmodule._core.dtypes import Array
from callmodule._core.log import log
from callmodule._core.program import Request
from callmodule._core.sampling import MOST_SLOTS
from callmodule._core.signature import ArrayType
from callmodule._runtime.arrays import DeviceArray
from callmodule._runtime.compiles import Limit
from callmodule._runtime.executable import Executable
from callmodule._runtime.generation.contract import Contract
from callmodule._runtime.generation.erasing import Eraser, eraser
from callmodule._runtime.runner import Runner
from callmodule.errors import CallModuleError

_USUAL_SLOTS, _USUAL_CONTEXT = 8, 4096
_SHARE_OF_MEMORY = 0.25
_PIECES = (24, 120)
"""The lengths in which a prompt is read. The other sequences wait for one piece at a time."""


@dataclass(eq=False)
class Slot:
    tokens: list[int] = field(default_factory=list)
    """Those that the cache holds."""
    arrays: Sequence[DeviceArray] = ()
    """Empty until it is first used."""
    written: int = 0
    """The cache is zero from this place on."""

    def discard(self) -> None:
        self.tokens, self.arrays, self.written = [], (), 0


class Slots:
    """Only one thread at a time may run calls."""

    def __init__(self, runner: Runner, count: int | None, context: int | None, most: int = MOST_SLOTS) -> None:
        """`most` bounds the count that is chosen if none is given."""
        self._runner, self._engine = runner, runner.engine
        self.contract = contract = Contract(runner)
        if len(self._engine.devices.all) > 1:
            raise CallModuleError("the model cannot generate text: it is split over several devices")
        self.context = contract.capacity_near(context or _USUAL_CONTEXT)
        self._step = contract.request(1, self.context)
        specs = runner.signature.inputs
        self._types = [ArrayType(self._step.shapes[each.input], specs[each.input].dtype) for each in contract.state]
        size = sum(math.prod(each.shape) * each.dtype.itemsize for each in self._types)
        limit = self._engine.devices.memory_limit() or math.inf
        count = count or int(max(1, min(_USUAL_SLOTS, most, _SHARE_OF_MEMORY * limit / size)))
        if count * size > limit:
            raise CallModuleError(
                f"{count} slots with a context of {self.context} need {count * size / 2**30:,.1f} GiB, and the device "
                f"has {limit / 2**30:,.1f} GiB; choose fewer slots or a smaller context"
            )
        self.all = [Slot() for _ in range(count)]
        allowed = [length for length in range(1, max(_PIECES) + 1) if contract.allows(length, self.context)]
        lengths = sorted({max(length for length in allowed if length <= piece) for piece in _PIECES})
        self._readers = {n: contract.request(n, self.context)._replace(skipped=(contract.logits,)) for n in lengths}
        # A bound input would have to be copied for each row.
        largest = 1 if runner.mode.bound else count
        self._steppers = {n: self._step._replace(stacked=n) for n in (2, 4, 8, 16, 32, largest) if n <= largest}
        self._steppers[1] = self._step
        self._engine.memory.pin([*self._readers.values(), *self._steppers.values()])

    @property
    def longest_piece(self) -> int:
        return max(self._readers)

    @property
    def are_bits_stable(self) -> bool:
        """Whether a token gets the same bits from all the executables, as it does from our own kernels."""
        return self._engine.prepared.has_kernels

    def check_model(self) -> None:
        """Refuse a model that adds to its cache, or looks past a token's place. Either would give a wrong text."""
        slot, token = self.all[0], self.contract.vocabulary // 2
        first, _ = (self._alone(slot, each, at) for at, each in enumerate([token, token // 2]))
        again = self._alone(slot, token, 0)
        self.rewind(slot, 0)
        if not np.allclose(first, again, rtol=1e-3, atol=1e-4, equal_nan=True):
            raise CallModuleError(
                "the model cannot generate text: a token's logits change when it is given again at the same place. "
                "It must replace what its cache has there, and look at no later place"
            )

    def _alone(self, slot: Slot, token: int, place: int) -> Array:
        results = self._run(self._executable(self._step), [slot], [[token]], [min(place, self.context - 1)])
        return np.asarray(results[self.contract.logits], np.float32)

    def warm_up(self) -> None:
        def on_error(request: Request, error: CallModuleError) -> None:
            if not request.stacked:
                raise error
            self._stop_merging(error)

        self._engine.warm_up([*self._readers.values(), *self._steppers.values()], on_error)

    def allocate(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            slot.arrays = slot.arrays or [each.zeros() for each in self._erasers()]

    def _stop_merging(self, error: CallModuleError) -> None:
        if len(self._steppers) > 1:
            log.warning("the steps of sequences are not merged: %s", error)
        self._steppers = {1: self._step}

    def _erasers(self) -> list[Eraser]:
        pairs = zip(self._types, self.contract.state, strict=True)
        return [eraser(type_, each.axis, self._engine.devices) for type_, each in pairs]

    def rewind(self, slot: Slot, length: int) -> None:
        """Keep only so many tokens. A mask would not hide what an earlier sequence left: zero times NaN is NaN."""
        if slot.written > length:
            pairs = zip(self._erasers(), slot.arrays, strict=True)
            slot.arrays = [each.erased(array, length, slot.written) for each, array in pairs]
        slot.tokens, slot.written = slot.tokens[:length], length

    def read(self, slot: Slot, tokens: Sequence[int]) -> int:
        """Add the first piece of these tokens to the cache. This gives how many tokens the call had room for."""
        length = min((n for n in self._readers if 2 * n >= len(tokens)), default=self.longest_piece)
        text = [*slot.tokens, *tokens[:length]]
        # Near the end of the cache, the piece begins with tokens that it has already.
        start = min(len(slot.tokens), self.context - length)
        piece = text[start:] + text[-1:] * (start + length - len(text))
        self._run(self._executable(self._readers[length]), [slot], [piece], [start])
        slot.tokens = text
        return length

    def step(self, slots: Sequence[Slot], tokens: Sequence[int], is_full_size: bool = False) -> list[Array]:
        """Add a token to each cache, and give the logits after it. `is_full_size` always takes the same executable."""
        rows = min((n for n in self._steppers if n >= len(slots) and not is_full_size), default=max(self._steppers))
        if rows < len(slots):
            return [self.step([slot], [token])[0] for slot, token in zip(slots, tokens, strict=True)]
        try:
            executable = self._executable(self._steppers[rows])
        except CallModuleError as error:
            if rows == 1:
                raise
            self._stop_merging(error)
            return self.step(slots, tokens)
        spare = sorted((slot for slot in self.all if slot not in slots), key=lambda s: (not s.arrays, len(s.tokens)))
        every = [*slots, *spare[: rows - len(slots)]]
        pieces = [[token] for token in tokens] + [slot.tokens[-1:] or [0] for slot in every[len(slots) :]]
        results = self._run(executable, every, pieces, [len(slot.tokens) for slot in every])
        for slot, token in zip(slots, tokens, strict=True):
            slot.tokens.append(token)
        return list(np.asarray(results[self.contract.logits]).reshape(rows, -1)[: len(slots)])

    def _executable(self, request: Request) -> Executable:
        """There are few, so no limit on compiles is needed."""
        return self._engine.memory.peek(request) or self._engine.executable(request, Limit())

    def _run(
        self, executable: Executable, slots: Sequence[Slot], pieces: list[list[int]], starts: list[int]
    ) -> tuple[Any, ...]:
        contract, is_stack = self.contract, bool(executable.request.stacked)
        arguments: list[Any] = self._runner.with_bound([None] * len(self._runner.free))
        given = {contract.ids: pieces, contract.lengths: starts, contract.mask: np.ones_like(pieces)}
        for position, type_ in executable.inputs.items():
            if position in given:
                arguments[position] = np.asarray(given[position], type_.dtype).reshape(type_.shape)
        self.allocate(slots)
        for each, arrays in zip(contract.state, zip(*(slot.arrays for slot in slots), strict=True), strict=True):
            arguments[each.input] = arrays if is_stack else arrays[0]
        results = executable.run(arguments, on_device=True)
        state = [results[each.result] for each in contract.state]
        for slot, own, start in zip(slots, zip(*state, strict=True) if is_stack else [state], starts, strict=True):
            slot.arrays, slot.written = own, max(slot.written, start + len(pieces[0]))
        return results
