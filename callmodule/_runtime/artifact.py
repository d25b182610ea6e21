"""A model's source, with the options that it is read with."""

import contextlib
from collections.abc import Iterator

from callmodule._core.program import Export, ReadOptions
from callmodule._formats.source import Source
from callmodule._runtime.stores import store
from callmodule._runtime.stores.disk_cache import DiskCache
from callmodule.errors import CallModuleError


class Artifact:
    def __init__(self, source: Source, options: ReadOptions, disk: DiskCache) -> None:
        self.source, self.options, self.disk = source, options, disk
        self.key = [source.digest, options]
        self._just_read: Export | None = None
        if (description := store.find_description(disk, self.key)) is None:
            self._just_read = self.read()
            description = self._just_read.description
            store.save_description(disk, self.key, description)
        self.description = description

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except CallModuleError as error:
            if self.source.name is None or hasattr(error, "filename"):
                raise
            named = CallModuleError(f"{self.source.name}: {error}")
            vars(named)["filename"] = self.source.name
            raise named from None

    def read(self) -> Export:
        """The export is not kept, since it holds a second copy of the weights."""
        from callmodule._formats import readers

        export, self._just_read = self._just_read, None
        with self.named_in_errors():
            return export or readers.read(self.source, self.options)

    def forget_export(self) -> None:
        """For when the cache had everything but the description, so that nobody will ask for the export."""
        self._just_read = None

    def gradient(self) -> "Artifact":
        return Artifact(self.source, self.options._replace(gradient_order=self.options.gradient_order + 1), self.disk)
