#!/usr/bin/env python3
"""Export real models by name, serve them from an environment with no torch, and compare the answers with transformers'.

Usage: check_served_exports.py SERVER [NAME...]

SERVER is the `callmodule` command of that environment. This one needs the extra [export].
A language model's greedy text must be the same, alone and with eight clients at once.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers

from callmodule._api.exporting import export_pretrained

TEXTS = ["Paris is the capital of France.", "Hello", "The quick brown fox jumps over the lazy dog, twice a day."]
PROMPTS = [
    *TEXTS,
    "def add(a, b):\n",
    "Écrivez 日本語 🦊",
    "Once upon a time",
    "1, 2, 3, " * 40,
    "Why is the sky blue? " * 9,
]
TOKENS = 32
DATATYPES = {"int64": "INT64", "int32": "INT32", "float32": "FP32"}


def calls_and_answers(name):
    """Inputs as the model's own preprocessing makes them, each with what transformers gives."""
    config, random = transformers.AutoConfig.from_pretrained(name), np.random.default_rng(0)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype=torch.float32).eval()
    if model.main_input_name == "input_ids":
        calls = [transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="np") for text in TEXTS]
    elif model.main_input_name == "pixel_values":
        calls = [{"pixel_values": random.standard_normal((rows, 3, 224, 224), np.float32)} for rows in (1, 2)]
    else:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        calls = [extractor(random.standard_normal(n), sampling_rate=16000, return_tensors="np") for n in (4000, 9001)]
    model = model.get_encoder() if config.is_encoder_decoder else model
    with torch.no_grad():
        answers = [next(iter(model(**{k: torch.tensor(v) for k, v in call.items()}).items())) for call in calls]
    return [(dict(call), key, tensor.numpy()) for call, (key, tensor) in zip(calls, answers, strict=True)]


def post(address, path, **fields):
    return json.load(urllib.request.urlopen(f"http://{address}{path}", json.dumps(fields).encode()))


def greedy_texts(name):
    """Each prompt as it is, and as a chat if the model has a template; with transformers' text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    asked = [({"prompt": prompt}, tokenizer(prompt)["input_ids"]) for prompt in PROMPTS]
    for chat in ([{"role": "user", "content": prompt}] for prompt in PROMPTS if tokenizer.chat_template):
        asked.append(({"messages": chat}, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]))
    for fields, ids in asked:
        given = torch.tensor([ids])
        (found,) = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=TOKENS, do_sample=False)
        yield fields, tokenizer.decode(found[len(ids) :], skip_special_tokens=True, clean_up_tokenization_spaces=False)


def check_texts(address, name):
    def text_of(fields):
        path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
        (choice,) = post(address, path, model="m", max_tokens=TOKENS, **{"temperature": 0, **fields})["choices"]
        return choice["text"] if "prompt" in fields else choice["message"]["content"]

    asked, expected = map(list, zip(*greedy_texts(name), strict=True))
    seeded = [{"prompt": prompt, "temperature": 1, "seed": 1} for prompt in PROMPTS]
    with ThreadPoolExecutor(8) as clients:
        in_a_crowd = list(clients.map(text_of, asked + seeded))
    alone = list(map(text_of, asked + seeded))
    np.testing.assert_equal([alone[: len(asked)], in_a_crowd], [expected, alone])
    print(f"{name}: {len(asked)} greedy texts are transformers', and {len(seeded)} seeded ones the same in a crowd")


def embedding_error(address, calls):
    """For a model that takes the mean of its tokens, and normalizes it."""
    means = np.array([tokens[0].mean(0) for _, _, tokens in calls])
    found = [each["embedding"] for each in post(address, "/v1/embeddings", model="m", input=TEXTS)["data"]]
    return np.abs(found - means / np.linalg.norm(means, axis=1, keepdims=True)).max()


def error_of(address, inputs, key, expected):
    given = [
        {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape, "data": array.ravel().tolist()}
        for name, array in inputs.items()
    ]
    (found,) = post(address, "/v2/models/m/infer", inputs=given, outputs=[{"name": key}])["outputs"]
    return np.abs(np.reshape(found["data"], expected.shape) - expected).max()


def served_error(server, name, folder):
    bundle, log = folder / "m.bundle", folder / "log"
    results = [spec.name for spec in export_pretrained(name, bundle, None, lambda stage: None).outputs]
    calls = calls_and_answers(name)
    with (
        log.open("w") as lines,
        subprocess.Popen([server, "serve", f"m={bundle}", "--port", "0"], stderr=lines) as process,
    ):
        try:
            while "is ready" not in log.read_text():
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            address = re.search(r"http://(\S+)", log.read_text())[1]
            errors = list(ThreadPoolExecutor(len(calls)).map(lambda call: error_of(address, *call), calls))
            if "cache.lengths" in results:
                check_texts(address, name)
            return np.max([*errors, embedding_error(address, calls) if "sentence_embedding" in results else 0])
        finally:
            process.terminate()


def main(server, *names):
    errors = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            errors.append(served_error(server, name, Path(folder)))
        print(f"{name}: the largest error is {errors[-1]:.1e}", flush=True)
    return not (errors and np.max(errors) < 1e-3)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
