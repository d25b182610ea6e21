"""The order of a sequence's steps, and what a step that is not answered does to the later ones.

A request takes its place in the line when it begins to arrive, which is before anyone knows whether it is a step.
A step then waits for each earlier request that is of its sequence, or that may still turn out to be.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from typing import TypeAlias

from callmodule._server.messages import Step
from callmodule._server.models.repository import Repository
from callmodule._server.models.sequences import Caller
from callmodule._server.models.served import Served
from callmodule._server.refusals import CLIENT_GONE, status_of
from callmodule.errors import ArgumentError

_Key: TypeAlias = tuple[Served, int | str]
_MOMENT_SECONDS = 0.1
_PATIENT_MOMENTS = 10
"""How long a step waits for an upload that has not shown its sequence. A pause of the whole process counts as one."""
_WITHOUT_EFFECT = (400, 404, 413, 503)
_NEVER_ARRIVED = (408, CLIENT_GONE)


class Place:
    """One request in the line. As a context, it lasts until the request is answered or has failed."""

    def __init__(self, line: "Line", caller: Caller, reserved: "Place | None" = None) -> None:
        """If it joins the line while `reserved` is there, it takes that one's position."""
        self._line, self.caller, self._reserved = line, caller, reserved
        self.served: Served | None = None
        self.step: Step | None = None
        """Until the request is parsed, this is a guess from its bytes."""
        self.is_uploading, self.is_parsed = True, False
        self.is_stalled = False
        """Whether a step has waited for this upload in vain, and no more of it has come since."""
        self.is_legible = False
        """Whether all of the request could be searched for its step."""
        self.is_patient, self.is_lost, self.has_run, self.ends_sequence = True, False, False, False
        self.turn: asyncio.Event | None = None
        self.passed_by: set[_Key] = set()
        """The sequences that went on without waiting for this request."""
        self.behind_refusal: set[_Key] = set()
        """The sequences of which an earlier step was refused when this request was already on its way."""

    @property
    def key(self) -> _Key | None:
        return (self.served, self.step.sequence) if self.served and self.step else None

    @property
    def is_in_line(self) -> bool:
        return self in self._line.places

    def join(self) -> None:
        if self._reserved is not None and self._reserved.is_in_line:
            self._line.places = {self if each is self._reserved else each: None for each in self._line.places}
        self._line.places[self] = None

    def leave(self) -> None:
        if self.is_in_line:
            del self._line.places[self]
            self._line.advance()

    def go_to(self, served: Served) -> None:
        self.served = served
        if not served.has_state:
            self.leave()
        elif not self.is_parsed:
            self.join()

    def glimpse(self, step: Step | None) -> None:
        """More of the upload has come."""
        self.is_stalled = False
        if step != self.step:
            self.step = step
            self._line.advance()

    def identify(self, step: Step | None) -> None:
        self.step, self.is_uploading, self.is_parsed, self.is_legible = step, False, True, True
        if step is None:
            self.leave()
        elif self.is_in_line:
            self._line.advance()

    def holds_up(self, later: "Place") -> bool:
        """For a request that has not shown its sequence."""
        if self.step is not None or self.served not in (None, later.served) or later.key in self.passed_by:
            return False
        return not self.is_uploading or (later.is_patient and not self.is_stalled)

    async def wait_for_turn(self) -> None:
        assert self.step is not None
        self.join()  # The model may have got its state since the request began.
        self.turn = asyncio.Event()
        self._line.advance()
        for _ in range(_PATIENT_MOMENTS):
            if not self.turn.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.turn.wait(), _MOMENT_SECONDS)
        if not self.turn.is_set():
            self._line.stop_waiting(self)
            await self.turn.wait()
        if why := self._disorder():
            raise ArgumentError(f"the sequence {self.step.sequence!r} has ended, since {why}; start it again")

    def _disorder(self) -> str:
        if self.key in self.passed_by:
            return "a later step arrived while this one was being sent"
        if self.key in self.behind_refusal and self.step and not self.step.is_start:
            return "the step before this one was refused"
        return ""

    def lose(self) -> None:
        """The sequence ends once the earlier steps have had their turns."""
        self.is_lost, self.is_parsed, self.is_patient = True, True, False
        if self.key is not None:
            self._line.advance()
        elif self.is_in_line:
            self._line.end_possible_sequences(self)
            self.leave()

    async def __aenter__(self) -> "Place":
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.is_in_line:
            return
        if self.key is None:
            is_unreadable = error is not None and not self.is_legible and status_of(error) not in _NEVER_ARRIVED
            (self.lose if is_unreadable else self.leave)()
        elif self.ends_sequence or (error is not None and not self._may_be_sent_again(error)):
            self.lose()
        elif error is None:
            self.key[0].sequences.note_caller(self.key[1], self.caller)
            self.leave()
        else:
            await self._refuse(self.key)

    def _may_be_sent_again(self, error: BaseException) -> bool:
        """A stream's next step may be on its way, where we cannot see it."""
        is_plain_step = self.step is not None and self.is_legible and not self.step.is_start
        has_no_effect = status_of(error) in _WITHOUT_EFFECT and not self.has_run
        return is_plain_step and has_no_effect and not self.caller.is_stream and not self._disorder()

    async def _refuse(self, key: _Key) -> None:
        """The refusal is held back for a moment. A step that comes before it is sent counts on this one."""
        self.is_parsed = True
        try:
            await asyncio.sleep(_MOMENT_SECONDS)
        except asyncio.CancelledError:
            self.lose()
            raise
        places = list(self._line.places)
        for later in places[places.index(self) + 1 :]:
            later.behind_refusal.add(key)
        self.leave()


