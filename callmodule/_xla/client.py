"""A group of PJRT devices: compiling for it, and moving arrays to and from it."""

import contextlib
import ctypes
import math
import os
import platform as host
import re
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import xxhash
from jaxlib import _jax, xla_client

from callmodule._core import dtypes
from callmodule._core.dtypes import Array, DType
from callmodule._xla import JAXLIB_VERSION, plugins, releases
from callmodule.errors import CallModuleError

Buffer: TypeAlias = Any
Failure = _jax.JaxRuntimeError
ALIGNMENT = 64
"""The CPU client uses host memory with this alignment in place."""
_FUSION_FLAG = "xla_cpu_experimental_ynn_fusion_type"
_SINGLE_OP_FUSIONS = ("INDIVIDUAL_DOT", "INDIVIDUAL_CONVOLUTION")
_NO_PROFILE, _EFFORT_O2 = -1, 29
_MOST_TPU_ARGUMENTS = 2000
"""A TPU takes more only as one tuple, which its client makes."""
_X86_INSTRUCTIONS = (
    r"s?sse.*|pni|avx.*|amx.*|apx.*|fma.*|f16c|bmi.|abm|popcnt|adx|v?aes|v?pclmul.*|gfni|sha.*|mov.*|xop|tbm"
)
"""The flags of Linux that a compiler can make use of. The others differ between kernels and hypervisors."""


class Aval(NamedTuple):
    """All that jaxlib reads of a `jax.core.ShapedArray`."""

    shape: tuple[int, ...]
    dtype: DType
    weak_type: bool = False


class Placement(NamedTuple):
    """How an array is spread over the devices."""

    name: str
    sharding: Any
    tiles: tuple[tuple[tuple[int, int], ...], ...] | None = None
    """For each local device and axis, (which tile, of how many). None if every device has the whole array."""


class _Memory:
    """Lets NumPy view a CPU buffer, and keeps the buffer alive."""

    def __init__(self, buffer: Buffer, size: int) -> None:
        self.buffer = buffer
        address = buffer.unsafe_buffer_pointer()
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}


class Process:
    """XLA's threads do not survive a fork, and a child that waits for them hangs."""

    clients: ClassVar[set[Any]] = set()
    is_unusable = False

    @classmethod
    def forked(cls) -> None:
        cls.is_unusable = bool(cls.clients)
        # A client's destructor joins its threads, so the child must never run it, not even as it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(cls.clients))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Process.forked)


def refuse_after_fork() -> None:
    if Process.is_unusable:
        raise CallModuleError(
            "XLA cannot run in the child of a fork once the parent has loaded a model. "
            "Use multiprocessing's 'spawn' or 'forkserver' start method, or fork before the first load"
        )


