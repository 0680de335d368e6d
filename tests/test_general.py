"""Choosing the general path, what it refuses, and what it saves."""

import hashlib
import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_bad_input import edit_model, refused
from test_published_models import assert_equals_transformers, edit_config
from test_train import train
from tiny import (
    IMAGE,
    Loaded,
    assert_close,
    example,
    picture,
    sample_all,
    save_model,
)

import burnish
from burnish.config.schema import ComputeConfig
from burnish.forest import Forest
from burnish.learner.learner import Learner
from burnish.model.backend import Joining
from burnish.model.blueprint import Blueprint
from burnish.model.general import flattening
from burnish.model.lora import Adapter
from burnish.model.source import ModelSource
from burnish.sampler.engine import LocalSampler
from burnish.sampler.protocol import Request
from burnish.types import Sampling


def blueprint(folder, **compute):
    return Blueprint.read(ModelSource.find(str(folder)), ComputeConfig(**compute))


@pytest.mark.parametrize("quantization", [{}, {"compute.quantization": "4bit"}], ids=str)
def test_gpt2_learns_and_the_reason_for_its_backend_is_given(project, model_folder, quantization):
    project.model = model_folder("gpt2")
    project.configure(train="max_steps = 8\nlearning_rate = 0.02")
    verdict = burnish.train(project.config, overrides=quantization, quiet=True)
    assert verdict.tuned.loss < verdict.base.loss / 2
    reason = "general backend (the tuned decoder does not implement gpt2)"
    assert reason in (project.run / "log.txt").read_text()


@pytest.mark.parametrize("quantization", [None, "4bit"])
def test_both_backends_give_one_answer_where_both_run(model_folder, quantization):
    folder, found = model_folder("qwen3-biases-window"), []
    for backend in ("tuned", "general"):
        loaded = Loaded.of(folder, backend=backend, quantization=quantization)
        assert loaded.model.shares_prefixes == (backend == "tuned")
        learner = Learner(loaded.model, loaded.adapter(), loaded.compute())
        found += learner.logprobs([example((range(5, 30), range(40, 50)))], learner.adapter)
    assert_close(*found)


def test_routers_towers_and_heads_are_not_adapted(model_folder):
    experts = blueprint(model_folder("mixtral"))
    assert "experts are not adapted" in experts.reason
    assert {name.split(".")[3] for name in experts.shape.linear_shapes} == {"self_attn"}
    layers = blueprint(model_folder("smolvlm")).shape.linear_shapes
    assert len(layers) == 14
    assert all(name.startswith("model.text_model.layers.") for name in layers)


def test_a_checkpointed_pass_keeps_little_and_is_recomputed_with_its_own_adapter(model_folder):
    loaded, forest = Loaded.of(model_folder("gpt2")), Forest.of([tuple(range(4, 200))])
    some_layers = dict(list(loaded.shape.linear_shapes.items())[2:5])
    other = Adapter.create(some_layers, 2, 9, 1, loaded.model.device)
    gradients, kept = [], []

    def count(tensor):
        kept[-1] += tensor.nbytes
        return tensor

    for checkpointing in (False, True):
        adapter = loaded.adapter()
        weights = [weight.requires_grad_() for weight in adapter.weights.values()]
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            hidden = loaded.model.hidden(forest, [9, 150], adapter, checkpointing)
        for between in (None, other):
            loaded.model.hidden(forest, [9], between, checkpointing)
        gradients.append(torch.autograd.grad(hidden[:, 0].sum(), weights))
    torch.testing.assert_close(*gradients)
    assert kept[1] < kept[0] / 5


def test_a_sequence_that_starts_another_needs_no_pass_and_little_is_padding():
    long = tuple(range(40))
    forest = Forest.of([long[:20], long, (*long[:37], 99), (7, 8)])
    batches = list(flattening.flatten(forest, range(len(forest))))
    assert [[len(flat.ids) for flat in batch] for batch in batches] == [[40, 38], [2]]
    given = [node for batch in batches for flat in batch for node in flat.places]
    assert sorted(given) == list(range(len(forest)))


