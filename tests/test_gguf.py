"""GGUF exports, in a real llama.cpp, against transformers + PEFT."""

import json
import sys
from itertools import product

import gguf
import pytest
import torch
from llama_server import SERVER, serving
from safetensors.torch import load_file, save_file
from tiny import (
    ARCHITECTURES,
    CHATML,
    END,
    OTHER_END,
    SPECIAL,
    Loaded,
    assert_close,
    rope,
    save_model,
)
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import burnish
from burnish import InputError

needs_llama = pytest.mark.skipif(not SERVER, reason="llama.cpp is not installed: see .ci/run")

HELLO = [{"role": "user", "content": "Is 7 small?"}]
TEXTS = [
    "It's 12345 o'clock, and they'LL say yes:\n\n  42 + 7  = 49.\n",
    "naïve café, 日本語 🙂\ttabs   and  spaces ",
    "def fooBar(x_1):\r\n    return 'a/b'/\n# HTMLParser",
]
WINDOWS = {"qwen2-window-yarn": 60, "mistral-window": 60}
MODELS = {
    **{name: (name, {}) for name in ARCHITECTURES.keys() - {"qwen3-biases-window"}},
    **{name: (name, {"sliding_window": size}) for name, size in WINDOWS.items()},
}


def adapted(tmp_path, name="smollm2", tokenizer=None, **changes):
    """The loaded base, and PEFT's model with an adapter, which is saved in `adapter`."""
    folder = save_model(tmp_path / "model", name, **changes)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    loaded = Loaded.of(folder)
    (tmp_path / "adapter").mkdir()
    return loaded, loaded.reference(loaded.adapter(rank=8, alpha=32), tmp_path / "adapter")


def export(tmp_path, **options):
    result = burnish.export(
        tmp_path / "adapter", tmp_path / "out", format="gguf", quiet=True, **options
    )
    return result, result.path / "model.gguf"


@torch.no_grad()
def greedy(reference, ids, most, barred):
    tokens, logprobs = [], []
    while len(tokens) < most:
        row = reference(torch.tensor([[*ids, *tokens]])).logits[0, -1].log_softmax(-1)
        tokens.append(int(row.index_fill(0, torch.tensor(barred), -torch.inf).argmax()))
        logprobs.append(float(row[tokens[-1]]))
    return tokens, logprobs


def assert_same_reply(llama, loaded, reference, most=16, tolerance=1e-4):
    """Of ASCII only: llama.cpp fails a reply whose random bytes are not UTF-8."""
    texts = (loaded.template.decode([id_]) for id_ in range(loaded.shape.vocabulary))
    barred = [id_ for id_, text in enumerate(texts) if text in ("", "\ufffd", *SPECIAL)]
    question = (loaded.template.prompt(HELLO).ids, most, barred)
    (tokens, logprobs), expected = llama.greedy(*question), greedy(reference, *question)
    assert tokens == expected[0]
    assert_close(logprobs, expected[1], tolerance)
    with reference.disable_adapter():
        assert greedy(reference, *question)[0] != tokens


@needs_llama
@pytest.mark.parametrize("case", sorted(MODELS))
def test_the_greedy_reply_is_pefts(tmp_path, case):
    name, changes = MODELS[case]
    loaded, reference = adapted(tmp_path, name, **changes)
    result, file = export(tmp_path)
    with serving(file) as llama:
        assert_same_reply(llama, loaded, reference)
        prompt = llama.post("/apply-template", messages=HELLO)["prompt"]
        assert llama.tokenize(prompt, add_special=True) == list(loaded.template.prompt(HELLO).ids)
        declared = llama.client.get("/v1/models").json()["data"][0]["meta"]["n_ctx_train"]
    assert declared == WINDOWS.get(case, 512)
    assert any("sliding window" in line for line in result.warnings) == (case in WINDOWS)


@needs_llama
def test_a_tied_table_saved_as_the_head_and_rows_without_a_token(tmp_path):
    loaded, reference = adapted(tmp_path, vocab_size=272)
    stored = load_file(path := tmp_path / "model/model.safetensors")
    stored["lm_head.weight"] = stored.pop("model.embed_tokens.weight")
    save_file(stored, path.with_name("moved"), metadata={"format": "pt"})
    path.with_name("moved").replace(path)
    with serving(export(tmp_path)[1]) as llama:
        assert_same_reply(llama, loaded, reference)


@needs_llama
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_types_load_and_stay_close(tmp_path, dtype):
    loaded, reference = adapted(tmp_path)
    result, file = export(tmp_path, dtype=dtype)
    kinds = {(len(one.shape), one.tensor_type.name) for one in gguf.GGUFReader(file).tensors}
    assert kinds == {(1, "F32"), (2, {"bfloat16": "BF16", "float16": "F16"}[dtype])}
    assert 1e-5 < result.rounding.error < 0.01
    with serving(file) as llama:
        assert_same_reply(llama, loaded, reference, most=3, tolerance=0.1)


