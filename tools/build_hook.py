"""Compiles the CPU kernels while a wheel is built. An editable installation finds them in the checkout."""

import os
import runpy
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PLATFORM_TAGS = {
    ("linux", "x86_64"): "manylinux_2_17_x86_64",
    ("linux", "aarch64"): "manylinux_2_17_aarch64",
    ("darwin", "x86_64"): "macosx_11_0_x86_64",
    ("darwin", "aarch64"): "macosx_11_0_arm64",
}


class BuildKernels(BuildHookInterface):
    def initialize(self, version, build_data):
        script = Path(self.root, "callmodule", "_kernels", "build.py")
        build = runpy.run_path(str(script))
        if not build["sets_of_this_machine"]():
            return
        self.scratch = tempfile.TemporaryDirectory()
        libraries = build["build"](build["BUILT"] if os.access(script.parent, os.W_OK) else Path(self.scratch.name))
        if version != "editable":
            build_data["force_include"] |= {str(path): f"callmodule/_kernels/built/{path.name}" for path in libraries}
            build_data |= {"pure_python": False, "tag": f"py3-none-{PLATFORM_TAGS[sys.platform, build['MACHINE']]}"}