@pytest.mark.parametrize(("room", "passes"), [(10**6, 2), (0, 2 + 8)])
def test_an_image_is_encoded_once_for_a_group_and_its_update(
    model_folder, monkeypatch, room, passes
):
    loaded, seen = Loaded.of(model_folder("smolvlm")), []
    tower = transformers.Idefics3VisionTransformer
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *a, **k: seen.append(1) or forward(*a, **k))
    monkeypatch.setattr("burnish.model.general.vision.REMEMBERED_BYTES", room)
    requests = [
        Request((*picture("idefics3", seed % 2), 9), Sampling(2.0, 5), seed) for seed in range(8)
    ]
    turns = sample_all(LocalSampler(loaded.model, loaded.compute()), requests)
    Learner(loaded.model, loaded.adapter(), loaded.compute()).logprobs(
        [example(turn) for turn in turns], None
    )
    assert len(seen) == passes


@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-vl", "gemma3-vl"])
@torch.no_grad()
def test_a_reply_that_holds_the_placeholder_is_trained_as_it_was_sampled(model_folder, name):
    loaded = Loaded.of(model_folder(name))
    prompt, reply = picture(loaded.shape.family, 1), (9, IMAGE, 10)
    nodes, decoding = range(len(prompt)), loaded.model.decoding()
    decoding.prefill(Forest.of([prompt]), nodes, nodes, [None] * len(prompt))
    decoding.add([Joining(nodes, 1)], 3)
    sampled = torch.cat([decoding.step([token]) for token in reply])
    at = range(len(prompt), len(prompt) + 3)
    hidden = loaded.model.hidden(Forest.of([prompt + reply]), at, None, False)
    assert_close(loaded.model.logits(hidden)[0], sampled)


def test_a_model_that_cannot_see_is_not_shown_images(model_folder):
    forest = Forest.of([picture("idefics3", 1)])
    with pytest.raises(burnish.InputError, match="does not take images"):
        Loaded.of(model_folder("gpt2")).model.hidden(forest, [0], None, False)


def test_a_model_without_attention_samples_from_its_state(tmp_path, capsys):
    assert_equals_transformers(save_model(tmp_path, "mamba"))
    assert "Sampling will be slow" not in capsys.readouterr().err


def test_a_model_without_a_cache_samples_correctly_and_says_that_it_is_slow(tmp_path, capsys):
    assert_equals_transformers(save_model(tmp_path, "openai-gpt"))
    assert "Sampling will be slow" in capsys.readouterr().err


def test_a_context_ends_where_longrope_would_move_the_tokens_already_read(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_type": "longrope"}
    settings = {"original_max_position_embeddings": 64, "pad_token_id": 3}
    save_model(tmp_path, "phi3", rope_parameters={**factors, "rope_theta": 500.0}, **settings)
    assert blueprint(tmp_path).shape.max_context == 64


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bert", "architectures": None}, "not a causal.*tokens ahead"),
        ({"model_type": "t5", "architectures": None}, "not a causal.*encoder-decoder"),
        ({"model_type": "vit", "architectures": None}, "not a causal.*no class"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "not a causal.*Classification"),
        ({"model_type": "gpt99"}, "knows no 'gpt99'"),
        ({"model_type": ["gpt2"]}, "not a transformers model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "stored quantised"),
        ({"n_head": 5}, "divisible"),
        ({"n_layer": 3}, "lack transformer.h.2"),
        ({"n_layer": 1}, "no use for transformer.h.1"),
        ({"n_inner": 64}, "has shape"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
        ({"n_embd": 65536, "n_layer": 40}, "needs about [\\d,.]+ GB.*4bit"),
    ],
    ids=str,
)
def test_a_config_that_no_backend_can_honour(project, model_folder, changes, cause):
    project.model = model_folder("gpt2")
    edit_model(project, **changes)
    refused(project, cause)


def test_damaged_or_incomplete_weights_are_never_filled_in(project, model_folder):
    project.model = model_folder("mixtral")
    edit_model(project)
    file = project.model / "model.safetensors"
    tensors = load_file(file)
    one_expert = [name for name in tensors if "layers.1." in name and "experts.2" in name]
    assert one_expert
    for gone in (one_expert[:1], one_expert, ["model.norm.weight"]):
        save_file(
            {name: tensors[name].clone() for name in tensors.keys() - gone},
            file.with_suffix(".new"),
        )
        file.with_suffix(".new").replace(file)
        refused(project, "weights do not match|cannot load")
    file.unlink()
    file.write_text("half")
    refused(project, "damaged")


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("gpt2", {"compute.backend": "tuned"}, "does not implement gpt2"),
        ("gpt2", {"compute.kernel": "onednn"}, "the general backend"),
        ("smollm2", {"compute.kernel": "onednn", "compute.quantization": "8bit"}, "quantised"),
    ],
)
def test_a_setting_that_cannot_act(project, model_folder, name, overrides, cause):
    place = f"--set {next(iter(overrides))}"
    refused(project, cause, place, overrides={"model": model_folder(name), **overrides})


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, cache=None, position_ids=None, **more):
        output = super().forward(input_ids, cache=cache, position_ids=position_ids, **more)
        logits = output.logits
        output.logits = {logits}
        return output