def aligned_empty(size: int) -> Array:
    """`size` bytes that the CPU client can use without a copy."""
    padded = np.empty(size + ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % ALIGNMENT
    return padded[start : start + size]


def aligned_copies(arrays: Sequence[Array]) -> list[Array]:
    """Copies that the CPU client can use in place, in one allocation, which NumPy backs with huge pages."""
    starts = np.cumsum([0, *(array.nbytes + -array.nbytes % ALIGNMENT for array in arrays)])
    memory = aligned_empty(int(starts[-1]))
    copies = [memory[at : at + a.nbytes].view(a.dtype).reshape(a.shape) for a, at in zip(arrays, starts, strict=False)]
    for copy, array in zip(copies, arrays, strict=True):
        copy[...] = array
    return copies


def result_types(executable: Any) -> list[Aval] | None:
    """What it writes on each device, if its plugin tells. Unlike its proto, its text leaves out large constants."""
    try:
        title = executable.hlo_modules()[0].to_string().partition("\n")[0]
    except Failure:
        return None
    if not (found := re.search(r"entry_computation_layout=\{.*?\)->(.*?)\}(, \w+=|$)", title)):
        return None
    whole = xla_client.Shape(found[1])
    return [
        Aval(each.dimensions(), each.numpy_dtype()) for each in (whole.tuple_shapes() if whole.is_tuple() else [whole])
    ]


class Devices:
    can_run = True

    def __init__(self, platform: str, client: Any, devices: Sequence[Any], *, host_memory: bool) -> None:
        Process.clients.add(client)
        self.platform = platform
        self.client = client
        self.all = tuple(devices)
        self.local = [device for device in devices if device.process_index == client.process_index()]
        self.host_memory = host_memory
        """Whether buffers are plain memory of this process."""
        self.is_one_cpu = platform == "cpu" and len(self.all) == 1
        self.cores = _cores() if platform == "cpu" else ""
        """XLA splits a CPU's loops for so many when it compiles. The code is right on any number, but may be slower."""
        self.workaround = releases.workaround(platform)
        """`compile` applies its options. Its rewrites are for the caller to run."""
        self._list = _jax.DeviceList(self.all)
        self._flags_at_start = _flags()
        self.whole = Placement("", _jax.GSPMDSharding(self._list, xla_client.HloSharding.replicate()))

    def first(self) -> "Devices":
        """This process's first device, alone."""
        if len(self.all) == 1:
            return self
        return type(self)(self.platform, self.client, self.local[:1], host_memory=self.host_memory)

    def cuda_capability(self) -> int:
        """The major number of a CUDA GPU's compute capability, or 0 for other devices."""
        return int(self.all[0].compute_capability.split(".")[0]) if self.platform == "cuda" else 0

    def for_weights(self) -> "Devices":
        """Where a model's weights are computed and kept."""
        return self

    def fingerprint(self) -> dict[str, str]:
        """All that decides whether an executable compiled elsewhere runs here."""
        # XLA reads XLA_FLAGS once, perhaps for jax and long ago, so only its options tell what it compiles with.
        # A plugin reads the variables itself, when it starts or later.
        flags = [self._portable_options(shardy=False).SerializeAsString(), self._flags_at_start, _flags()]
        # A described GPU reports another version than the real one, and the plugin's release decides both.
        plugin = plugins.releases("cuda") if self.platform == "cuda" else ""
        return {
            "platform": self.platform,
            "jaxlib": JAXLIB_VERSION,
            "backend": plugin or self.client.platform_version,
            "devices": ", ".join(f"{device.device_kind} {device.id}" for device in self.all),
            "processor": " ".join(_processor()) if self.platform == "cpu" else "",
            "XLA_FLAGS": xxhash.xxh3_64_hexdigest(repr(flags).encode()),
        }

    def memory_limit(self) -> int | None:
        """The most bytes that one device could ever give a call."""
        if self.platform != "cpu":
            return (self.local[0].memory_stats() or {}).get("bytes_limit")
        return _host_memory()

    def compile(self, module: Any, *, shardy: bool, arguments: int = 0, fuses_reductions: bool = True) -> Any:
        """The user's choice of fusions overrides `fuses_reductions`, which is for speed, but not the workaround."""
        options = self.options(shardy, arguments)
        _disable(self.workaround.disabled_passes, options.executable_build_options.debug_options)
        chosen = re.findall(rf"--{_FUSION_FLAG}=(\S*)", self._flags_at_start[0])
        if not self.workaround.fuses_reductions or not (fuses_reductions or chosen):
            options.env_option_overrides = [(_FUSION_FLAG, _single_op_fusions(chosen[-1] if chosen else None))]
        return self._compile(module, options)

    def _compile(self, module: Any, options: Any) -> Any:
        return self.client.compile_and_load(module, self._list, options)

    def serialize(self, executable: Any) -> bytes:
        return bytes(self.client.serialize_executable(executable))

    def deserialize(self, data: bytes, *, shardy: bool, arguments: int) -> Any:
        return self.client.deserialize_executable(data, self._list, self.options(shardy, arguments))

    def options(self, shardy: bool, arguments: int) -> Any:
        """Those that jax compiles with by default, for a module with so many arguments."""
        options = self._portable_options(shardy)
        options.parameter_is_tupled_arguments = self.platform == "tpu" and arguments > _MOST_TPU_ARGUMENTS
        if self.platform == "cuda" and (folder := plugins.cuda_folder()):
            options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = folder
        return options

    def _portable_options(self, shardy: bool) -> Any:
        options = xla_client.CompileOptions()
        options.profile_version = _NO_PROFILE
        options.num_partitions = len(self.all)
        options.device_assignment = xla_client.DeviceAssignment.create(np.array([[d.id for d in self.all]]))
        build = options.executable_build_options
        build.use_shardy_partitioner = shardy
        build.use_spmd_partitioning = True
        build.memory_fitting_level = _EFFORT_O2
        build.debug_options.xla_detailed_logging = False
        if len(self.all) > 1:
            build.allow_spmd_sharding_propagation_to_parameters = [True]
        return options

    def placements(self, executable: Any, count: int) -> list[Placement]:
        """Where the executable wants each of its `count` parameters."""
        if len(self.all) == 1:
            return [self.whole] * count
        return [self._placement(proto) for proto in executable.get_parameter_shardings() or ()] or [self.whole] * count

    def result_placements(self, executable: Any, count: int) -> list[Placement]:
        """Whole, except in Shardy's older encoding, where a module cannot be told to replicate its results."""
        protos = executable.get_output_shardings() if len(self.all) > 1 and count else None
        placements = [self._placement(proto) for proto in protos or ()] or [self.whole] * count
        if len(self.local) < len(self.all) and any(placement.tiles for placement in placements):
            raise CallModuleError(
                "this export leaves its results spread over the processes; export it with JAX 0.7 or later"
            )
        return placements

    def gather(self, buffer: Buffer, aval: Aval, placement: Placement) -> Buffer:
        """A buffer that every device has whole, from one with this placement."""
        if placement.tiles is None:
            return buffer
        array, one = np.empty(aval.shape, aval.dtype), self.first()
        for shard, tile in zip(buffer._arrays, placement.tiles, strict=True):
            place = _tile(aval.shape, tile)
            array[place] = one.fetch(shard, Aval(array[place].shape, aval.dtype))
        return self.put(array, self.whole)

    def _placement(self, proto: Any) -> Placement:
        sharding = xla_client.HloSharding.from_proto(proto)
        if sharding.is_replicated():
            return self.whole
        counts, order = sharding.tile_assignment_dimensions(), list(sharding.tile_assignment_devices())
        positions = [np.unravel_index(order.index(self.all.index(device)), counts) for device in self.local]
        tiles = tuple(tuple(zip(map(int, position), counts, strict=True)) for position in positions)
        return Placement(str(sharding), _jax.GSPMDSharding(self._list, sharding), tiles)

    def put(self, array: Array, placement: Placement, *, copy: bool = False) -> Buffer:
        """Without `copy`, the buffer may be the array's own memory."""
        array = array.copy() if copy else array
        if placement.tiles is None:
            pieces = [array] * len(self.local)
        else:
            pieces = [np.ascontiguousarray(array[_tile(array.shape, tile)]) for tile in placement.tiles]
        aval = Aval(array.shape, array.dtype)
        return _jax.batched_device_put(aval, placement.sharding, pieces, self.local, enable_x64=True)

    def result_handler(self, aval: Aval, placement: Placement) -> Any:
        try:
            return _jax.array_result_handler(aval, placement.sharding, committed=True, _skip_checks=True)
        except TypeError:  # Newer releases dropped the checks, and the argument with them.
            return _jax.array_result_handler(aval, placement.sharding, committed=True)

    def wait(self, buffers: Sequence[Buffer]) -> None:
        """All at once. Each wait gives up the GIL, and a compile on another thread then keeps it for 5 ms."""
        _jax.batched_block_until_ready(list(buffers))

    def fetch(self, buffer: Buffer, aval: Aval) -> Array:
        """The values of a whole, finished buffer. On the CPU this is the buffer's own memory."""
        if len(self.all) > 1:
            buffer = buffer._fully_replicated_shard()
        if not self.host_memory:
            return np.array(buffer._single_device_array_to_np_array_did_copy()[0], aval.dtype, order="C")
        count = math.prod(aval.shape)
        if count == 0:
            return np.empty(aval.shape, aval.dtype)
        bits = dtypes.bits(aval.dtype)
        raw = np.asarray(_Memory(buffer, -(-count * bits // 8)))
        if bits < 8:  # XLA packs these, lowest bits first; NumPy gives each a byte.
            raw = ((raw[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)).reshape(-1)[:count]
        return raw.view(aval.dtype).reshape(aval.shape)


def _flags() -> list[str]:
    return [os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]


def _cores() -> str:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or str(count)


def _disable(passes: Sequence[str], debug: Any) -> None:
    """Add to the passes that XLA_FLAGS disables. XLA aborts if it also has a list of the only passes to run."""
    if not passes:
        return
    only = [name for name in debug.xla_enable_hlo_passes_only.split(",") if name and name not in passes]
    if debug.xla_enable_hlo_passes_only:
        debug.xla_enable_hlo_passes_only = ",".join(only)
    if not only:
        debug.xla_disable_hlo_passes = ",".join(filter(None, [debug.xla_disable_hlo_passes, *passes]))


def _single_op_fusions(chosen: str | None) -> str:
    """Those that the user's flag leaves on. It lists kinds of fusion, or changes to the default as `+kind,-kind`."""
    words = (chosen or "").strip("\"'").upper().replace("LIBRARY_FUSION_TYPE_", "").split(",")
    has_defaults = chosen is None or words[0].startswith(("+", "-"))
    kinds = [kind for kind in _SINGLE_OP_FUSIONS if kind in words or (has_defaults and f"-{kind}" not in words)]
    return ",".join(f"LIBRARY_FUSION_TYPE_{kind}" for kind in kinds)


def _tile(shape: Sequence[int], tile: Sequence[tuple[int, int]]) -> tuple[slice, ...]:
    # An entry of `tile` past the rank only tells replicas apart.
    if any(size % count for size, (_, count) in zip(shape, tile, strict=False)):
        counts = [count for _, count in tile[: len(shape)]]
        raise CallModuleError(f"an array of shape {tuple(shape)} cannot be split evenly into {counts} shards")
    return tuple(slice(n // count * i, n // count * (i + 1)) for n, (i, count) in zip(shape, tile, strict=False))


def _host_memory() -> int | None:
    """The least of the machine's memory, the container's share, and the process's cap."""
    if sys.platform == "win32":
        return None
    import resource

    caps = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as share:
        caps.append(int(share.read()))
    return min(cap for cap in caps if cap > 0)


def _processor() -> list[str]:
    """The system, and the CPU's features. Linux lists more of them than NumPy knows."""
    if not os.path.exists("/proc/cpuinfo"):
        known = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
        return [sys.platform, host.machine(), *sorted(name.lower() for name in known if known[name])]
    with open("/proc/cpuinfo") as lines:
        title, _, flags = next((line for line in lines if line.startswith(("flags", "Features"))), "").partition(":")
    pattern = re.compile(_X86_INSTRUCTIONS if title.startswith("flags") else ".*")
    return [sys.platform, host.machine(), *sorted(filter(pattern.fullmatch, flags.split()))]
