"""llama.cpp for text.py. Usage: text_worker.py MODEL.gguf

For each line of prompts and counts, it generates so many tokens greedily, all in one batch, and prints the seconds.
"""

import json
import os
import sys
import time

import llama_cpp as api
import numpy as np

SEQUENCES, CONTEXT = 8, 1024

api.llama_backend_init()
model = api.llama_model_load_from_file(sys.argv[1].encode(), api.llama_model_default_params())
options = api.llama_context_default_params()
options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
options.n_seq_max, options.n_ctx = SEQUENCES, SEQUENCES * CONTEXT
options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED  # It is the faster choice in every task.
context, batch = api.llama_init_from_model(model, options), api.llama_batch_init(CONTEXT, 0, 1)
words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))


def step(pieces, lengths):
    """`pieces` has the new tokens of some sequences. This gives the token that follows each."""
    at, lasts = 0, {}
    for sequence, tokens in pieces.items():
        for token in tokens:
            batch.token[at], batch.pos[at], batch.logits[at] = token, lengths[sequence], False
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            lasts[sequence], at = at, at + 1
            lengths[sequence] += 1
        batch.logits[at - 1] = True
    batch.n_tokens = at
    if api.llama_decode(context, batch):
        raise RuntimeError("llama.cpp cannot decode")
    logits = {each: np.ctypeslib.as_array(api.llama_get_logits_ith(context, lasts[each]), (words,)) for each in pieces}
    return {sequence: [int(row.argmax())] for sequence, row in logits.items()}


for line in sys.stdin:
    prompts, counts = json.loads(line)
    api.llama_memory_clear(api.llama_get_memory(context), True)
    pieces, lengths, start = dict(enumerate(prompts)), [0] * len(prompts), time.perf_counter()
    for made in range(max(counts)):
        pieces = step({each: tokens for each, tokens in pieces.items() if made < counts[each]}, lengths)
    print(time.perf_counter() - start, flush=True)
