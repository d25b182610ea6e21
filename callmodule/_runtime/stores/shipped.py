"""Which of a bundle's executables may run here, and why the others may not."""

from collections.abc import Mapping, Sequence

from callmodule._core.program import Tuning
from callmodule._core.version import __version__
from callmodule._formats.bundles.manifest import Target
from callmodule._runtime import kernels
from callmodule._runtime.artifact import Artifact
from callmodule._runtime.stores.disk_cache import CODE
from callmodule._xla.client import Devices
from callmodule.errors import listed


def conditions(artifact: Artifact, devices: Devices, tuning: Tuning) -> dict[str, str]:
    """A target fits only if all of its own are the same. The most telling ones come first."""
    return devices.fingerprint() | {
        "callmodule": f"{__version__} ({(CODE or 'unknown')[:16]})",
        "kernels": kernels.own_build(devices, tuning),
        "precision": tuning.precision or "float32",
        "strict_numerics": str(tuning.strict_numerics),
        "disabled_checks": ", ".join(artifact.description.convention.disabled_checks),
    }


def fitting(artifact: Artifact, devices: Devices, tuning: Tuning) -> Target | None:
    here = conditions(artifact, devices, tuning) if artifact.targets and not tuning.keeps_sources else None
    return next((target for target in artifact.targets if target.conditions == here), None)


def misfit(targets: Sequence[Target], here: Mapping[str, str]) -> str:
    """What keeps the nearest target from fitting. Empty if it fits, or if there is none."""
    nearest = min(
        (_differences(target.conditions, here) for target in targets),
        key=lambda found: ("platform" in found, len(found)),
        default={},
    )
    return nearest.get("platform") or "; ".join(nearest.values())


def _differences(theirs: Mapping[str, str], here: Mapping[str, str]) -> dict[str, str]:
    pairs = {name: (theirs.get(name, ""), here.get(name, "")) for name in {**here, **theirs}}
    return {name: _difference(name, *pair) for name, pair in pairs.items() if pair[0] != pair[1]}


def _difference(name: str, theirs: str, ours: str) -> str:
    if name == "XLA_FLAGS":
        return "they were compiled with other XLA_FLAGS, or other defaults for them"
    if name != "processor":
        return f"they are for {name} {theirs or 'none'}, and here it is {ours or 'none'}"
    if lacking := sorted(set(theirs.split()) - set(ours.split())):
        return f"they are for a processor with {listed(lacking, most=5)}, which this one lacks"
    return f"they are for a processor without {listed(sorted(set(ours.split()) - set(theirs.split())), most=5)}"
