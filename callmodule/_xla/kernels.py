"""The kernels behind custom calls: jaxlib's own, registered when a model needs them, and users'."""

import importlib.util
import re
import threading
from collections.abc import Iterable
from typing import Any

from jaxlib import _jax, xla_client

from callmodule.errors import CallModuleError, gist

# Each of jaxlib's CPU libraries, by how its kernels' names start.
_LIBRARIES = {"_lapack": ("lapack_", "tridiagonal_"), "_math": ("cpu_",), "_sparse": ("cpu_",)}
_lock = threading.Lock()
_loaded: set[str] = set()


def load_cpu_kernels(targets: Iterable[str]) -> set[str]:
    """Make ready those of `targets` that jaxlib has, and give the ones that nobody has registered."""
    targets = set(targets)
    if not targets:
        return targets
    with _lock:
        for name, prefixes in _LIBRARIES.items():
            if name not in _loaded and any(target.startswith(prefixes) for target in targets):
                _load(name)
                _loaded.add(name)
    return targets - set(_jax.custom_call_targets("cpu"))


def _load(name: str) -> None:
    if importlib.util.find_spec(f"jaxlib.cpu.{name}") is None:
        return
    library = importlib.import_module(f"jaxlib.cpu.{name}")
    present = _jax.custom_call_targets("cpu")
    for target, handler in library.registrations().items():
        if target not in present:
            _jax.register_custom_call_target(target, handler, "cpu", api_version=1)
    # A LAPACK kernel that is registered but not initialised crashes the process.
    if hasattr(library, "initialize"):
        library.initialize()


def is_missing(error: Exception) -> bool:
    """Whether a compile failed for want of a kernel."""
    return bool(re.search(r"No (FFI handler )?registered|not registered|NOT_FOUND", str(error)))


def register(name: str, handler: Any, platform: str) -> None:
    try:
        if platform == "cpu":
            _jax.register_custom_call_target(name, handler, "cpu", api_version=1)
        else:
            xla_client.register_custom_call_target(name, handler, platform.upper(), api_version=1)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CallModuleError(f"cannot register the kernel {name}: {gist(error)}") from error
