"""On an accelerator, the sampler draws several tokens before it reads any."""

from dataclasses import replace

import pytest
import torch
from test_invariants import mixed_requests
from tiny import END, Loaded, assert_close, make_tokenizer, sample_all
from torch.overrides import TorchFunctionMode

from burnish.sampler.batch import BURSTS, Batch
from burnish.sampler.drawing import _reach, draw
from burnish.sampler.engine import LocalSampler
from burnish.sampler.generation import Generation
from burnish.sampler.protocol import Request
from burnish.types import Sampling


@pytest.mark.parametrize("name", ["qwen3-biases-window", "gpt2"])
def test_bursts_change_no_reply(model_folder, name, monkeypatch):
    loaded = Loaded.of(model_folder(name))
    adapter = loaded.adapter()
    special = [
        Sampling(1.0, 40, stop_ids=(END,), stop_sequences=tuple("abcdefghijkl")),
        Sampling(1.0, 5, top_k=4),
    ]
    requests = mixed_requests(adapter) + [Request((5, 6), one, 1, adapter) for one in special]

    def samples():
        sampler = LocalSampler(
            loaded.model, loaded.compute(sequences=5), tokenizer=make_tokenizer()
        )
        return [turn.sample for turn in sample_all(sampler, requests)]

    singly = samples()
    monkeypatch.setitem(BURSTS, "cpu", BURSTS["accelerator"])
    for found, expected in zip(samples(), singly, strict=True):
        assert replace(found, logprobs=()) == replace(expected, logprobs=())
        assert_close(found.logprobs, expected.logprobs)
    assert singly[-2].stop_sequence and {one.finish_reason for one in singly} == {"stop", "length"}


def test_a_sum_that_rounds_up_across_a_weight_of_zero_does_not_draw_it(monkeypatch):
    cumsum, rounding = torch.Tensor.cumsum, torch.tensor([0, 2**-23, 0, 2**-23])
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda x, dim: cumsum(x, dim) + rounding)
    weights = torch.tensor([[0.5, 0, 0.5, 0]] * 2)
    assert _reach(weights, torch.tensor([[0.5 + 2**-23], [1]]))[0].tolist() == [[2], [2]]


class NoBlockingCopies(TorchFunctionMode):
    """Refuses the usual ways in which a list reaches a device. On CUDA, each of them waits."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.tensor, torch.as_tensor):
            assert "device" not in (options or {})
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            assert not any(isinstance(part, list) for part in index)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("device", ["meta", "cuda"])
@torch.inference_mode()
def test_nothing_waits_for_the_device_within_a_burst(model_folder, device, monkeypatch):
    """The meta device has no values, so reading one is an error there."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this machine has no cuda")
    loaded = Loaded.of(model_folder("qwen3-biases-window"), dtype="bfloat16", device=device)
    batch = Batch(loaded.model, loaded.compute(), serving=False, kept_tokens=0)
    monkeypatch.setattr(batch.decoding, "are_finite", lambda slots: True)
    monkeypatch.setattr(batch, "_decode", lambda rows: None)
    for adapter in (loaded.adapter(), None, loaded.adapter(rank=2)):
        batch.scheduler.waiting.extend(map(Generation, mixed_requests(adapter)))
    batch.step()
    rows = batch.scheduler.running
    fed = [one.next_input for one in rows]
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    set_mode("error")
    try:
        with NoBlockingCopies():
            for ahead in range(3):
                fed = draw(batch.decoding.step(fed), rows, ahead).tokens
    finally:
        set_mode("default")
    assert (fed.device.type, fed.shape) == (device, (48,))
