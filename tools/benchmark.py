#!/usr/bin/env python3
"""Measure callmodule beside ONNX Runtime and JAX, and beside OpenVINO and llama.cpp where they are installed.

It needs Linux and the extra [bench]. Outputs must agree before a time is reported. docs/performance.md has the method.
Install OpenVINO with `pip install --no-deps openvino`, which leaves out its telemetry.
`pip install llama-cpp-python gguf` builds llama.cpp for this CPU.
"""

import argparse
import compileall
import importlib.metadata
import json
import platform
import sys
import sysconfig
from pathlib import Path

from bench import calls, language, layers, models, report, serving, shipping, soak, stream, sweep, text, zoo

import callmodule

CALL_PARTS = ("minilm", "tiny", "distilgpt2")
PARTS = (
    *("zoo", "kernels", *CALL_PARTS, "precision", "language", "text"),
    *("stream", "sweep", "bundle", "bound", "compare", "serve", "requests", "soak"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = f"any of: {', '.join(PARTS)} (default: all), or networks of the zoo: {', '.join(zoo.NETWORKS)}"
    parser.add_argument("parts", nargs="*", help=names)
    parser.add_argument("--rounds", type=int, default=7, help="fresh processes for each runtime (default: 7)")
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"), help="for models, results and the chart")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that can run bench/torch_*.py")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*PARTS, *zoo.NETWORKS}:
        parser.error(f"unknown parts: {', '.join(unknown)}")
    work, rounds, results = arguments.work.resolve(), arguments.rounds, {}
    work.mkdir(parents=True, exist_ok=True)
    # Without bytecode, as under PYTHONDONTWRITEBYTECODE, every import would be timed with its compile.
    for folder in (sysconfig.get_path("purelib"), Path(callmodule.__file__).parent):
        compileall.compile_dir(folder, quiet=2)
    print(f"Python {platform.python_version()}, jaxlib {importlib.metadata.version('jaxlib')}, {rounds} rounds\n")
    parts = arguments.parts or PARTS
    networks = [name for name in zoo.NETWORKS if name in parts or "zoo" in parts]
    # The networks that are named share one table.
    for part in dict.fromkeys("zoo" if part in networks else part for part in parts):
        if part == "zoo":
            results[part] = {n: zoo.measure(zoo.stem_of(n, work, arguments.torch_python), rounds) for n in networks}
            print(report.zoo(results[part]), flush=True)
        elif part == "kernels":
            results[part] = layers.measure(rounds)
            print(report.kernels(results[part]), flush=True)
        elif part in CALL_PARTS:
            results[part] = calls.measure(models.folder_of(part, work, arguments.torch_python), rounds)
            print(report.calls(part, results[part]), flush=True)
            report.chart(part, results[part], work / f"{part}.png")
        elif part == "precision":
            results[part] = calls.precisions(models.folder_of("minilm", work, None), rounds)
            print(report.precisions(results[part]), flush=True)
        elif part == "language":
            results[part] = language.measure(work, rounds)
            print(report.language(results[part]), flush=True)
        elif part == "text":
            results[part] = text.measure(work, rounds, arguments.torch_python)
            print(report.text(results[part]), flush=True)
        elif part == "stream":
            results[part] = stream.measure(models.folder_of("minilm", work, None), rounds)
            print(report.stream(results[part]), flush=True)
        elif part == "sweep":
            results[part] = {n: sweep.measure(models.folder_of(n, work, arguments.torch_python)) for n in sweep.SWEEPS}
            print(report.sweep(results[part]), flush=True)
        elif part == "bundle":
            results[part] = shipping.bundle(models.folder_of("minilm", work, None), rounds)
            print(report.bundle(results[part]), flush=True)
        elif part == "bound":
            models.folder_of("distilgpt2-prefill", work, arguments.torch_python)
            results[part] = shipping.bound(models.folder_of("distilgpt2", work, arguments.torch_python), rounds)
            print(report.bound(results[part]), flush=True)
        elif part == "compare":
            results[part] = calls.comparison(rounds)
            print(report.comparison(results[part]), flush=True)
        elif part == "requests":
            tiny, minilm = (models.folder_of(name, work, None) / "model.jaxexport" for name in ("tiny", "minilm"))
            results[part] = {"cpu": serving.cpu_for_a_request(tiny), "first": serving.first_requests(minilm)}
            print(report.requests(results[part]), flush=True)
        else:
            model = models.folder_of("minilm", work, None) / "model.jaxexport"
            results[part] = serving.measure(model, rounds) if part == "serve" else soak.run(model)
            print((report.serving if part == "serve" else report.soak)(results[part]), flush=True)
        (work / "results.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
