"""The state of sequences: outputs that stay on the device, and come back as inputs."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from callmodule._core import signature
from callmodule._core.signature import Spec
from callmodule._runtime.runner import Runner
from callmodule._server.messages import Step
from callmodule.errors import ArgumentError, CallModuleError, listed


class States:
    def __init__(self, runner: Runner, pairs: Mapping[str, str]) -> None:
        self._runner = runner
        self.fed_back: dict[Spec, int] = {}
        """For an input, the position of its output."""
        self._kept: dict[int | str, dict[str, Any]] = {}
        for input_name, output_name in pairs.items():
            inputs, outputs = _under(runner.inputs, input_name, "input"), _under(runner.outputs, output_name, "output")
            if inputs.keys() != outputs.keys():
                raise CallModuleError(f"the state {output_name} has another structure than {input_name}")
            for rest, position in outputs.items():
                self._add(runner.inputs[inputs[rest]], position)

    def _add(self, spec: Spec, position: int) -> None:
        output = self._runner.outputs[position]
        shape, given = spec.shape or (), output.shape or ()
        is_unlike = any(type(a) is type(b) is int and a != b for a, b in zip(shape, given, strict=False))
        if is_unlike or len(shape) != len(given) or spec.dtype != output.dtype:
            raise CallModuleError(f"the state {output} cannot be fed back to {spec}")
        if spec in self.fed_back:
            raise CallModuleError(f"the setting state names {spec.name} twice")
        self.fed_back[spec] = position

    def pairs(self) -> list[tuple[int, int]]:
        """The position of each input among all the flat ones, and that of its output."""
        return [(self._runner.signature.inputs.index(spec), output) for spec, output in self.fed_back.items()]

    def around(self, given: Mapping[str, Any], step: Step) -> dict[str, Any]:
        """The request's inputs with the sequence's state. What the request gives comes first."""
        if not step.is_start:
            if step.sequence not in self._kept:
                raise ArgumentError("the sequence has ended")
            found = {**self._kept[step.sequence], **given}
            for spec in self.fed_back:
                spec.check_shape(found[spec.name].shape)
            return found
        found = {**self._runner.defaults, **given}
        specs = [spec for spec in self._runner.inputs if spec.name in found]
        sizes = self._runner.known_sizes()
        with contextlib.suppress(CallModuleError):
            sizes |= signature.solve(specs, [found[spec.name].shape for spec in specs])
        return found | {spec.name: _zeros(spec, sizes) for spec in self.fed_back if spec.name not in found}

    def keep(self, step: Step, results: Sequence[Any]) -> None:
        """The server says when to forget it."""
        self._kept[step.sequence] = {spec.name: results[position] for spec, position in self.fed_back.items()}

    def forget(self, sequence: int | str) -> None:
        self._kept.pop(sequence, None)


def _under(specs: Sequence[Spec], key: str, side: str) -> dict[str, int]:
    """The positions of the tensor `key`, or of those in that subtree, by the rest of their names."""
    found = {s.name.removeprefix(key): at for at, s in enumerate(specs) if f"{s.name}.".startswith(f"{key}.")}
    if not found:
        raise CallModuleError(
            f"the setting state names no {side}: {key!r}; the model has: {listed(s.name for s in specs)}"
        )
    return found


def _zeros(spec: Spec, sizes: Mapping[str, int]) -> Any:
    try:
        # Nothing is allocated until the shapes have been checked.
        return np.broadcast_to(np.zeros((), spec.dtype), spec.shape_for(sizes))
    except (ArgumentError, ValueError):
        raise ArgumentError(
            f"the first request of a sequence must give {spec}, since no other input tells its size"
        ) from None