"""


@pytest.fixture
def with_own_code(project, monkeypatch):
    modules = str(project.folder / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)

    def write(logits, module):
        classes = {"AutoConfig": "OwnConfig", "AutoModelForCausalLM": "OwnModel"}
        auto_map = {auto: f"{module}.{name}" for auto, name in classes.items()}
        edit_model(project, model_type="own", architectures=["OwnModel"], auto_map=auto_map)
        code = OWN_CODE.format(mark=str(project.folder / "ran"), logits=logits)
        return project.write(f"model/{module}.py", code)

    return write


def test_a_models_own_code_runs_only_when_it_is_trusted(project, with_own_code, monkeypatch):
    code = with_own_code("2 * (logits / 2).tanh() + logits", "own")
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked a question"))
    refused(project, "its own Python code.*trust_remote_code = true")
    assert not (project.folder / "ran").exists()
    assert train(project, trust_remote_code=True).steps == 4
    assert (project.folder / "ran").exists()
    assert_equals_transformers(project.model, trusted=True)

    source = ModelSource.find(str(project.model), trusted=True)
    before = source.digest()
    code.write_text("# changed\n" + code.read_text())
    assert source.digest() != before
    edit_config(project.model, auto_map={"AutoConfig": "other/repository--own.OwnConfig"})
    with pytest.raises(burnish.InputError, match="no commit pins"):
        Blueprint.read(source, ComputeConfig())


@pytest.mark.parametrize(
    ("module", "logits", "cause"),
    [
        ("behind", "logits.cumsum(1)", "do not follow from the input of its head"),
        ("ahead", "logits.flip(1)", "not a causal.*tokens after it"),
        ("broken", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_model_that_fails_its_trial_is_refused(project, with_own_code, module, logits, cause):
    with_own_code(logits, module)
    with pytest.raises(burnish.InputError, match=cause):
        Loaded.of(project.model, trusted=True)


def test_only_the_files_that_a_model_uses_count_towards_its_digest(model_folder, tmp_path):
    text, seeing = (shutil.copytree(model_folder(n), tmp_path / n) for n in ("smollm2", "smolvlm"))
    files = sorted(text.iterdir())
    released = hashlib.sha256(b"".join(hashlib.sha256(f.read_bytes()).digest() for f in files))
    before = ModelSource.find(str(seeing)).digest()
    for folder in (text, seeing):
        for name in ("preprocessor_config.json", "chat_template.json", "train.py"):
            (folder / name).write_text(json.dumps({}))
    assert ModelSource.find(str(text)).digest() == released.hexdigest()
    assert ModelSource.find(str(seeing)).digest() != before


def test_a_models_module_cannot_fetch_kernels_when_it_is_imported(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("kernels.get_kernel", lambda *args, **_: asked.append(args) or 1 / 0)
    (tmp_path / "config.json").write_text('{"model_type": "gpt_neo"}')
    assert "transformers.models.gpt_neo.modeling_gpt_neo" not in sys.modules
    assert Blueprint.read(ModelSource.find(str(tmp_path)), ComputeConfig()).backend == "general"
    assert not asked
