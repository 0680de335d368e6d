"""Adapters that PEFT wrote: honoured exactly, or refused by name."""

import json
import random
import warnings
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from tiny import Loaded, assert_close, example, random_ids, reference_logprobs, sample_all
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from burnish.algorithms.sft import Sft
from burnish.errors import InputError
from burnish.learner.learner import Learner
from burnish.model.kernels import KERNELS
from burnish.model.lora import CONFIG_FILE, WEIGHTS_FILE, Adapter
from burnish.model.source import ModelSource
from burnish.sampler.engine import LocalSampler
from burnish.sampler.protocol import Request
from burnish.types import Sampling

pytestmark = pytest.mark.filterwarnings("ignore:The following rank_pattern")
CPU = torch.device("cpu")
HONOURED = {
    "query and value": {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.1},
    "first block": {"target_modules": ["up_proj", "k_proj"], "layers_to_transform": [0]},
    "last layer": {"target_modules": r".*\.1\.mlp\.down_proj"},
    "rslora": {"target_modules": "all-linear", "exclude_modules": ["o_proj"], "use_rslora": True},
    "patterns": {
        "target_modules": "all-linear",
        "use_rslora": True,
        # The first match wins, and "proj" ends no name at a dot.
        "rank_pattern": {"proj": 9, "k_proj": 2, "^model.layers.1.*": 6, "0.mlp.up_proj": 1},
        "alpha_pattern": {"v_proj": 3, "layers.0.self_attn.[qv]_proj": 20},
    },
}


def written_by_peft(model, folder, **options):
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if ".lora_B." in name:
                weight.normal_(std=0.05)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def adapted_layers(model):
    modules = model.get_base_model().named_modules()
    return {name for name, module in modules if isinstance(module, LoraLayer)}


def edit_config(folder, **changes):
    path = folder / CONFIG_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(tiny, folder):
    with pytest.raises(InputError) as caught:
        Adapter.load(folder, tiny.shape.linear_shapes, CPU)
    assert str(folder) in caught.value.where and caught.value.mend
    return caught.value.cause


def assert_trains_like(loaded, adapter, reference, checkpointing=False):
    """The sampler's and the learner's logprobs, and the gradient, against PEFT's."""
    rng = random.Random(0)
    sampler = LocalSampler(loaded.model, loaded.compute())
    requests = [Request(random_ids(rng, 3 + n), Sampling(1.0, 6), n, adapter) for n in range(3)]
    turns = sample_all(sampler, requests)
    examples = [example(turn) for turn in turns]
    learner = Learner(loaded.model, adapter, loaded.compute(checkpointing=checkpointing))
    expected = [reference_logprobs(reference, turn) for turn in turns]
    for turn, logprobs in zip(turns, expected, strict=True):
        assert_close(turn.sample.logprobs, logprobs)
    learner.backward(examples, Sft().loss)
    (-torch.cat(expected).mean()).backward()
    gradients = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
        for name, weight in reference.named_parameters()
        if weight.requires_grad
    }
    assert gradients.keys() == learner.weights.keys()
    for name, gradient in gradients.items():
        assert gradient.any()
        assert_close(learner.weights[name].grad, gradient)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("case", HONOURED)
def test_pefts_adapter_samples_and_trains_as_in_peft(model_folder, tmp_path, case, kernel):
    if not KERNELS[kernel].runs_on(CPU, torch.float32):
        pytest.skip(f"{kernel} does not run here")
    loaded = Loaded.of(model_folder("llama-biases"), kernel)
    reference = written_by_peft(loaded.reference(), tmp_path, **HONOURED[case])
    adapter = Adapter.load(tmp_path, loaded.shape.linear_shapes, CPU)
    assert set(adapter.layers) == adapted_layers(reference)
    assert adapter.lora_dropout == HONOURED[case].get("lora_dropout", 0)
    assert_trains_like(loaded, adapter, reference, checkpointing=kernel == "plain")


@pytest.mark.parametrize("case", HONOURED)
def test_pefts_adapter_survives_a_save(tiny, tmp_path, case):
    original = written_by_peft(tiny.reference(), tmp_path / "peft", **HONOURED[case])
    adapter = Adapter.load(tmp_path / "peft", tiny.shape.linear_shapes, CPU)
    again = tiny.reference(adapter, tmp_path).eval()
    ids = torch.tensor([[5, 9, 33, 70]])
    assert adapted_layers(again) == adapted_layers(original)
    assert torch.equal(again(ids).logits, original(ids).logits)
    assert Adapter.load(tmp_path, tiny.shape.linear_shapes, CPU).peft_config == adapter.peft_config


def test_a_llama_adapter_on_every_block_has_short_targets(tiny, tmp_path):
    replace(tiny.adapter(), alpha=3.0).save(tmp_path, tiny.source)
    config = json.loads((tmp_path / CONFIG_FILE).read_text())
    assert config["target_modules"] == [
        f"{x}_proj" for x in ["down", "gate", "k", "o", "q", "up", "v"]
    ]
    assert repr(config["lora_alpha"]) == "3"


