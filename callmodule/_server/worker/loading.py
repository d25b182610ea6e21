"""Loading a model as its settings say, and warming it up."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from typing import Any

from callmodule._api import loading
from callmodule._core import samples, signature
from callmodule._runtime.compiles import Limit
from callmodule._runtime.dispatch import choosing
from callmodule._runtime.dispatch.merging import Merger
from callmodule._runtime.runner import Runner
from callmodule._server.messages import Load
from callmodule._server.settings import ModelSettings
from callmodule.errors import NO_VOUCH, ArgumentError, CallModuleError, listed


def load(asked: Load) -> Runner:
    settings, weights = asked.settings, None
    if settings.weights:
        from callmodule._runtime.checkpoints import Files

        weights = Files(settings.weights)
    # Each worker has a CPU client of its own, so the index only tells them apart.
    device = asked.device and re.sub(r"(?i)^cpu:[0-9]+$", "cpu", asked.device)
    options = {"device": device, "weights": weights, "compile_on_call": settings.max_compiles > 0}
    loaded = loading.load_runner(asked.path, **settings.load, **options)
    if loaded.engine.misfit and not settings.max_compiles:
        raise CallModuleError(f"{loaded.engine.misfit}; and with --max-compiles 0 it is not compiled again")
    if "padding" in settings.own:
        warnings.warn(f"the setting padding is not used. {NO_VOUCH}", stacklevel=1)
    loaded.engine.family.limit = Limit(
        settings.max_compiles, f"the limit is {settings.max_compiles} compiles in a minute"
    )
    # The settings come before a bundle's, and every other dimension is padded automatically.
    masking, own = loaded.engine.masking(), _for(loaded, settings.buckets)
    return loaded.with_mode(
        buckets={**choosing.choose(masking, "auto"), **loaded.mode.buckets, **choosing.choose(masking, own)}
    )


def unknown_names(loaded: Runner, settings: ModelSettings) -> frozenset[tuple[str, str]]:
    """The command's options are shared by all the models. In a model's own file, such a name is refused."""
    dimensions = signature.dimensions(loaded.signature.inputs)
    unknown = {("warmup", name) for sizes in settings.warmup for name in sizes if name not in dimensions}
    unknown |= {("buckets", name) for name in settings.buckets if name not in dimensions}
    for setting, name in sorted(unknown):
        if setting in settings.own:
            raise CallModuleError(
                f"the setting {setting} names no dimension: {name!r}; the model has: {listed(dimensions)}"
            )
    return frozenset(unknown)


def warm_up(runner: Runner, merger: Merger, asked: Load) -> None:
    engine, settings, buckets = runner.engine, asked.settings, runner.dispatcher.planner.buckets
    # A request must not wait for a disk.
    shipped = [request for request in engine.store.shipped if not request.donated]
    engine.memory.pin(shipped)
    engine.warm_up(shipped)
    if engine.prepared.size_inputs:
        return
    space = samples.SizeSpace(runner.inputs, engine.constraints, runner.known_sizes())
    explicit: list[dict[str, int]] = [{}]
    for name, sizes in buckets.items():
        explicit = [others | {name: size} for others in explicit for size in sizes] or explicit
    named = [_for(runner, sizes) for sizes in settings.warmup]
    wanted = [space.nearest(sizes) | sizes for sizes in named if sizes]
    if shipped and not wanted and buckets.keys().isdisjoint(settings.buckets):
        return
    if wanted:
        runner.warm_up(wanted, {})
    # The smallest shapes are a guess, which matters only if nothing else has shown that the model runs.
    with contextlib.suppress(*[ArgumentError] * bool(wanted)):
        runner.warm_up(list(map(space.nearest, explicit)), {})
    merger.warm_up([request for request, _ in engine.memory.items()])
    # A restart only loads the shapes in use. A new version compiles them, and they need not fit it.
    for built in asked.in_use:
        with contextlib.suppress(CallModuleError):
            if asked.is_restart:
                engine.executable(built.request, Limit(0))
            else:
                runner.warm_up([built.shapes], {})
    merger.warm_up([built.request for built in asked.in_use if built.request.stacked and not asked.is_restart])


def _for(runner: Runner, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values for the dimensions that the model has."""
    return {name: value for name, value in values.items() if name in signature.dimensions(runner.signature.inputs)}
