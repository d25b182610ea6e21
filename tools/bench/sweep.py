"""Every size in one bucket of a real model, on one executable, with each result checked against ONNX Runtime's."""

import numpy as np

import callmodule
from bench import runtimes

_random = np.random.default_rng(0)


def _ids(sizes):
    return _random.integers(30522, size=(sizes["b"], sizes["s"]), dtype=np.int32)


def _image(sizes):
    return _random.standard_normal((sizes["b"], 3, sizes["h"], sizes["w"]), np.float32)


_SENTENCES = [{"b": b, "s": s} for b in (3, 4) for s in range(33, 65)]
_IMAGES = [{"b": 1, "h": h, "w": w} for h in range(33, 65) for w in range(33, 65)]
# {model: (its sizes, the inputs for one of them)}
SWEEPS = {
    "minilm": (_SENTENCES, lambda sizes: [_ids(sizes), np.ones_like(_ids(sizes))]),
    "distilgpt2-prefill": (_SENTENCES, lambda sizes: [_ids(sizes)]),
    "resnet18-any-size": (_IMAGES, lambda sizes: [_image(sizes)]),
}


def measure(folder):
    """How many shapes ran, their compiles, and the largest error as a share of a result's largest value."""
    model = callmodule.load(folder / "model.jaxexport", buckets="auto", cache_dir=False)
    # No tighter executable is to take over from the one that is being checked.
    model._runner.dispatcher.ran = lambda *_: []
    (all_sizes, inputs_for), peer, error = SWEEPS[folder.name], runtimes.onnxruntime(folder / "model"), 0.0
    for inputs in map(inputs_for, all_sizes):
        ours, theirs = model(*inputs), peer(*inputs)
        for mine, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(mine, other, 1e-3, 1e-3, strict=True)
            error = max(error, float(np.abs(mine - other).max() / np.abs(other).max()))
    return {"shapes": len(all_sizes), "compiles": model.stats.compiles, "error": error}
