"""What a bundle and the disk cache hold for a model, and under which keys."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from callmodule._core.log import log
from callmodule._core.program import Masking, Prepared, Request, Tuning
from callmodule._core.weights import Weight
from callmodule._formats import records
from callmodule._formats.records import StoredExecutable, StoredProgram
from callmodule._runtime import kernels
from callmodule._runtime.artifact import Artifact
from callmodule._runtime.stores import shipped
from callmodule._runtime.stores.memory_cache import Family
from callmodule._xla.client import Devices


class Store:
    """The entries of one artifact on one kind of device. Each `find` gives None for a miss."""

    def __init__(self, artifact: Artifact, devices: Devices, tuning: Tuning, family: Family) -> None:
        self._artifact, self._disk, self._family = artifact, artifact.disk, family
        self._place = [artifact.key, tuning, devices.fingerprint(), kernels.own_build(devices, tuning)]
        self._cores = devices.cores
        self._key = [*self._place, [(at, weight.name) for at, weight in sorted(artifact.baked.items())]]
        self.target = shipped.fitting(artifact, devices, tuning)
        """The bundle's part for this machine."""
        self.shipped = {code.request: code for code in self.target.executables} if self.target else {}
        self.warmed: dict[Request, StoredExecutable] = {}
        """What a warm-up compiled. The code outlasts its executable, so that `save` has it and no call compiles it."""

    def _unpacked(self, record: np.ndarray) -> Any:
        assert self._artifact.source.bundle is not None
        return records.loads(self._artifact.source.bundle.bytes_of(record))

    @functools.cached_property
    def _shipped_program(self) -> tuple[Prepared, Masking] | None:
        return self.target and self._unpacked(self.target.record)

    def find_program(self) -> StoredProgram | None:
        if self.target and self._shipped_program:
            return StoredProgram(self._shipped_program[0], self.target.weights)
        found: StoredProgram | None = self._disk.get("prepared", self._key)
        return found

    def save_program(self, prepared: Prepared, weights: Sequence[Weight]) -> None:
        self._artifact.weights.save_small(weights)
        self._disk.put("prepared", self._key, StoredProgram(prepared, tuple(each.name for each in weights)))

    def find_masking(self, empty: tuple[str, ...]) -> Masking | None:
        if self._shipped_program and not empty:
            return self._shipped_program[1]
        found: Masking | None = self._disk.get("masking", [self._key, empty])
        return found

    def save_masking(self, empty: tuple[str, ...], masking: Masking) -> None:
        self._disk.put("masking", [self._key, empty], masking)

    def find_shipped(self, request: Request) -> StoredExecutable | None:
        return self._unpacked(self.shipped[request].record) if request in self.shipped else None

    def find_executables(self, prepared: Prepared, request: Request) -> Iterator[StoredExecutable]:
        """Best first."""
        if (stored := self.find_shipped(request)) is not None:
            yield stored
            log.warning("the bundle's executable for the shapes %s cannot be loaded", request.shapes)
            self.shipped = {other: code for other, code in self.shipped.items() if other != request}
        if request in self.warmed:
            yield self.warmed[request]
        key = self._executable_key(prepared, request)
        if (stored := self._family.recent.get(repr(key)) or self._disk.get("executable", key)) is not None:
            yield stored

    def save_executable(self, prepared: Prepared, request: Request, stored: StoredExecutable) -> None:
        key = self._executable_key(prepared, request)
        if self._artifact.baked and self._disk.folder is None:
            self._family.remember(repr(key), stored)
        self._disk.put("executable", key, stored)

    def _executable_key(self, prepared: Prepared, request: Request) -> Any:
        """Lifted weights are arguments, so other values for them can use the same code."""
        module = xxhash.xxh3_128_hexdigest(prepared.module)
        return [self._place, self._cores, sorted(self._artifact.baked), module, request]
