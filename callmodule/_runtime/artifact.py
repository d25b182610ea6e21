"""A model's source, with the options that it is read with and the inputs that are baked into it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping

from callmodule._core.program import Description, Export, ReadOptions
from callmodule._core.weights import Weight
from callmodule._formats.bundles.manifest import Target
from callmodule._formats.source import Source
from callmodule._runtime.stores.disk_cache import DiskCache
from callmodule._runtime.stores.weight_store import WeightStore
from callmodule.errors import CallModuleError, FileError


class Artifact:
    def __init__(self, source: Source, options: ReadOptions, disk: DiskCache) -> None:
        self.source, self.options, self.disk = source, options, disk
        self.key = [source.digest, options]
        self.weights = WeightStore(disk, bundle := source.bundle)
        self.baked: Mapping[int, Weight] = bundle.weights(bundle.manifest.baked) if bundle else {}
        """By their positions among the export's flat inputs."""
        self.bound: Mapping[str, Weight] = bundle.weights(bundle.manifest.bound) if bundle else {}
        """The other inputs that a bundle was saved with, by name."""
        self.targets: tuple[Target, ...] = bundle.manifest.targets if bundle and not options.gradient_order else ()
        self._just_read: list[Export] = []
        with self.named_in_errors():
            self.as_exported = bundle.description(options) if bundle else self._describe()
        self.description = self.as_exported.without(self.baked)

    def _describe(self) -> Description:
        """The one entry of the cache that does not depend on a device. It tells which devices the model can use."""
        description: Description | None = self.disk.get("program", self.key)
        if description is None:
            self._just_read.append(self.read())
            description = self._just_read[0].description
            self.disk.put("program", self.key, description)
        return description

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except CallModuleError as error:
            if self.source.name is None or isinstance(error, FileError):
                raise
            raise FileError(f"{self.source.name}: {error}") from None

    def read(self) -> Export:
        """The export is not kept, since it holds a second copy of the weights."""
        from callmodule._formats import readers

        with self.named_in_errors():
            export = self._just_read.pop() if self._just_read else readers.read(self.source, self.options)
        return export._replace(baked=self.baked)

    def forget_export(self) -> None:
        """For when the cache had everything but the description, so that nobody will ask for the export."""
        self._just_read.clear()

    def baking(self, weights: Mapping[str, Weight]) -> "Artifact":
        """With these inputs baked too. A bundle's executables are not for the program that this gives."""
        specs, other = self.as_exported.signature.inputs, copy.copy(self)
        other.baked = {**self.baked, **{at: weights[s.name] for at, s in enumerate(specs) if s.name in weights}}
        other.description, other.targets = self.as_exported.without(other.baked), ()
        return other

    def gradient(self) -> "Artifact":
        other = Artifact(self.source, self.options._replace(gradient_order=self.options.gradient_order + 1), self.disk)
        other.baked, other.description = self.baked, other.as_exported.without(self.baked)
        return other
