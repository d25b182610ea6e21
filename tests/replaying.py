"""Running a model's kernel calls on another build of the kernels, in a child process: tests/kernels/replay.cc."""

import contextlib
import ctypes
import functools
import math
import subprocess
import threading
from ctypes import POINTER, c_int, c_int64, c_void_p
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from callmodule._compiler.kernels import calls
from callmodule._kernels import build, library
from callmodule._xla import kernels

_PREFIX = "replayed."
_BYTES = {1: 1, 2: 1, 6: 1, 10: 2, 16: 2}
"""Of XLA's types that are not four bytes wide."""


def _record(**fields):
    return type("Record", (ctypes.Structure,), {"_fields_": list(fields.items())})


_HEADER = {"size": c_int64, "extension": c_void_p}
_Buffer = _record(**_HEADER, type=c_int, data=c_void_p, rank=c_int64, sizes=POINTER(c_int64))
_Buffers = _record(**_HEADER, count=c_int64, kinds=c_void_p, items=POINTER(POINTER(_Buffer)))
_Name, _Array = _record(text=c_void_p, length=c_int64), _record(type=c_int, count=c_int64, data=POINTER(c_int64))
_Attributes = _record(
    **_HEADER, count=c_int64, kinds=c_void_p, names=POINTER(POINTER(_Name)), items=POINTER(POINTER(_Array))
)
_Frame = _record(
    **_HEADER, api=c_void_p, context=c_void_p, stage=c_int, arguments=_Buffers, results=_Buffers, attributes=_Attributes
)


class Call(NamedTuple):
    kernel: int
    arguments: list
    """The type, the count and the bytes of each."""
    count: int
    attributes: dict
    result_type: int


def compiled(chosen, folder, sanitizes):
    """zig has no runtime for AddressSanitizer, so GCC links its own."""
    program, source = Path(folder, "replay"), Path(__file__).with_name("kernels") / "replay.cc"
    flags = ["-I", build.SOURCE, "-O1", source]
    if sanitizes:
        flags += ["-c", "-Xclang", "-fsanitize=address", "-mllvm", "-asan-instrumentation-with-call-threshold=0", "-g0"]
        subprocess.run(build.command(chosen, *flags, "-o", f"{program}.o"), check=True)
        subprocess.run(["gcc", "-fsanitize=address", f"{program}.o", "-o", program], check=True)
    else:
        subprocess.run(build.command(chosen, *flags, "-s", "-o", program), check=True)
    return program


class Replayer:
    current = None

    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.threads, self.calls, self._lock = 3, [], threading.Lock()

    def run(self, call):
        """The result's bytes, or None if the handler refuses the call."""
        parts = [[call.kernel, self.threads, len(call.arguments)]]
        for type_, count, data in call.arguments:
            parts += [[type_, count], data]
        parts += [
            [1, call.result_type, call.count],
            np.full(call.count, -777, np.float32).tobytes(),
            [len(call.attributes)],
        ]
        for name, numbers in call.attributes.items():
            parts += [[len(name)], name, [len(numbers), *numbers]]
        with self._lock:
            self.process.stdin.write(b"".join(p if isinstance(p, bytes) else np.int64(p).tobytes() for p in parts))
            self.process.stdin.flush()
            answer = self.process.stdout.read(8 + 4 * call.count)
        assert len(answer) == 8 + 4 * call.count, "the kernels crashed"
        return None if any(answer[:8]) else answer[8:]

    @contextlib.contextmanager
    def in_use(self):
        """For the models that are compiled and called in this block."""
        _register()
        self.calls = []
        with mock.patch.object(calls, "PREFIX", _PREFIX), mock.patch.object(Replayer, "current", self):
            yield


def _read(buffer):
    count = math.prod(buffer.sizes[: buffer.rank])
    return buffer.type, count, ctypes.string_at(buffer.data, count * _BYTES.get(buffer.type, 4))


def _handle(kernel, address):
    frame = _Frame.from_address(address)
    if frame.extension:  # XLA asks for the handler's version.
        return library.load().callmodule_product(c_void_p(address)) and None
    arguments, attributes, result = frame.arguments, frame.attributes, frame.results.items[0][0]
    pairs = [(attributes.names[at][0], attributes.items[at][0]) for at in range(attributes.count)]
    numbers = {ctypes.string_at(name.text, name.length): array.data[: array.count] for name, array in pairs}
    arrays = [_read(arguments.items[at][0]) for at in range(arguments.count)]
    call = Call(kernel, arrays, _read(result)[1], numbers, result.type)
    ctypes.memset(result.data, 0x7E, 4 * call.count)  # An exception cannot pass through XLA, so this shows instead.
    ctypes.memmove(result.data, Replayer.current.run(call), 4 * call.count)
    Replayer.current.calls.append(call)
    return None


@functools.cache
def _register():
    kind = ctypes.CFUNCTYPE(c_void_p, c_void_p)
    handlers = [kind(functools.partial(_handle, at)) for at in range(len(library.KERNELS))]
    for name, handler in zip(library.KERNELS, handlers, strict=True):
        kernels.register(_PREFIX + name, library.capsule(handler), "cpu")
    return handlers
