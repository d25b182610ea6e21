"""One served name: which of its versions answer, as its folder changes."""

import asyncio
import itertools
import logging
import os
import time
from pathlib import Path

from callmodule._formats.layouts import SAVED_MODEL
from callmodule._server import logs
from callmodule._server.admission import Queue
from callmodule._server.inference import Inference
from callmodule._server.messages import Answer
from callmodule._server.metrics import Metrics
from callmodule._server.models import config, files
from callmodule._server.models.files import Candidate
from callmodule._server.models.sequences import Sequences
from callmodule._server.models.version import Version
from callmodule._server.models.worker_process import LoadFailure
from callmodule._server.refusals import Refusal
from callmodule._server.settings import ModelSettings

_TRIES = 3
"""For a load that fails by an accident."""


class Served:
    """Its newest version answers, and the one before stays for the clients that ask for it by number."""

    def __init__(self, name: str, path: Path, settings: ModelSettings, metrics: Metrics) -> None:
        self.name, self.path = name, path
        self.queue, self.sequences = Queue(), Sequences()
        self.texts = 0
        """How many are being generated, or wait for a slot."""
        self.versions: list[Version] = []
        """Newest first."""
        self.loading: set[str | None] = set()
        self.failures: dict[str | None, tuple[Candidate, LoadFailure]] = {}
        """A version that has failed is tried again only when its files change."""
        self.is_empty = False
        self._settings, self._metrics = settings, metrics
        self._unused_files: set[Path] = set()

    def version(self, number: str | None) -> Version:
        if not self.versions:
            has_failed = (self.failures or self.is_empty) and not self.loading
            raise Refusal(503, f"the model {self.name} {'could not be loaded' if has_failed else 'is not ready yet'}")
        for version in self.versions:
            if number in (None, version.shown_number):
                return version
        raise Refusal(404, f"version {number!r:.40} of the model {self.name} is not being served")

    def settings_for(self, number: str | None) -> ModelSettings:
        """Of the version that a request names, before it is known whether the request belongs to a sequence."""
        for version in itertools.chain(self.versions, self.sequences.versions()) if number else ():
            if version.shown_number == number:
                return version.settings
        return self.version(number).settings

    @property
    def has_state(self) -> bool:
        return bool(self.sequences) or any(version.settings.state for version in self.versions)

    def is_ready(self, number: str | None = None) -> bool:
        return bool(self.versions) and self.version(number).is_up

    def problems(self) -> dict[str | None, str]:
        if self.is_empty and not self.versions:
            return {None: f"{self.path} has no numbered version and no {SAVED_MODEL}"}
        return {number: str(error) for number, (_, error) in self.failures.items()}

    def resident_bytes(self) -> int:
        return sum(worker.resident_bytes() for version in self.versions for worker in version.workers)

    async def infer(self, number: str | None, inference: Inference) -> tuple[Version, Answer]:
        """The version that answered, and its answer."""
        step = inference.step
        if step is not None and step.is_start:
            self.sequences.end(step.sequence)
        version = (step and self.sequences.version_of(step.sequence)) or self.version(number)
        if step is not None and version.settings.state:
            return await self.sequences.infer(version, number, inference, step)
        return version, await version.infer(inference)

    async def refresh(self) -> None:
        """Serve the highest version that loads."""
        candidates = await asyncio.to_thread(self._candidates)
        was_empty, self.is_empty = self.is_empty, not candidates
        if self.is_empty and not was_empty and not self.versions:
            logs.warning(self.problems()[None], model=self.name)
        self.failures = {n: failure for n, failure in self.failures.items() if n in [c.number for c in candidates]}
        self._replace([*self.versions[:1], *filter(_is_usable, self.versions[1:])])
        for candidate in candidates:
            if await self._serves(candidate):
                await self._refresh_previous(candidates)
                return
            if candidate.has_bad_settings:
                break
        self._replace(list(filter(_is_usable, self.versions)))

    async def _serves(self, candidate: Candidate) -> bool:
        """Whether the candidate's number is the one that answers now."""
        held = next((version for version in self.versions if version.number == candidate.number), None)
        if held and not held.is_stale and (candidate.number is None or held.source.watched == candidate.watched):
            self._take_over(held)
            return True
        if version := await self._load(candidate):
            self._take_over(version)
            return True
        # Its files have broken, but its copy in memory is still better than an older version.
        if held and _is_usable(held):
            self._take_over(held)
            return True
        return False

    async def _refresh_previous(self, candidates: list[Candidate]) -> None:
        watched = {version.number: version.source.watched for version in self.versions[1:]}
        for candidate in candidates:
            has_changed = watched.get(candidate.number, candidate.watched) != candidate.watched
            if has_changed and not candidate.has_bad_settings and (version := await self._load(candidate)):
                self._replace([self.versions[0], version])

    def _candidates(self) -> list[Candidate]:
        for path in set(files.unused_settings(self.path)) - self._unused_files:
            self._unused_files.add(path)
            message = f"{self.name}: {os.path.relpath(path, self.path)} is not used"
            logs.warning(f"{message}; settings go in {self.path / config.NAME}", model=self.name)
        is_plain = self.versions[0].number is None if self.versions else files.is_plain(self.path)
        return [files.plain(self.path, self._settings)] if is_plain else files.numbered(self.path, self._settings)

    async def _load(self, candidate: Candidate) -> Version | None:
        if (known := self.failures.get(candidate.number)) and not known[0].differs_from(candidate):
            return None
        self.failures.pop(candidate.number, None)
        self.loading.add(candidate.number)
        try:
            return await self._started(candidate)
        except LoadFailure as error:
            self.failures[candidate.number] = candidate, error
            self._metrics.load_failures.labels(self.name).inc()
            title = f"version {candidate.number} of {self.name}" if candidate.number else self.name
            is_held = any(version.number == candidate.number for version in self.versions)
            message = f"{title} cannot be {'loaded again' if is_held else 'served'}: {error}"
            logs.event("load_failure", message, logging.ERROR, model=self.name, version=candidate.number)
            return None
        finally:
            self.loading.discard(candidate.number)

    async def _started(self, candidate: Candidate, tries: int = _TRIES) -> Version:
        if candidate.problem:
            raise LoadFailure(candidate.problem)
        version, start = Version(self.name, candidate, self._metrics), time.monotonic()
        try:
            # What the serving version has compiled is what the traffic needs.
            await version.start(list(self.versions[0].in_use.values()) if self.versions else [])
        except LoadFailure as error:
            if not error.may_pass or tries == 1:
                raise
            logs.event("failure", f"{version.title} is tried again: {error}", logging.ERROR, model=self.name)
            return await self._started(candidate, tries - 1)
        devices, seconds = ", ".join(str(worker.device) for worker in version.workers), time.monotonic() - start
        own = f", with the settings of {candidate.settings.files[0]}" if candidate.settings.files else ""
        message = f"{version.title} is ready on {devices}, after {seconds:.2f} s{own}"
        logs.event("load", message, model=self.name, version=version.number, seconds=round(seconds, 3))
        return version

    def _take_over(self, version: Version) -> None:
        if version in self.versions[1:]:
            logs.event("load", f"{version.title} answers again", model=self.name, version=version.number)
        older = [old for old in self.versions if int(old.number or 0) < int(version.number or 0)]
        self._replace([version, *older[:1]])

    def _replace(self, versions: list[Version]) -> None:
        before, self.versions = self.versions, versions
        for version in before:
            if version not in versions:
                logs.event("unload", f"{version.title} is unloaded", model=self.name, version=version.number)
                version.retire()

    def close(self) -> None:
        self.sequences.end_all()
        self._replace([])


def _is_usable(version: Version) -> bool:
    return version.is_up or not version.is_stale
