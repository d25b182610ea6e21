import os
import sys

import lit.formats

settings = globals()["config"]  # lit runs this file with its configuration in scope.
settings.name = "callmodule"
settings.test_format = lit.formats.ShTest()
settings.suffixes = [".mlir", ".hlo"]
settings.test_source_root = os.path.dirname(__file__)
settings.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
settings.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
settings.environment["CALLMODULE_CACHE_DIR"] = "off"
settings.substitutions.append(("%opt", "callmodule opt --split-input-file --verify-diagnostics"))
