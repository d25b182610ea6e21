"""A program on its devices: the weights, and an executable for each set of shapes."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from callmodule import dtypes, signature
from callmodule._xla import client
from callmodule._xla.client import Devices
from callmodule.errors import ArgumentError, NotCompiledError
from callmodule.program import Verdict
from callmodule.runtime import background, kernels
from callmodule.runtime.artifact import Artifact
from callmodule.runtime.background import Background
from callmodule.runtime.executable import Executable, Parameter
from callmodule.runtime.memory_cache import MemoryCache
from callmodule.signature import ArrayType, Shape, describe


class Stats(NamedTuple):
    """How often a model's calls and warm-ups found their executable in each place."""

    compiles: int
    disk_hits: int
    memory_hits: int
    executables: int
    """How many are in memory now."""


class Request(NamedTuple):
    """What an executable is compiled for. Positions count all the flat inputs."""

    shapes: tuple[Shape, ...]
    sizes: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """The position and the elements of each input whose value decides a shape."""
    donated: tuple[int, ...] = ()


class Engine:
    def __init__(self, artifact: Artifact, devices: Devices, max_executables: int) -> None:
        self.artifact, self.devices, self.max_executables = artifact, devices, max_executables
        self.description = artifact.description
        self.prepared, self._weights = artifact.prepared(devices)
        with artifact.named_in_errors():
            kernels.require(self.prepared.kernels, devices, self.description.origin)
        self.size_inputs = [self.description.signature.kept[index] for index in self.prepared.size_inputs]
        self.memory = MemoryCache(max_executables)
        self._key = [artifact.key, devices.fingerprint()]
        self._compiles = self._disk_hits = 0

    @property
    def stats(self) -> Stats:
        return Stats(self._compiles, self._disk_hits, self.memory.hits, len(self.memory))

    def request(self, arguments: Sequence[Any], donated: tuple[int, ...] = ()) -> Request:
        """Each flat argument is an array, or just a shape unless its value decides shapes."""
        sizes = []
        for position in self.size_inputs:
            if isinstance(arguments[position], tuple):
                name = self.description.signature.inputs[position].name
                raise ArgumentError(f"the value of {name} decides shapes, so an example array must be given for it")
            sizes.append((position, tuple(np.asarray(arguments[position]).reshape(-1).tolist())))
        return Request(tuple(map(signature.shape_of, arguments)), tuple(sizes), donated)

    def compile_all(self, requests: Iterable[Request], pin: bool) -> None:
        """In parallel. With `pin`, the executables stay in memory for as long as the engine lives."""
        unique = list(dict.fromkeys(requests))
        if len(unique) > self.max_executables:
            raise ArgumentError(
                f"{len(unique)} sets of shapes would not stay in memory; load the model with a larger "
                f"max_executables than {self.max_executables}"
            )
        if pin:
            self.memory.pin(unique)
        background.for_each(self.executable, unique)

    def row_verdicts(self) -> dict[str, Verdict]:
        """For each dimension variable, whether its rows are proved independent."""
        if entry := self.artifact.disk.get("rows", self._key):
            return {name: Verdict(obstacle, tuple(axes)) for name, (obstacle, axes) in entry.header.items()}
        from callmodule import pipeline

        verdicts = pipeline.row_verdicts(self.prepared, self.description)
        self.artifact.disk.put("rows", self._key, verdicts)
        return verdicts

    def result_shapes(self, request: Request) -> list[Shape]:
        """The shapes of the results, from refinement alone."""
        from callmodule import pipeline

        return pipeline.result_shapes(self.prepared, self._types(request), self._frozen(request))

    def _types(self, request: Request) -> list[ArrayType]:
        inputs = self.description.signature.inputs
        return [(request.shapes[at], inputs[at].dtype) for at in self.description.signature.kept]

    def executable(self, request: Request, may_compile: bool = True) -> Executable:
        with self.using(request, may_compile) as executable:
            return executable

    @contextlib.contextmanager
    def using(self, request: Request, may_compile: bool) -> Iterator[Executable]:
        """The executable. If it is new, it is written to the disk cache while the block runs."""
        client.refuse_after_fork()
        saving: list[Background[None]] = []
        try:
            yield self.memory.get(
                request, lambda: self._restore(request) or self._compile(request, may_compile, saving)
            )
        finally:
            for task in saving:
                task.result()

    def check(self, request: Request) -> None:
        """Refuse shapes that break a constraint, in the module's own words if it has them. This compiles nothing."""
        from callmodule import pipeline

        pipeline.check_shapes(self.prepared, self.description, request.shapes, self._frozen(request))

    def _frozen(self, request: Request) -> dict[int, Any]:
        kept = self.description.signature.kept
        return {kept.index(at): np.reshape(values, request.shapes[at]) for at, values in request.sizes}

    def _restore(self, request: Request) -> Executable | None:
        entry = self.artifact.disk.get("executable", [self._key, request])
        if entry is None:
            return None
        data = entry.blobs[0].tobytes()
        try:
            loaded = self.devices.deserialize(data, shardy=self.prepared.uses_shardy)
        except client.Failure:
            return None
        self._disk_hits += 1
        results = [(tuple(shape), dtypes.from_name(name)) for shape, name in entry.header]
        return self._assemble(request, loaded, results, len(data))

    def _compile(self, request: Request, may_compile: bool, saving: list[Background[None]]) -> Executable:
        from callmodule.runtime import preparing

        self.check(request)
        types, kept = self._types(request), self.description.signature.kept
        if not may_compile:
            shown = ", ".join(describe(*type_) for type_ in types[-8:])
            raise NotCompiledError(f"the model has not been compiled for ({shown}); warm it up for these shapes first")
        donate = [index for index, at in enumerate(kept) if at in request.donated]
        loaded, results = preparing.compile_for(self.prepared, self.devices, types, self._frozen(request), donate)
        self._compiles += 1
        executable = self._assemble(request, loaded, results, 0)

        def save() -> None:
            # Some executables cannot be saved, which costs only speed.
            with contextlib.suppress(client.Failure):
                data = self.devices.serialize(loaded)
                executable.size = len(data)
                header = [(shape, dtype.name) for shape, dtype in results]
                self.artifact.disk.put("executable", [self._key, request], header, [data])
            preparing.give_back_memory()

        saving.append(Background(save))
        return executable

    def _assemble(self, request: Request, loaded: Any, results: list[ArrayType], size: int) -> Executable:
        inputs = self.description.signature.inputs
        passed = [at for at in self.description.signature.kept if at not in self.size_inputs]
        parameters = [Parameter(at, (request.shapes[at], inputs[at].dtype), at in request.donated) for at in passed]
        return Executable(self.devices, loaded, parameters, self._weights.result(), results, size, request.shapes)