# Deep enough for PEFT to shorten the list of targets by itself.
SMALL = {"hidden_size": 16, "num_hidden_layers": 5, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 32, "intermediate_size": 24, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "settings", "inside"),
    [
        ("gpt2", {**SMALL, "vocab_size": 32}, "transformer.h."),
        (
            "qwen3_moe",  # its dense layers and its experts share their names
            {**TEXT, "num_experts": 8, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
            "model.layers.",
        ),
        (
            "llava",
            {"text_config": TEXT, "vision_config": {**SMALL, "intermediate_size": 8}},
            "model.language_model.",
        ),
    ],
)
def test_peft_adapts_exactly_the_saved_layers(tmp_path, family, settings, inside):
    config = AutoConfig.for_model(family, **settings)
    kind = AutoModelForImageTextToText if family == "llava" else AutoModelForCausalLM
    model = kind.from_config(config)
    model.save_pretrained(tmp_path / "model")
    shapes = {
        name: tuple(layer.weight.shape)[:: -1 if isinstance(layer, Conv1D) else 1]
        for name, layer in model.named_modules()
        if name.startswith(inside) and isinstance(layer, torch.nn.Linear | Conv1D)
    }
    adapter = Adapter.create(shapes, 2, 4, 0, CPU)
    adapter.save(tmp_path, ModelSource.find(str(tmp_path / "model")))
    with warnings.catch_warnings(action="error", category=UserWarning):
        adapted = PeftModel.from_pretrained(model, tmp_path)
    assert adapted_layers(adapted) == set(shapes)
    assert Adapter.load(tmp_path, shapes, CPU).layers == list(shapes)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora (DoRA)"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, 'bias = "all"'),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"alora_invocation_tokens": [0]}, "aLoRA"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"target_parameters": ["mlp.up_proj.weight"]}, "target_parameters"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embedding or the head (model.embed_"),
        ({"target_modules": ["q_proj", "lm_head"]}, "embedding or the head (lm_head)"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_changes_the_result_is_refused_by_name(tiny, tmp_path, options, named):
    written_by_peft(tiny.reference(), tmp_path, **{"target_modules": ["q_proj"]} | options)
    assert named in refusal(tiny, tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"r": 8}, "declared rank of 8"),
        ({"rank_pattern": {"v_proj": 2}}, "v_proj.lora_A.weight has shape (4, 32)"),
        ({"target_modules": ["q_proj"]}, "k_proj, which its config does not target"),
        ({"layers_to_transform": 1}, "layers.0.self_attn.q_proj, which its config does not"),
        ({"r": "4"}, "r: Input should be a valid integer"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "not a regular expression"),
        ({"layers_to_transform": 0, "layers_pattern": "(?P<idx>h)"}, "layers_pattern"),
        ({"target_modules": "*"}, "target_modules"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tiny, tmp_path, changes, named):
    tiny.adapter().save(tmp_path, tiny.source)
    edit_config(tmp_path, **changes)
    assert named in refusal(tiny, tmp_path)


def test_unknown_options_that_are_not_set_are_let_through(tiny, tmp_path):
    tiny.adapter().save(tmp_path, tiny.source)
    edit_config(tmp_path, use_next_years_idea=False, idea_config=None, rank_pattern=None)
    assert Adapter.load(tmp_path, tiny.shape.linear_shapes, CPU).rank == 4


UP = "base_model.model.model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{UP}.lora_B.weight": torch.full((48, 4), torch.inf)}, "not finite"),
        ({f"{UP}.lora_B.weight": torch.zeros(48, 4, dtype=torch.int8)}, "floating-point"),
        ({f"{UP}.lora_B.weight": torch.zeros(64, 4)}, "need (48, 4)"),
        ({f"{UP}.lora_B.weight": None}, "lacks model.layers.1.mlp.up_proj.lora_B"),
        ({f"{UP}.lora_{x}.weight": None for x in "AB"}, "lacks model.layers.1.mlp.up_proj.lora_A"),
        ({f"{UP}.lora_B.bias": torch.zeros(48)}, "lora_B.bias, which is not a LoRA factor"),
        ({UP.replace("1", "2") + ".lora_A.weight": torch.zeros(4, 32)}, "adapts model.layers.2"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tiny, tmp_path, changes, named):
    tiny.adapter().save(tmp_path, tiny.source)
    tensors = load_file(tmp_path / WEIGHTS_FILE) | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, tmp_path / WEIGHTS_FILE)
    assert named in refusal(tiny, tmp_path)


def test_pickled_weights_are_refused(tiny, tmp_path):
    tiny.adapter().save(tmp_path, tiny.source)
    (tmp_path / WEIGHTS_FILE).rename(tmp_path / "adapter_model.bin")
    assert "adapter_model.bin" in refusal(tiny, tmp_path)
