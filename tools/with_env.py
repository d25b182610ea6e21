#!/usr/bin/env python3
"""Run a command in this checkout's virtual environment, which is made and filled first if need be.

Usage: with_env.py callmodule|pytest|lit|ruff|clang-format|mypy|lint-imports|python [ARGUMENT...]

Each version of Python gets its own environment, and each command installs only what it needs.
"""

import os
import runpy
import subprocess
import sys
import venv
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = {"callmodule": "", "ruff": "[lint]", "clang-format": "[lint]", "mypy": "[lint,test]", "lint-imports": "[lint]"}
EXTRAS |= {"callmodule serve": "[serve,text]", "callmodule generate": "[text]"}


def main(command, *arguments):
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit("callmodule needs Python 3.11 or later")
    folder = ROOT / f".venv{sys.version_info.major}.{sys.version_info.minor}"
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    extras = EXTRAS.get(" ".join([command, *arguments[:1]]), EXTRAS.get(command, "[test]"))
    stamp = folder / f"installed{extras}-{zlib.crc32((ROOT / 'pyproject.toml').read_bytes()):x}"
    kernels = runpy.run_path(str(ROOT / "callmodule/_kernels/build.py"))
    libraries = [kernels["BUILT"] / kernels["file_name"](name) for name in kernels["sets_of_this_machine"]()]
    if not stamp.exists() or not all(path.exists() for path in libraries):
        print(f"Installing callmodule{extras} into {folder.name} ...", file=sys.stderr)
        if not any(folder.glob("installed*")):
            venv.create(folder, with_pip=True)
        install = [programs / "python", "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}{extras}"]
        if subprocess.run(install, stdout=sys.stderr, check=False).returncode:
            sys.exit("the installation failed")
        stamp.touch()
    if os.name == "nt":
        sys.exit(subprocess.run([programs / command, *arguments], check=False).returncode)
    os.execv(programs / command, [str(programs / command), *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
