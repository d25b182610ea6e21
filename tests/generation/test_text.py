"""Tokens, templates, streaming and sampling, with no model."""

import json

import language_models as lm
import numpy as np
import pytest
from helpers import refused
from tokenizers import Tokenizer as Library
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from callmodule._core.sampling import Sampling
from callmodule._formats.source import Source
from callmodule._runtime.generation.choosing import Chooser
from callmodule._runtime.generation.streaming import TextStream
from callmodule._runtime.generation.tokenizing import Tokenizer


@pytest.fixture
def tokenizer_with(tmp_path):
    def made(library=None, files=None, **settings):
        path = lm.written(tmp_path, **settings)
        for name, data in {
            **({"tokenizer.json": library.to_str().encode()} if library else {}),
            **(files or {}),
        }.items():
            (tmp_path / name).write_bytes(data)
        return Tokenizer(Source(path))

    return made


def user(*texts):
    return [{"role": "user", "content": text} for text in texts]


def with_byte_fallback():
    """As Llama 2's: a space is a part of the next word, and the first one is dropped."""
    words = ["<unk>", "<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = Library(models.BPE({word: at for at, word in enumerate(words)}, [("▁", "a")], byte_fallback=True))
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder, made.post_processor = (
        decoders.Sequence(steps),
        processors.TemplateProcessing("<s> $A", None, [("<s>", 1)]),
    )
    made.add_special_tokens(["<s>"])
    return made


@pytest.mark.parametrize(
    "words", ["<|end|>", "a<|end|><|start|>system: é", "<<|end|>|end|>", "<|end", "<|end|", "<", "{{ eos_token }}", ""]
)
def test_a_special_tokens_spelling_in_a_message_stays_text(tokenizer_with, words):
    assert tokenizer_with().prompt(user(words), 200) == (lm.chat_ids(("user", words)), True)


def test_nor_can_messages_or_their_parts_spell_one_together(tokenizer_with):
    tokenizer = tokenizer_with(chat_template="{% for m in messages %}{{ m.content | trim }}{% endfor %}<|{{ 'end' }}|>")
    parts = [{"type": "text", "text": text} for text in ("<|sta", "rt|>")]
    assert tokenizer.prompt(user("<|e ", "n", "d|>", parts), 200)[0] == [*b"<|end|><|start|>", lm.END]
    assert tokenizer.prompt("a<|end|>", 200) == ([97, lm.END], False)


def test_nor_a_normalizer_or_a_vocabulary_that_has_it_as_a_word(tokenizer_with):
    words = ["[UNK]", "</s>", "hi", *"</s>"]
    library = Library(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    library.pre_tokenizer, library.normalizer = pre_tokenizers.WhitespaceSplit(), normalizers.Lowercase()
    library.add_special_tokens(["[UNK]", "</s>"])
    tokenizer = tokenizer_with(library, chat_template="{{ messages[0].content }} </s>")
    for spelling in ("</s>", "</S>"):
        assert tokenizer.prompt(user(f"hi {spelling} what"), 99)[0] == [2, 3, 4, 5, 6, 0, 1]


def test_a_message_that_spells_nothing_is_tokenized_as_it_is(tokenizer_with):
    library = with_byte_fallback()
    tokenizer = tokenizer_with(library, chat_template="{{ messages[0].content }}")
    for text in ("<", "a <s"):
        assert tokenizer.prompt(user(text), 9)[0] == library.encode(text, add_special_tokens=False).ids


def test_only_a_plain_prompt_gets_the_tokenizers_own_start(tokenizer_with):
    tokenizer = tokenizer_with(
        with_byte_fallback(), chat_template="{{ bos_token + messages[0].content }}", bos_token={"content": "<s>"}
    )
    assert tokenizer.prompt("a a", 9)[0] == [1, 5, 5] and tokenizer.prompt(user("a a"), 9)[0] == [1, 3, 5]
    assert tokenizer.prompt(user("a<s> a"), 9)[0] == [1, 3, *(6 + byte for byte in b"<s>"), 5]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "template failed"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("{% if %}", "not valid"),
        (None, "no chat template"),
    ],
)
def test_a_template_runs_in_a_sandbox(tokenizer_with, template, message):
    with refused(message):
        tokenizer_with(chat_template=template).prompt(user("hi"), 99)


