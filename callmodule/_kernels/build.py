"""Compiling the kernels, with the clang that the `ziglang` package holds.

Installing runs this file alone, so it imports nothing of callmodule. It needs only `ziglang` to build in a checkout.
"""

import os
import platform
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).with_name("source")
BUILT = Path(__file__).with_name("built")


class InstructionSet(NamedTuple):
    machine: str
    features: tuple[str, ...]
    """What the CPU must have, as NumPy names it."""
    lanes: int
    vectors: int
    """Across a tile of six rows, which must fit in the registers."""
    flags: tuple[str, ...]


INSTRUCTION_SETS = {
    "avx512": InstructionSet("x86_64", ("AVX512_SKX",), 16, 4, ("-mcpu=x86_64_v4", "-mprefer-vector-width=512")),
    "avx2": InstructionSet("x86_64", ("AVX2", "FMA3", "F16C"), 8, 2, ("-mcpu=x86_64_v3",)),
    "neon": InstructionSet("aarch64", ("ASIMD",), 4, 4, ("-mcpu=generic",)),
}
"""The fastest first."""
MACHINE = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
_SYSTEMS = {"linux": "linux-gnu.2.17", "darwin": "macos.11.0"}
# Only the multiply-adds that the source names are fused, so that every set gives the same sums.
_FLAGS = (
    "-std=c++20",
    "-O2",
    "-ffp-contract=off",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-stack-protector",
    "-fomit-frame-pointer",
)
_WARNINGS = ("-Wall", "-Wextra", "-Wno-psabi", "-Wno-missing-designated-field-initializers", "-Werror")


def sets_of_this_machine() -> list[str]:
    return [name for name, each in INSTRUCTION_SETS.items() if each.machine == MACHINE and sys.platform in _SYSTEMS]


def file_name(name: str) -> str:
    """It depends on the source, so a library from before a change is never taken for this one."""
    sources = [Path(__file__), *sorted(SOURCE.glob("*.h")), SOURCE / "library.cc"]
    return f"{name}-{zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}.so"


def command(chosen: InstructionSet, *arguments: str | Path) -> Sequence[str | Path]:
    target = ("-target", f"{chosen.machine}-{_SYSTEMS[sys.platform]}", *chosen.flags)
    shape = (f"-DLANES={chosen.lanes}", f"-DVECTORS={chosen.vectors}")
    return [sys.executable, "-m", "ziglang", "cc", *target, *shape, *_FLAGS, *_WARNINGS, *arguments]


def build(folder: Path = BUILT) -> list[Path]:
    """The libraries for this kind of machine. Those that are up to date are kept."""
    import subprocess
    import tempfile
    from concurrent.futures import ThreadPoolExecutor

    def compile_one(name: str) -> Path:
        if not (path := folder / file_name(name)).exists():
            folder.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                partial = Path(scratch, path.name)
                arguments = ("-shared", "-s", "-fPIC", "-fvisibility=hidden", "-o", partial, SOURCE / "library.cc")
                caches = {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
                subprocess.run(command(INSTRUCTION_SETS[name], *arguments), env=os.environ | caches, check=True)
                partial.replace(path)
        return path

    with ThreadPoolExecutor() as pool:
        paths = list(pool.map(compile_one, sets_of_this_machine()))
    for stale in set(folder.glob("*.so")).difference(paths):
        stale.unlink(missing_ok=True)
    return paths


if __name__ == "__main__":
    build()
