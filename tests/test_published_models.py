"""The forms in which published models come, beside the one that transformers writes today."""

import json
import random

import pytest
from safetensors.torch import load_file, save_file
from tiny import (
    END,
    Loaded,
    assert_close,
    make_tokenizer,
    random_ids,
    reference_logprobs,
    sample_all,
    save_model,
)

import burnish
from burnish.sampler.engine import LocalSampler
from burnish.sampler.protocol import Request
from burnish.types import Sampling


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not ...})
    )


def assert_equals_transformers(folder, **settings):
    loaded, prompt = Loaded.of(folder, **settings), random_ids(random.Random(0), 20)
    sampler = LocalSampler(loaded.model, loaded.compute())
    (turn,) = sample_all(sampler, [Request(prompt, Sampling(1.0, 5))])
    assert_close(turn.sample.logprobs, reference_logprobs(loaded.reference(), turn).tolist())


def test_the_older_spelling_of_rope_and_a_bias_that_qwen2_always_has(tmp_path):
    rope = {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    edit_config(save_model(tmp_path, "qwen2"), rope_parameters=..., attention_bias=True, **rope)
    assert_equals_transformers(tmp_path)


def test_a_tied_table_saved_as_the_head(tmp_path):
    file = save_model(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, file, metadata={"format": "pt"})
    assert_equals_transformers(tmp_path)


def test_a_stale_end_token_in_the_config_does_not_cut_replies(tmp_path):
    edit_config(save_model(tmp_path), eos_token_id=40)
    assert Loaded.of(tmp_path).template.stop_ids == (END,)


def test_a_padding_token_without_an_embedding(project):
    tokenizer, model = make_tokenizer(), save_model(project.folder / "model")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(model)
    project.rows("train", [{"input": "What is <pad>?", "output": "<pad>"}])
    assert burnish.train(project.config, overrides={"model": model}, quiet=True).steps == 4


def test_an_unknown_rope_setting_is_refused(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0, "attn_factor": 0.9}
    edit_config(save_model(tmp_path), rope_parameters=rope)
    with pytest.raises(burnish.InputError, match="attn_factor"):
        Loaded.of(tmp_path, backend="tuned")
