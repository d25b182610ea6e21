"""The benchmark's tables and chart."""

from statistics import geometric_mean, median

from bench.calls import ROWS
from bench.shipping import BUNDLE_ROWS
from bench.zoo import IN_THE_MEAN

NAMES = {"callmodule": "callmodule", "jax": "JAX", "onnxruntime": "ONNX Runtime"}


def _text(row, value):
    if "memory" in row:
        return f"{value / 1e6:,.0f} MB"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms" if value >= 1e-3 else f"{value * 1e6:.3g} µs"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)) + "\n"


def _ratios(ours, theirs):
    """A machine's speed drifts, so a ratio is taken within each round."""
    return [mine / other for mine, other in zip(ours, theirs, strict=True)]


def _with_range(ratios):
    return f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


def _ratio(ours, theirs):
    return _with_range(_ratios(ours, theirs))


def kernels(table):
    rows = []
    for name, found in table.items():
        share = median(_ratios([found["multiply_adds"] / each for each in found["callmodule"]], found["peak"]))
        time = _text("", median(found["callmodule"]))
        rows.append([name, time, _ratio(found["callmodule"], found["xla"]), f"{share:.0%}" if share else ""])
    return _table(["Layer", "Call", "Ratio to XLA's kernels", "Of the peak"], rows)


def _zoo_columns(found):
    """{title: (its format, a figure for each round)}. A column with no format is shown with its range."""
    ours, base, work = found["callmodule"], found["onnxruntime"], found["multiply_adds"]
    rates = [work / seconds for seconds in ours["seconds"]]
    columns = {"ONNX Runtime, ms": ("{:,.1f}", [seconds * 1e3 for seconds in base["seconds"]])}
    if "openvino" in found:
        columns["OpenVINO"] = (None, _ratios(found["openvino"]["seconds"], base["seconds"]))
    columns |= {
        "callmodule": (None, _ratios(ours["seconds"], base["seconds"])),
        "Limit": ("{:.2f}", _ratios([work / peak for peak in found["peak"]], base["seconds"])),
        "GFLOP/s": ("{:,.0f}", [2 * rate / 1e9 for rate in rates]),
        "Of the peak": ("{:.0%}", _ratios(rates, found["peak"])),
        "ONNX Runtime, MB": ("{:,.0f}", [size / 1e6 for size in base["memory"]]),
    }
    if "openvino" in found:
        columns["OpenVINO's memory"] = ("{:.2f}", _ratios(found["openvino"]["memory"], base["memory"]))
    return columns | {
        "Memory, first start": ("{:.2f}", [found["first_start"]["memory"] / size for size in base["memory"]]),
        "Memory, restart": ("{:.2f}", _ratios(ours["memory"], base["memory"])),
    }


def zoo(networks):
    columns = {name: _zoo_columns(found) for name, found in networks.items()}
    forms = {title: form for title, (form, _) in next(iter(columns.values())).items()}
    rows = [
        [
            f"`{name}`" if name in IN_THE_MEAN else f"`{name}`, not in the mean",
            *(form.format(median(values)) if form else _with_range(values) for form, values in found.values()),
        ]
        for name, found in columns.items()
    ]
    if counted := [found for name, found in columns.items() if name in IN_THE_MEAN]:
        means = {title: geometric_mean(median(found[title][1]) for found in counted) for title in forms}
        cells = [(forms[title] or "**{:.2f}**").format(mean) for title, mean in means.items()]
        rows.append([f"Geometric mean of {len(counted)}", *cells])
    peaks = [2 * peak / 1e9 for found in networks.values() for peak in found["peak"]]
    return (
        f"{_table(['Network', *forms], rows)}\n"
        f"The machine's peak is {median(peaks):,.0f} GFLOP/s ({min(peaks):,.0f} to {max(peaks):,.0f}). "
        "The limit is the network's multiply-adds at that rate.\n"
        "Figures with no unit are shares of ONNX Runtime's, and columns that name no runtime are callmodule's.\n"
        "Memory is resident after the warm calls. callmodule is timed in restarts, with a warm disk cache.\n"
    )


def calls(name, table):
    runtimes = [runtime for runtime in NAMES if runtime in table["cold"]]
    peers = [runtime for runtime in ("onnxruntime", "jax") if runtime in runtimes]
    rows = [
        [
            title,
            *(_text(row, median(table[row][runtime])) for runtime in runtimes),
            *(_ratio(table[row]["callmodule"], table[row][peer]) for peer in peers),
        ]
        for row, title in ROWS.items()
    ]
    return _table([name, *map(NAMES.get, runtimes), *(f"Ratio to {NAMES[peer]}" for peer in peers)], rows)


def precisions(table):
    rows, has_peer = [], "onnxruntime_int8" in table
    for runtime, found in table.items():
        name, _, precision = runtime.partition("_")
        cells = [f"{NAMES[name]}, {precision or 'float32'}"]
        for row in ("small", "large"):
            cells += [_text(row, median(found[row])), _ratio(found[row], table["callmodule"][row])]
        cells += [_ratio(found["large"], table["onnxruntime_int8"]["large"])] if has_peer else []
        rows.append([*cells, f"{min(found['cosine']):.5f}"])
    titles = ["1 x 16", "Ratio to float32", "8 x 128", "Ratio to float32", *["To ONNX Runtime's int8"] * has_peer]
    return _table(["minilm", *titles, "Least cosine"], rows)