@needs_llama
def test_an_own_template_and_its_end_of_turn_are_in_the_file(tmp_path):
    adapted(tmp_path)
    own = CHATML.replace("<|end|>", "<|other_end|>").replace("{{ bos_token }}", "")
    (tmp_path / "adapter/chat_template.jinja").write_text(own)
    with serving(export(tmp_path)[1]) as llama:
        prompt = llama.post("/apply-template", messages=HELLO)["prompt"]
        assert prompt == "<|start|>user\nIs 7 small?<|other_end|>\n<|start|>assistant\n"
        assert llama.tokenize(prompt, add_special=True) == llama.tokenize(prompt)
        for stop in (END, OTHER_END):
            forced = llama.post("/completion", prompt=prompt, n_predict=3, logit_bias=[[stop, 99]])
            assert (forced["stop_type"], forced["tokens_predicted"]) == ("eos", 1)


def wrapped(tokenizer):
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken("<tool_call>", normalized=False)])
    marks = {"bos_token": "<|bos|>", "eos_token": "<|end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHATML, **marks)


def byte_level(*splits, by_word=False, whole_words=False, normalizer=None):
    """Its merges are learned from unsplit text, so that a wrong way to split shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": SPECIAL, "initial_alphabet": pre.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(
        vocab_size=400, max_token_length=4, show_progress=False, **options
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    last = pre.ByteLevel(add_prefix_space=False, use_regex=by_word)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.Sequence([*splits, last]), decoders.ByteLevel()
    tokenizer.model.ignore_merges = whole_words
    if normalizer:
        tokenizer.normalizer = normalizer
    return wrapped(tokenizer)


def split(pattern):
    return pre.Split(Regex(pattern), "isolated")


def sentencepiece(scheme=None, merges=slice(None)):
    """As transformers converts one: every way to join two pieces is a merge."""
    letters = [*"▁abcdehilorsty"]
    words = ["ay", "▁s", "es", "ye", "▁y", "yes", "▁say", "he", "th", "the", "▁▁", "ll", "▁yes"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *words, *letters]
    joins = [
        (a, b) for word in words for a, b in product(words + letters, repeat=2) if a + b == word
    ]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, joins[merges], byte_fallback=True))
    if scheme:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    return wrapped(tokenizer)


def with_greedy_token():
    tokenizer = byte_level(by_word=True)
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True)])
    return tokenizer


TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKENIZERS = {
    "gpt-2": lambda: byte_level(by_word=True),
    "smollm": lambda: byte_level(pre.Digits(individual_digits=True), by_word=True),
    "qwen2": lambda: byte_level(split(PRETOKENIZE_REGEX), normalizer=normalizers.NFC()),
    "llama-bpe": lambda: byte_level(split(TikTokenConverter().pattern), whole_words=True),
    "tekken": lambda: byte_level(split(TEKKEN), whole_words=True),
    "sentencepiece": sentencepiece,
    "sentencepiece, one space": lambda: sentencepiece("first"),
}
INDESCRIBABLE = {
    "splits text": lambda: byte_level(pre.Punctuation(), by_word=True),
    "normalises text": lambda: byte_level(by_word=True, normalizer=normalizers.Lowercase()),
    "spacing around <mask>": with_greedy_token,
    "adds spaces": lambda: sentencepiece("always"),
    "scores cannot express": lambda: sentencepiece(merges=slice(1, None)),
}


@needs_llama
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_text_becomes_the_same_tokens(tmp_path, kind):
    tokenizer = TOKENIZERS[kind]()
    adapted(tmp_path, tokenizer=tokenizer, vocab_size=416)
    with serving(export(tmp_path)[1]) as llama:
        for text in TEXTS:
            marked = f"<|start|>{text}<tool_call> {text}<|end|>"
            assert llama.tokenize(marked) == tokenizer.encode(marked, add_special_tokens=False)


@pytest.mark.parametrize("cause", INDESCRIBABLE)
def test_a_tokenizer_that_cannot_be_described_is_refused(tmp_path, cause):
    adapted(tmp_path, tokenizer=INDESCRIBABLE[cause](), vocab_size=416)
    with pytest.raises(InputError, match=f"its tokenizer .*{cause}"):
        export(tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gpt2", {}, r"not a plain Llama.*\(gpt2\)"),
        ("qwen3-biases-window", {}, "implement its attention_bias"),
        ("qwen2", ARCHITECTURES["llama3"][1], "implement its llama3 rope"),
        (
            "qwen3",
            rope("yarn", factor=4.0, original_max_position_embeddings=128, beta_fast=8),
            "implement its YaRN setting beta_fast",
        ),
    ],
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_refused(tmp_path, name, changes, cause):
    adapted(tmp_path, name, **changes)
    with pytest.raises(InputError, match=cause):
        export(tmp_path)


def test_end_tokens_that_do_not_fit_are_named(tmp_path):
    adapted(tmp_path)
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [0, 2, 3]}))
    (warning,) = export(tmp_path)[0].warnings
    assert "Add '<|other_end|>' as a stop string" in warning


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match=r"pip install 'burnish\[gguf\]'"):
        export(tmp_path)
