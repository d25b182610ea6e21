"""Load, rewrite and run serialized StableHLO on jaxlib alone."""

import importlib
from typing import TYPE_CHECKING, Any

from callmodule._core.version import __version__
from callmodule.errors import CallModuleError

if TYPE_CHECKING:
    from callmodule._api.compare import compare
    from callmodule._api.exporting import from_torch
    from callmodule._api.generator import Generator
    from callmodule._api.loading import load, register_kernel, to_device
    from callmodule._api.locating import locate
    from callmodule._api.model import Model
    from callmodule._api.program import Program
    from callmodule._api.xla_call_module import call_module
    from callmodule._core.program import Cluster
    from callmodule._runtime.arrays import DeviceArray

__all__ = [
    "CallModuleError",
    "Cluster",
    "DeviceArray",
    "Generator",
    "Model",
    "Program",
    "__version__",
    "call_module",
    "compare",
    "from_torch",
    "load",
    "locate",
    "register_kernel",
    "to_device",
]

# Each name is imported at its first use, so that `--help` and the pytest plugin do not wait for jaxlib.
_HOMES = {
    "Cluster": "_core.program",
    "DeviceArray": "_runtime.arrays",
    "Generator": "_api.generator",
    "Model": "_api.model",
    "Program": "_api.program",
    "call_module": "_api.xla_call_module",
    "compare": "_api.compare",
    "from_torch": "_api.exporting",
    "load": "_api.loading",
    "locate": "_api.locating",
    "register_kernel": "_api.loading",
    "to_device": "_api.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'callmodule' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"callmodule.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
