"""A model's weights on its devices, and getting them with the prepared program: from the cache, or anew."""

import math
from collections.abc import Callable, Sequence

from callmodule._core.dtypes import Array
from callmodule._core.program import Prepared, Tuning
from callmodule._runtime.arrays import Resident
from callmodule._runtime.artifact import Artifact
from callmodule._runtime.background import Background
from callmodule._runtime.stores.store import Store
from callmodule._xla.client import Devices

_WORTH_A_THREAD = 8 << 20


class Weights:
    """The one copy that all of a model's executables share. Large ones get ready while the first shape compiles."""

    def __init__(self, fetch: Callable[[], Sequence[Array]], size: int, devices: Devices) -> None:
        self._task = Background(lambda: [Resident(array, devices) for array in fetch()], now=size < _WORTH_A_THREAD)

    def resident(self) -> list[Resident]:
        """This waits until they are ready."""
        return self._task.result()


def prepare(artifact: Artifact, devices: Devices, store: Store, tuning: Tuning) -> tuple[Prepared, Weights]:
    if (stored := store.find_program()) is None:
        prepared, compute, size = _prepare_anew(artifact, devices, store, tuning)
        return prepared, Weights(compute, size, devices)
    artifact.forget_export()

    def restore() -> Sequence[Array]:
        if (arrays := store.find_weights(stored.weights)) is not None:
            return arrays
        _, compute, _ = _prepare_anew(artifact, devices, store, tuning)
        return compute()

    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in stored.weights.types)
    return stored.prepared, Weights(restore, size, devices)


def _prepare_anew(
    artifact: Artifact, devices: Devices, store: Store, tuning: Tuning
) -> tuple[Prepared, Callable[[], Sequence[Array]], int]:
    """The prepared program, a function that computes its weights and saves both, and about how large they are."""
    from callmodule._runtime import compiling

    with artifact.named_in_errors():
        prepared, lifted = compiling.prepare(artifact.read, devices, tuning)

    def compute() -> Sequence[Array]:
        with artifact.named_in_errors():
            weights = compiling.compute_weights(lifted, devices, tuning)
        store.save_program(prepared, weights)
        compiling.give_back_memory()
        return weights

    return prepared, compute, sum(array.nbytes for array in lifted.constants)