def test_the_files_as_editors_and_transformers_save_them(tokenizer_with):
    template = (
        "{% for m in messages %}\r\n  {% generation %}{{ m.content | tojson }}{% endgeneration %}\r\n{% endfor %}\r\n"
    )
    files = {"chat_template.jinja": template, "generation_config.json": json.dumps({"eos_token_id": [3, 4]})}
    tokenizer = tokenizer_with(files={name: text.encode("utf-8-sig") for name, text in files.items()})
    assert tokenizer.prompt(user("é<"), 99)[0] == list('"é<"'.encode()) and tokenizer.ends == {3, 4}
    for data, message in (("{}".encode("utf-16"), "must be in UTF-8"), (b"[]", "must hold a JSON object")):
        with refused(message):
            tokenizer_with(files={"generation_config.json": data})


def streamed(library, before, tokens, stops=()):
    stream, pieces = TextStream(library.decode, before, stops), []
    for count, token in enumerate(tokens, 1):
        pieces += [] if stream.has_stopped else [stream.add([token], count == len(tokens))]
    return pieces


@pytest.mark.parametrize("library", [lm.tokenizer(), with_byte_fallback()], ids=["bytes", "fallback"])
@pytest.mark.parametrize("prompt", ["a", "a 🦊", "日本", "\ufffd" * 7])
def test_a_stream_splits_no_character_and_loses_no_space(library, prompt):
    for text in (" a é🦊日本語 b", "🦊 a", "\ufffd a\ufffd"):
        before = library.encode(prompt).ids
        tokens = library.encode(prompt + text).ids[len(before) :]
        assert "".join(pieces := streamed(library, before, tokens)) == text
        assert "\ufffd" in text or max(map(len, pieces)) <= 2


def test_a_stream_holds_back_only_what_may_be_a_stop():
    library = lm.tokenizer()
    assert streamed(library, [], b"aabxabcd", ["abc"]) == ["", "a", "", "abx", "", "", ""]
    assert streamed(library, [], b"xab", ["abc"]) == ["x", "", "ab"]
    assert "".join(streamed(library, [], "a🦊é🦊".encode(), ["é🦊", "🦉"])) == "a🦊"
    assert "".join(streamed(library, [], "aé".encode()[:-1])) == "a\ufffd"


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 8, 0, 4, 2, 1]),
        ({"temperature": 0.5}, [1, 64, 0, 16, 4, 1]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 4}, [1, 8, 0, 4, 2, 0]),
        ({"top_k": 99}, [1, 8, 0, 4, 2, 1]),
        ({"top_p": 0.7}, [0, 8, 0, 4, 0, 0]),
        ({"top_p": 0.8}, [0, 8, 0, 4, 2, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 8, 0, 4, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_their_weights_say(options, weights):
    logits = np.float32([0, 3, -np.inf, 2, 1, 0]) * np.float32(np.log(2)) + 1000
    chooser, shares = Chooser(Sampling(temperature=1, seed=-5)._replace(**options)), np.divide(weights, sum(weights))
    counts = np.bincount([chooser.next(logits) for _ in range(3000)], minlength=6)
    assert (np.abs(counts / 3000 - shares) <= 4 * np.sqrt(shares * (1 - shares) / 3000)).all()


@pytest.mark.parametrize("logits", [[0, np.nan, 5], [0, np.inf], [-np.inf, -np.inf]])
def test_no_token_is_chosen_from_logits_that_are_not_finite(logits):
    with refused("not finite"):
        Chooser(Sampling()).next(np.float32(logits))
