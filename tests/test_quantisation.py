"""A quantised base, against transformers + PEFT with the weights that the codes stand for."""

import copy
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from test_adapters import CPU, HONOURED, assert_trains_like, written_by_peft
from tiny import Loaded, assert_close
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model import quantisation
from burnish.model.architecture import Architecture
from burnish.model.lora import Adapter
from burnish.model.placement import Placement
from burnish.model.quantisation import (
    Quantised,
    QuantisedLinear,
    bytes_per_weight,
    quantise_linears,
)
from burnish.model.source import ModelSource
from burnish.model.tuned import TunedModel

pytestmark = pytest.mark.filterwarnings("ignore:The following rank_pattern")
both = pytest.mark.parametrize("quantization", ["8bit", "4bit"])


def round_weights(model, names, quantization):
    with torch.no_grad():
        for layer in map(model.get_submodule, names):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(Quantised.of(quantization, weight).weight(torch.float32))
    return model


def held_bytes(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@both
@pytest.mark.parametrize("inputs", [1, 47, 64, 200])
def test_each_weight_goes_to_the_nearest_level_of_its_block(quantization, inputs, monkeypatch):
    monkeypatch.setattr(quantisation, "_WEIGHTS_AT_ONCE", 400)
    weight = torch.randn(9, inputs, generator=torch.Generator().manual_seed(0))
    weight[3], weight[5, 0] = 0, 40
    levels = torch.arange(-127, 128) / 127
    if quantization == "4bit":  # quantiles of the normal distribution, with an exact zero
        below, above = (torch.linspace(0.9677083, 0.5, n) for n in (8, 9))
        levels = torch.special.ndtri(torch.cat([1 - below, above]))
        levels /= levels.max()
    kernel = Quantised.of(quantization, weight)
    restored = kernel.weight(torch.float32)
    for block, actual in zip(weight.split(64, 1), restored.split(64, 1), strict=True):
        scale = block.abs().amax(1, keepdim=True).clamp(min=1e-30)
        least = (block[..., None] / scale[..., None] - levels).abs().amin(-1)
        assert_close((actual - block).abs() / scale, least)
    torch.testing.assert_close(kernel.weight(torch.bfloat16).float(), restored, atol=0, rtol=0.01)


@both
@pytest.mark.parametrize("case", ["patterns", "first block"])
def test_the_tuned_decoder_samples_and_trains_as_peft(model_folder, tmp_path, quantization, case):
    full = Loaded.of(model_folder("llama-biases"))
    model = TunedModel(full.source, full.shape, full.placement, quantization=quantization)
    rounded = round_weights(full.reference(), full.shape.linear_shapes, quantization)
    reference = written_by_peft(rounded, tmp_path, **HONOURED[case])
    adapter = Adapter.load(tmp_path, full.shape.linear_shapes, CPU)
    assert_trains_like(replace(full, model=model), adapter, reference, quantization == "4bit")


@both
def test_no_unpacked_weight_waits_for_the_backward_pass(quantization, monkeypatch):
    unpack, unpacked = Quantised.weight, []

    def watched(kernel, dtype):
        weight = unpack(kernel, dtype)
        unpacked.append(weakref.ref(weight.untyped_storage()))
        return weight

    monkeypatch.setattr(Quantised, "weight", watched)
    x = torch.randn(3, 64, requires_grad=True)
    result = QuantisedLinear(quantization, torch.randn(8, 64), None)(x)
    assert [storage() for storage in unpacked] == [None]
    result.sum().backward()
    assert [storage() for storage in unpacked] == [None, None]


def general_model(family):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 32}
    extra = {"intermediate_size": 128}
    if family == "gpt2":
        extra = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | extra))
    names = []
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D) and name != "lm_head":
            names.append(name)
            if layer.bias is not None:
                torch.nn.init.normal_(layer.bias, std=0.1)
    return model, names


@both
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_quantised_layers_train_under_peft_and_checkpointing(tmp_path, quantization, family):
    model, names = general_model(family)
    rounded = round_weights(copy.deepcopy(model), names, quantization)
    reference = written_by_peft(rounded, tmp_path, target_modules=names[1:])
    quantise_linears(model, names, quantization, CPU)
    model.activation_checkpointing_enable()
    adapted = PeftModel.from_pretrained(model.to(CPU), tmp_path, is_trainable=True).train()
    ids = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
    outputs = [one(ids, labels=ids, use_cache=False) for one in (adapted, reference)]
    assert_close(outputs[0].logits, outputs[1].logits, 1e-5)
    sum(output.loss for output in outputs).backward()
    for name, weight in reference.named_parameters():
        if weight.requires_grad:
            assert weight.grad.any()
            assert_close(adapted.get_parameter(name).grad, weight.grad, 1e-5)


def test_a_quantised_layer_takes_a_hook_and_a_cast():
    model = torch.nn.Sequential(torch.nn.Linear(70, 8))
    quantise_linears(model, ["0"], "4bit", CPU)
    weight = model[0].weight
    x = torch.randn(2, 3, 70, requires_grad=True)
    model[0].register_forward_hook(lambda layer, inputs, output: output.mul_(2))
    model(x).sum().backward()
    assert_close(x.grad, 2 * weight.sum(0).expand_as(x), 1e-6)
    assert model.to(torch.bfloat16)(x.bfloat16()).dtype == model[0].weight.dtype == torch.bfloat16
    assert torch.equal(model.float()[0].weight, weight)
    assert all(buffer.is_meta for buffer in model.to("meta").buffers())


@both
def test_held_bytes_shrink_as_promised_on_both_paths(quantization, tmp_path):
    model, names = general_model("llama")
    model.save_pretrained(tmp_path)
    count = sum(model.get_submodule(name).weight.numel() for name in names)
    promised = count * bytes_per_weight(quantization)
    assert promised / count == {"8bit": 1.0625, "4bit": 0.5625}[quantization]

    old = [weakref.ref(model.get_submodule(name).weight.untyped_storage()) for name in names]
    before = held_bytes([*model.parameters(), *model.buffers()])
    quantise_linears(model, names, quantization, CPU)
    assert held_bytes([*model.parameters(), *model.buffers()]) == before - 4 * count + promised
    assert all(storage() is None for storage in old)

    source = ModelSource.find(str(tmp_path))
    placement = Placement("cpu", "float32", "plain")
    tuned = TunedModel(source, Architecture.read(source), placement, quantization=quantization)
    kernels = [kernel for block in tuned._decoder.blocks for kernel in block.projections.values()]
    held = [value for kernel in kernels for value in vars(kernel).values()]
    assert held_bytes(filter(torch.is_tensor, held)) == promised


def test_without_bitsandbytes_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    quantisation._bitsandbytes.cache_clear()
    with pytest.raises(InputError, match=r"pip install 'burnish\[quantization\]'"):
        quantisation.check_available()


ON_A_CPU_WITH_BFLOAT16 = """
import ctypes, sys, types
from burnish.model.quantisation import check_available
asked = []
ctypes.CDLL.has_avx512bf16_cpu = lambda library: asked.append(True) or True
kernels = sys.modules["kernels"] = types.ModuleType("kernels")
kernels.get_kernel = lambda *args, **options: print("fetched")
check_available()
assert asked and sys.modules["kernels"] is kernels
"""


def test_importing_bitsandbytes_fetches_nothing_and_prints_nothing():
    result = subprocess.run([sys.executable, "-c", ON_A_CPU_WITH_BFLOAT16], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
