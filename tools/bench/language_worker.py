"""One fresh process of language.py. Usage: language_worker.py RUNTIME KIND FOLDER CACHE score|decode

Each runtime gives a function from some tokens and the place of the first to the logits after each.
"""

import json
import os
import sys
import time

import numpy as np
from probes import resident_memory

PROMPT, STEPS = 64, 64


def callmodule(kind, folder, cache_dir):
    import callmodule

    options = {"weights": f"{folder}/weights.safetensors", "precision": None if kind == "float32" else kind}
    model = callmodule.load(f"{folder}/model.jaxexport", cache_dir=cache_dir, **options).on_device(donate=["cache"])
    arrays = [np.zeros(spec.shape, spec.dtype) for spec in model.inputs if spec.name.startswith("cache")]
    cache = list(zip(arrays[::2], arrays[1::2], strict=True))

    def step(ids, start):
        nonlocal cache
        logits, cache = model(ids=ids, start=np.int32(start), cache=cache)
        return np.asarray(logits)

    return step


def llama(kind, folder, _):
    import llama_cpp as api

    api.llama_backend_init()
    model = api.llama_model_load_from_file(f"{folder}/{kind}.gguf".encode(), api.llama_model_default_params())
    options = api.llama_context_default_params()
    options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
    context, batch = api.llama_init_from_model(model, options), api.llama_batch_init(options.n_ctx, 0, 1)
    words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def step(ids, start):
        api.llama_memory_seq_rm(api.llama_get_memory(context), 0, start, -1)
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids.tolist()):
            batch.token[at], batch.pos[at], batch.logits[at] = token, start + at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        if api.llama_decode(context, batch):
            raise RuntimeError("llama.cpp cannot decode")
        return np.ctypeslib.as_array(api.llama_get_logits(context), (len(ids), words))

    return step


def losses(logits, following):
    logits = np.float64(logits)
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(following)), following]


def score(step, passages):
    found = np.array([losses(step(ids, 0)[:-1], ids[1:]) for ids in passages])
    return {"perplexity": np.exp(found.mean()), "loss": found[0, PROMPT : PROMPT + STEPS].mean()}


def decode(step, passages):
    """Each runtime is given the same tokens, so the loss shows whether single steps agree with a whole passage."""
    ids, times, rows = passages[0], [], []
    step(ids[:PROMPT], 0)
    for at in [*range(PROMPT, PROMPT + STEPS)] * 2:
        start = time.perf_counter()
        logits = step(ids[at : at + 1], at)
        times.append(time.perf_counter() - start)
        rows.append(losses(logits, ids[at + 1 : at + 2]))
    return {"seconds": np.median(times[STEPS:]), "loss": np.mean(rows), "memory": resident_memory()}


if __name__ == "__main__":
    runtime, kind, folder, cache_dir, task = sys.argv[1:]
    print(json.dumps(globals()[task](globals()[runtime](kind, folder, cache_dir), np.load(f"{folder}/prose.npy"))))