class Line:
    """All models share it, since a gRPC call names its model only in its message."""

    def __init__(self, models: Repository) -> None:
        self._models = models
        self.places: dict[Place, None] = {}

    def advance(self) -> None:
        """Give its turn to each step that nothing holds up."""
        unparsed: list[Place] = []
        taken: set[_Key | None] = {None}
        for place in list(self.places):
            key = place.key
            is_ready = place.is_lost or (place.turn is not None and not place.turn.is_set())
            if is_ready and key and key not in taken and not any(earlier.holds_up(place) for earlier in unparsed):
                for earlier in unparsed:
                    earlier.passed_by.add(key)
                if place.is_lost:
                    key[0].sequences.end(key[1])
                    del self.places[place]
                    continue
                assert place.turn is not None
                place.turn.set()
            taken.add(key)
            if not place.is_parsed:
                unparsed.append(place)

    def stop_waiting(self, step: Place) -> None:
        for earlier in self._before(step):
            earlier.is_stalled |= earlier.holds_up(step)
        step.is_patient = False
        self.advance()

    def _before(self, place: Place) -> Iterator[Place]:
        return itertools.takewhile(lambda other: other is not place, self.places)

    def end_possible_sequences(self, refused: Place) -> None:
        """For a request that could not be read: it may have been a step of any sequence from its host."""
        for (served, id_), caller in list(self._open()):
            is_possible = refused.served in (None, served) and (served, id_) not in refused.passed_by
            if is_possible and caller.host == refused.caller.host:
                served.sequences.end(id_)
        for earlier in self._before(refused):
            is_possible = None in (refused.served, earlier.served) or refused.served is earlier.served
            earlier.ends_sequence |= is_possible and earlier.caller.host == refused.caller.host

    async def end_stream(self, stream: Caller, is_broken: bool) -> None:
        """A stream that breaks may have had more steps, so its sequences end."""
        for (served, id_), caller in list(self._open()):
            if caller is stream:
                unseen = Place(self, stream)
                unseen.go_to(served)
                unseen.identify(Step(id_, is_start=False, is_end=False))
        places = [place for place in self.places if place.caller is stream and not place.is_lost]
        try:
            # gRPC reports a break as a plain end, and cancels the call just after that.
            if places and not is_broken:
                await asyncio.sleep(_MOMENT_SECONDS)
        except asyncio.CancelledError:
            is_broken = True
            raise
        finally:
            for place in places:
                (place.lose if is_broken else place.leave)()

    def _open(self) -> Iterator[tuple[_Key, Caller]]:
        for served in self._models.served.values():
            yield from (((served, id_), caller) for id_, caller in served.sequences.callers())
