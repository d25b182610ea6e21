"""Choosing and loading the build of the kernels that this CPU runs."""

import ctypes
import functools
import os
from typing import Any, NamedTuple

import numpy as np

from callmodule._kernels import build
from callmodule.errors import CallModuleError, listed

PREFIX = "callmodule."
KERNELS = ("attention", "convolution", "depthwise", "normalization", "pooling", "product")
"""A custom call's target is the prefix and one of these."""


class Choice(NamedTuple):
    name: str = ""
    """Of the instruction set. Empty if XLA's kernels run."""
    why_not: str = ""
    build: str = ""
    """It names the set and the source."""


def runnable() -> list[str]:
    """The instruction sets that this CPU and its system allow, the fastest first."""
    has = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return [name for name in build.sets_of_this_machine() if all(map(has.get, build.INSTRUCTION_SETS[name].features))]


@functools.cache
def choice() -> Choice:
    """It holds for the life of the process, since XLA keeps a handler once it has it."""
    names, wanted = runnable(), os.environ.get("CALLMODULE_KERNELS", "")
    if wanted == "off":
        return Choice(why_not="CALLMODULE_KERNELS is off")
    if wanted and wanted not in names:
        raise CallModuleError(f"CALLMODULE_KERNELS is {wanted!r}, but here it can be: {listed([*names, 'off'])}")
    if not names:
        return Choice(why_not="ours need Linux or macOS, and a CPU with AVX2, AVX-512 or NEON")
    if not (path := build.BUILT / build.file_name(name := wanted or names[0])).exists():
        return Choice(why_not="ours are not built from this source; install callmodule with pip")
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        return Choice(why_not=f"ours cannot be loaded: {error}")
    return Choice(name, build=path.name)


@functools.cache
def load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build.BUILT / choice().build))
    library.callmodule_spin.argtypes, library.callmodule_spin.restype = [ctypes.c_int64], ctypes.c_int64
    return library


def capsule(function: Any) -> object:
    """A C function as jaxlib takes it."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))(function, None, None)


def handlers() -> dict[str, object]:
    return {PREFIX + name: capsule(getattr(load(), f"callmodule_{name}")) for name in KERNELS}
