"""FlexAttention. Without CUDA, gradients are from torch's uncompiled version of it."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_forest import ids
from test_invariants import check_gradient, check_sampler_and_learner_agree
from test_native import assert_near, noise
from tiny import Loaded
from torch.nn.attention import flex_attention as torch_flex

import burnish
from burnish.errors import InputError
from burnish.forest import Forest
from burnish.model import flex_attention, hardware
from burnish.model.backend import Joining
from burnish.model.flex_attention import FlexOperations, block_mask, compiled, why_not_flex
from burnish.model.operations import Operations
from burnish.model.placement import Placement

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:`torch.jit")


@pytest.fixture(scope="module")
def runnable():
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE.type == "cpu":  # where torch has no compiled backward pass, and so refuses any
            patch.setattr(torch_flex, "_validate_device", lambda *tensors: None)
            patch.setattr(flex_attention, "compiled", lambda: torch_flex.flex_attention)
        yield


@st.composite
def problems(draw):
    shared, sequences = (
        draw(st.sampled_from([0, 300])),
        draw(st.lists(ids(1), min_size=1, max_size=6)),
    )
    forest = Forest.of([(9,) * shared + sequence * 30 for sequence in sequences])
    nodes = range(len(forest))
    queries = nodes[: draw(st.integers(1, len(forest)))][:: -draw(st.sampled_from([1, 2, 23]))]
    window = draw(st.none() | st.integers(1, 200))
    return forest, queries[::-1], window, draw(st.sampled_from([None, nodes[::-1]]))


@settings(max_examples=15)
@given(problems(), st.sampled_from([(1, 1, 6), (2, 3, 32)]))
def test_attention_and_its_gradients_are_the_plain_ones(runnable, problem, heads):
    (forest, queries, *_), (kv_heads, group, width) = problem, heads
    q, grad = noise(2, len(queries), kv_heads * group, width).to(DEVICE)
    k, v = noise(len(forest), 2 * kv_heads, width).to(DEVICE).chunk(2, dim=1)

    def results(kind):
        with torch.inference_mode():  # as when the sampler leaves a prompt to the learner
            attention = kind(DEVICE, torch.float32).over_forest(*problem)
            mixed, pull_back = attention(q * 3, k, v)
        return [mixed, *pull_back(grad, k, v)]

    for pair in zip(results(FlexOperations), results(Operations), strict=True):
        assert_near(*pair, 3e-5)


@settings(max_examples=25)
@given(problems())
def test_every_block_with_a_visible_pair_is_listed(problem):
    mask = block_mask(*problem, torch.device("cpu"))
    from_every_pair = torch_flex.create_block_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, "cpu")
    assert (mask.to_dense() >= from_every_pair.to_dense()).all()
    if problem[2] is None:  # and, without a window, no other
        assert torch.equal(mask.to_dense(), from_every_pair.to_dense())


@pytest.mark.skipif(not shutil.which("g++"), reason="torch's compiler needs g++")
def test_one_compiled_kernel_serves_every_length_and_window(monkeypatch):
    monkeypatch.setattr(flex_attention, "compiled", compiled)
    for stance, shared, window in (("default", 300, None), ("fail_on_recompile", 900, 100)):
        forest = Forest.of([(9,) * shared + (reply,) * 200 for reply in range(3)])
        heads = noise(len(forest), 15, 64).to(DEVICE).split([9, 3, 3], dim=1)
        problem = (forest, range(len(forest)), window)
        with torch.compiler.set_stance(stance), torch.inference_mode():
            fused, plain = (
                kind(DEVICE, torch.float32).over_forest(*problem)(*heads)[0]
                for kind in (FlexOperations, Operations)
            )
        assert_near(fused, plain)


def test_replies_skip_each_others_blocks():
    forest = Forest.of([(0,) * 128 + (reply,) * 128 for reply in range(1, 9)])
    mask = block_mask(forest, range(len(forest)), None, None, torch.device("cpu"))
    assert mask.kv_num_blocks.flatten().tolist() == [1] + [2] * 8


def test_invariants_1_and_3(runnable, model_folder, tmp_path):
    loaded = Loaded.of(model_folder("qwen3-biases-window"), "flex", device=DEVICE.type)
    check_sampler_and_learner_agree(loaded, tmp_path)
    check_gradient(loaded, "grpo", tmp_path, packings=[(4096, False), (200, True)])


@pytest.mark.parametrize("kernel", ["flex", "plain"])
def test_the_sampler_rounds_keys_where_the_learner_does(runnable, model_folder, kernel):
    loaded = Loaded.of(model_folder("qwen3-biases-window"), kernel, "bfloat16", DEVICE.type)
    decoding = loaded.model.decoding()
    decoding.add([Joining([], 1)], max_tokens=2)
    for token in (5, 6):
        decoding.step([token])
    keys = decoding._batch.advance([7]).row_cache[0][:, 0, :, :2]
    assert torch.equal(keys, keys.bfloat16().float()) == (kernel == "flex")


def test_a_kernel_is_checked_before_it_is_chosen(runnable, monkeypatch):
    def missing(*arguments, **options):
        raise RuntimeError("Cannot find a working triton installation.")

    def unmasked(*tensors, block_mask, **options):
        return torch_flex.flex_attention(*tensors, **options)

    model = (DEVICE, torch.bfloat16, 9, 3, 64)
    assert why_not_flex.__wrapped__(*model) is None
    for kernel, reason in ((missing, "working triton"), (unmasked, "differ from plain")):
        monkeypatch.setattr(flex_attention, "compiled", lambda kernel=kernel: kernel)
        assert reason in why_not_flex.__wrapped__(*model)


@pytest.mark.parametrize("obstacle", [None, "there is no Triton"])
def test_auto_takes_it_where_it_works_and_asking_elsewhere_is_an_error(tiny, obstacle, monkeypatch):
    monkeypatch.setattr(flex_attention, "why_not_flex", lambda *model: obstacle)
    monkeypatch.setattr("burnish.model.kernels.Plain.runs_on", lambda device, dtype: True)
    monkeypatch.setattr(hardware, "pick_device", lambda wanted: "cuda")
    monkeypatch.setattr(hardware, "free_memory", lambda device: 2**40)
    monkeypatch.setattr(hardware, "_cached_seconds", lambda on, _: on.weight_bytes)
    best = hardware.rank_placements(tiny.shape, "auto", "auto", "auto")[0]
    assert best == Placement("cuda", "bfloat16", "plain" if obstacle else "flex")
    if obstacle:
        with pytest.raises(InputError, match=obstacle):
            hardware.rank_placements(tiny.shape, "auto", "auto", "flex")


def test_it_is_refused_on_a_cpu(project):
    project.configure()
    with pytest.raises(InputError, match="the flex kernel is for CUDA"):
        burnish.train(project.config, overrides={"compute.kernel": "flex", "compute.device": "cpu"})