def language(table):
    base, rows = table["float32"]["callmodule"]["perplexity"], []
    for precision, found in table.items():
        cells = [f"{each['perplexity'] / base:.3f}" for each in found.values()]
        cells += [_text(row, median(each[row])) for row in ("memory", "seconds") for each in found.values()]
        ratios = [_ratio(found["callmodule"]["seconds"], found["llama"]["seconds"])] if "llama" in found else []
        rows.append([precision, *cells, *ratios])
    titles = [each for title in ("Perplexity", "Memory", "Step") for each in (title, "llama.cpp's")[: len(found)]]
    header = ["SmolLM2", *titles, *["Ratio of the steps"] * len(ratios)]
    return f"{_table(header, rows)}\nPerplexity is a multiple of callmodule's in float32, which is {base:.2f}.\n"


def text(table):
    rows = [
        [precision, task, *(f"{median(rates):,.0f}" for rates in found.values()), _ratio(*found.values())]
        for precision, tasks in table.items()
        for task, found in tasks.items()
    ]
    return _table(["Precision", "Task", "Tokens a second", "llama.cpp's", "Ratio"], rows)


def stream(figures):
    rows = [
        [
            phase,
            *(_text("", median(found[runtime])) for runtime in ("callmodule", "onnxruntime")),
            _ratio(found["callmodule"], found["onnxruntime"]),
            str(found["compiles"]),
            str(found["waits"]),
        ]
        for phase, found in figures.items()
    ]
    return _table(["Mean call", "callmodule", "ONNX Runtime", "Ratio", "Compiles so far", "Calls that waited"], rows)


def bundle(table):
    rows = [
        [title, *(_text(row, median(found)) for found in pair), _ratio(*pair)]
        for row, title in BUNDLE_ROWS.items()
        for pair in [(table[row]["callmodule"], table[row]["onnxruntime"])]
    ]
    return _table(["minilm", "callmodule, from a bundle", "ONNX Runtime", "Ratio"], rows)


def bound(table):
    found = {row: figures["callmodule"] for row, figures in table.items()}
    rows = [
        [name, *(_text("", median(times)) for times in pair), _ratio(*pair)]
        for name in ("decode", "prefill")
        for pair in [(found[f"{name}_bound"], found[f"{name}_baked"])]
    ]
    alone, both = (_text(row, median(found[row])) for row in ("decode_memory", "both_memory"))
    memory = f"Private memory: {alone} with decode, and {both} with prefill too\n"
    return _table(["distilgpt2", "Bound", "Baked", "Ratio"], rows) + memory


def sweep(figures):
    rows = [[name, f"{f['shapes']:,}", str(f["compiles"]), f"{f['error']:.0e}"] for name, f in figures.items()]
    return _table(["Model", "Shapes", "Compiles", "Largest error"], rows)


def comparison(times):
    cells = [
        _text("", times["callmodule"]),
        _text("", times["numpy"]),
        f"**{times['numpy'] / times['callmodule']:.1f}**",
    ]
    return _table(["compare", "assert_allclose", "Times as fast"], [cells])


def serving(figures):
    base = figures["jax"]
    rows = [
        [
            kind,
            f"{found['first_minute']:,} ({found['first_minute'] / max(base['first_minute'], 1):.1f}x)",
            f"{found['throughput']:.0f} ({found['throughput'] / base['throughput']:.2f}x)",
            *(_text("", found[key]) for key in ("p50", "p99")),
        ]
        for kind, found in figures.items()
    ]
    return _table(["Server", "Requests in the first minute", "Requests a second, warm", "p50", "p99"], rows)


def requests(figures):
    rows = [[f"{rest} s", str(f["over_a_second"]), f"{f['total']:.1f} s"] for rest, f in figures["first"].items()]
    table = _table(["Time at rest after it was ready", "Requests that took over 1 s", "All 40 requests"], rows)
    return f"{table}\nA request to the tiny model takes {figures['cpu'] * 1000:.2f} ms of CPU.\n"


def soak(figures):
    return "".join(f"{count:,} {what}\n" for what, count in figures.items())


def chart(name, table, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(3, 2, figsize=(10, 5.5), layout="constrained")
    for plot, (row, title) in zip(axes.flat, ROWS.items(), strict=True):
        runtimes = [runtime for runtime in NAMES if runtime in table[row]][::-1]
        values = [median(table[row][runtime]) for runtime in runtimes]
        colors = ["#2563eb" if runtime == "callmodule" else "#b6bcc6" for runtime in runtimes]
        bars = plot.barh(list(map(NAMES.get, runtimes)), values, color=colors)
        plot.bar_label(bars, [_text(row, value) for value in values], padding=3)
        plot.set(xticks=[], xlim=(0, 1.2 * max(values)))
        plot.set_title(title, loc="left", fontsize=10)
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"{name}: less is better")
    figure.savefig(path, dpi=100)
