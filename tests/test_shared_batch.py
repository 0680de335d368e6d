"""Requests with different adapters, salts and fates in one batch, as in a server."""

import asyncio
import random
import weakref
from dataclasses import replace
from functools import cache

import pytest
import torch
from test_invariants import STOPS
from tiny import END, Loaded, assert_close, random_ids, reference_logprobs, sample_all

from burnish.errors import RunError
from burnish.model.decoder import Decoder
from burnish.model.placement import Placement
from burnish.model.reply_batch import ReplyBatch
from burnish.sampler.batch import BURSTS
from burnish.sampler.engine import LocalSampler
from burnish.sampler.protocol import Request
from burnish.types import Sampling

TUNED = "qwen3-biases-window"


@pytest.fixture(scope="module")
def load(model_folder):
    @cache
    def load(name, kernel="plain", dtype="float32", device="cpu"):
        if device == "cuda" and not torch.cuda.is_available():
            pytest.skip("this machine has no cuda")
        if device == "cpu" and (obstacle := Placement(device, dtype, kernel).obstacle()):
            pytest.skip(obstacle)
        return Loaded.of(model_folder(name), kernel, dtype, device)

    return load


def spy(monkeypatch, owner, method, note):
    """What `note` makes of the arguments of each call."""
    notes, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *a: notes.append(note(*a)) or original(*a))
    return notes


def unlike_adapters(loaded):
    """The base, two ranks, and one that has only some of the layers."""
    whole = loaded.adapter(seed=3, rank=9)
    some = {
        name: w for name, w in whole.weights.items() if name.split(".lora_")[0] in whole.layers[::3]
    }
    return [
        None,
        loaded.adapter(seed=1),
        loaded.adapter(seed=2, rank=1),
        replace(whole, weights=some),
    ]


def requests_for(adapters):
    """Neighbours differ in their adapters, and each adapter has twins that agree throughout."""
    rng = random.Random(0)
    system = random_ids(rng, 9)
    prompts = [system + random_ids(rng, 2), (7,), system + random_ids(rng, 25)]
    return [
        Request(prompt, Sampling(temperature, 9, 0, STOPS), rng.getrandbits(32), adapter)
        for prompt, temperature in zip([prompts[0], *prompts], (0.0, 0.0, 1.0, 0.7), strict=True)
        for adapter in adapters
    ]


def outcomes(sampler, requests):
    async def gather():
        return await asyncio.gather(*map(sampler.sample, requests), return_exceptions=True)

    return asyncio.run(gather())


def assert_as_alone(loaded, requests, samples, tolerance=1e-4):
    for request, sample in zip(requests, samples, strict=True):
        (alone,) = sample_all(LocalSampler(loaded.model, loaded.compute()), [request])
        assert sample.tokens == alone.sample.tokens
        assert_close(sample.logprobs, alone.sample.logprobs, tolerance)


@pytest.mark.parametrize(
    ("model", "burst", "tolerance"),
    [
        ((TUNED,), 1, 1e-4),
        ((TUNED,), 8, 1e-4),
        ((TUNED, "onednn"), 1, 1e-4),
        ((TUNED, "native"), 1, 1e-4),
        ((TUNED, "native", "int16"), 1, 2e-2),
        ((TUNED, "plain", "float32", "cuda"), 8, 1e-4),
        ((TUNED, "flex", "float32", "cuda"), 8, 1e-4),
        (("gpt2",), 1, 1e-4),
        (("qwen3.5",), 1, 1e-4),
        (("qwen3-moe",), 1, 1e-4),
    ],
    ids=str,
)
def test_1_holds_for_each_adapter_in_a_batch(load, model, burst, tolerance, tmp_path, monkeypatch):
    monkeypatch.setitem(BURSTS, "cpu", burst)
    loaded = load(*model)
    adapters = unlike_adapters(loaded)
    requests = requests_for(adapters)
    sampler = LocalSampler(loaded.model, loaded.compute(budget=32, sequences=10))
    rows = spy(monkeypatch, sampler._batch.decoding, "step", len)
    turns = sample_all(sampler, requests)
    assert max(rows) == 10
    for index, adapter in enumerate(adapters):
        reference = loaded.reference(adapter, tmp_path)
        for turn in turns[index :: len(adapters)]:
            assert_close(turn.sample.logprobs, reference_logprobs(reference, turn), tolerance)


def test_a_model_with_a_layer_for_each_expert_takes_one_adapter_at_a_time(
    model_folder, monkeypatch
):
    def one_row_at_a_time(self, x):
        return torch.cat([self.c_proj(self.act(self.c_fc(row))) for row in x.split(1)])

    monkeypatch.setattr("transformers.models.gpt2.modeling_gpt2.GPT2MLP.forward", one_row_at_a_time)
    loaded = Loaded.of(model_folder("gpt2"))
    assert not loaded.model.decoding().mixes_adapters
    requests = requests_for(unlike_adapters(loaded))[:4]
    assert_as_alone(
        loaded, requests, outcomes(LocalSampler(loaded.model, loaded.compute()), requests)
    )


def test_all_adapters_share_each_pass_and_each_is_fused_once(tiny, monkeypatch):
    sampler, adapters = LocalSampler(tiny.model, tiny.compute()), unlike_adapters(tiny)
    passes = spy(monkeypatch, Decoder, "forward", lambda _, tokens, *rest: len(tokens))
    fused = spy(monkeypatch, Decoder, "fuse", lambda _, adapter: adapter)
    requests = [Request((5, 6, 7), Sampling(0.0, 3), 0, adapter) for adapter in adapters * 2]
    sample_all(sampler, requests)
    sample_all(sampler, requests)
    assert passes == [2 * 4, *[4] * 6]
    assert fused == adapters[1:]


def test_salts_share_neither_prefixes_nor_rows(tiny, monkeypatch):
    sampler = LocalSampler(tiny.model, tiny.compute())
    passes = spy(monkeypatch, Decoder, "forward", lambda _, tokens, *rest: len(tokens))
    for salts in ("a", "a", "b"), ("b", ""):
        sample_all(sampler, [Request((5,) * 11, Sampling(0.0, 1), cache_salt=s) for s in salts])
    assert passes == [20, 2, 10, 2]


@pytest.mark.parametrize("model", [(TUNED,), (TUNED, "native"), ("gpt2",)], ids=str)
@pytest.mark.parametrize("size", [1e30, float("nan")])
def test_an_adapter_that_overflows_fails_only_its_own_requests(load, model, size):
    loaded = load(*model)
    good, broken = loaded.adapter(), loaded.adapter(size=size)
    sampler = LocalSampler(loaded.model, loaded.compute(sequences=5), serving=True)
    requests = requests_for([good, broken, None])[::-1]
    found = dict(enumerate(outcomes(sampler, requests)))
    for index in range(1, len(requests), 3):
        error = found.pop(index)
        assert isinstance(error, RunError) and "not finite" in str(error)
    assert_as_alone(loaded, [requests[index] for index in found], found.values())


@pytest.mark.parametrize("kernel", ["plain", "native"])
def test_a_token_that_overflows_spoils_no_shared_prefix_and_no_later_row(model_folder, kernel):
    if obstacle := Placement("cpu", "float32", kernel).obstacle():
        pytest.skip(obstacle)
    loaded, system = Loaded.of(model_folder("llama3"), kernel), (5, 6, 7, 8)
    (usual,) = sample_all(
        LocalSampler(loaded.model, loaded.compute()), [Request(system, Sampling(0.0, 8))]
    )
    loaded.model._decoder._embedding[cursed := usual.sample.tokens[3]] = torch.nan
    bad = [Request(prompt, Sampling(0.0, 8)) for prompt in ((*system, cursed, 9), system)]
    good = [Request((*system, 9), Sampling(1.0, n, n, (cursed,)), n) for n in (20, 2, 3, 6)]
    sampler = LocalSampler(loaded.model, loaded.compute(sequences=3))
    found = outcomes(sampler, bad + good)
    assert [type(error) for error in found[:2]] == [RunError] * 2
    assert_as_alone(loaded, good, found[2:])


@pytest.mark.parametrize("wrong", [{"top_k": -1}, {"min_p": -0.5}, {"stop_ids": (-999,)}])
def test_settings_that_would_fail_a_step_are_refused(tiny, wrong):
    requests = [Request((5,), Sampling(1.0, 2, 1, **settings)) for settings in (wrong, {})]
    refusal, sample = outcomes(LocalSampler(tiny.model, tiny.compute()), requests)
    assert isinstance(refusal, ValueError) and len(sample.tokens) == 2


@pytest.mark.parametrize("model", [(TUNED,), (TUNED, "native"), ("gpt2",)], ids=str)
def test_a_reply_that_pauses_for_room_goes_on_as_it_would_have(load, model, monkeypatch):
    monkeypatch.setattr("burnish.model.reply_batch._RESERVED_TOKENS", 4)
    monkeypatch.setattr("burnish.sampler.scheduler._HEADROOM", 4)
    loaded = load(*model)
    sampling, adapters = Sampling(1.0, 24, 24, (END,)), unlike_adapters(loaded)
    requests = [Request((5, 6, 7), sampling, n, one) for n, one in enumerate(adapters)]
    sampler = LocalSampler(loaded.model, loaded.compute(cache=60), serving=True)
    rows = spy(monkeypatch, sampler._batch.decoding, "step", len)
    samples = outcomes(sampler, requests)
    assert rows[0] == 4 and sum(rows) == 4 * 24
    assert sampler.prefilled_tokens > 4 * 2
    assert_as_alone(loaded, requests, samples)


def test_replies_go_on_during_a_long_prefill_which_stops_when_it_is_cancelled(tiny):
    sampler, tokens = LocalSampler(tiny.model, tiny.compute(budget=10), serving=True), []
    early, long, short = requests = [
        Request(prompt, Sampling(1.0, 20)) for prompt in ((5,), (6,) * 400, (7, 8, 9))
    ]

    async def scenario():
        tasks = [asyncio.create_task(sampler.sample(early, tokens.append))]
        while not tokens:
            await asyncio.sleep(0)
        tasks += [asyncio.create_task(sampler.sample(one)) for one in (long, short)]
        while sampler.prefilled_tokens < 50:
            await asyncio.sleep(0)
        assert len(tokens) > 5 and (sampler.running, sampler.waiting) == (3, 0)
        tasks[1].cancel()
        replies = await tasks[0], await tasks[2]
        assert sampler.prefilled_tokens < 70 and (sampler.running, sampler.waiting) == (0, 0)
        return replies[0], await sampler.sample(long), replies[1]

    assert_as_alone(tiny, requests, asyncio.run(scenario()))
    assert sampler.prefilled_tokens == 399 + 2


@pytest.mark.parametrize("name", [TUNED, "gpt2"])
def test_a_servers_reply_starts_without_waiting_for_later_prompts(load, name):
    loaded, shared = load(name), (6,) * 90
    prompts = [(5, 5), (*shared, 7, 7), (*shared, 8, 8), (*shared, 9, 9), (7,) * 60]
    sampler, read = LocalSampler(loaded.model, loaded.compute(budget=40), serving=True), []
    requests = [Request(prompt, Sampling(0.0, 1)) for prompt in prompts]

    async def scenario():
        def note(_):
            read.append(sampler.prefilled_tokens)

        return await asyncio.gather(*(sampler.sample(one, note) for one in requests))

    assert_as_alone(loaded, requests, asyncio.run(scenario()))
    assert read == [1, 1 + 91, 92 + 2, 92 + 2, 94 + 59]  # what is cached takes no room in a pass


def test_requests_are_counted_as_running_or_waiting(tiny):
    sampler, counts = LocalSampler(tiny.model, tiny.compute(sequences=2)), []

    def count(_):
        counts.append((sampler.running, sampler.waiting))

    async def scenario():
        await asyncio.gather(
            *(sampler.sample(Request((5,), Sampling(1.0, 2)), count) for _ in "abc")
        )

    asyncio.run(scenario())
    assert (counts[0], counts[-1]) == ((2, 1), (1, 0))


@pytest.mark.parametrize("kernel", ["plain", "native"])
def test_nothing_is_kept_of_an_adapter_that_is_gone_or_forgotten(load, kernel, monkeypatch):
    loaded = load(TUNED, kernel)
    sampler, held = LocalSampler(loaded.model, loaded.compute()), [loaded.adapter()]
    fused = spy(
        monkeypatch, ReplyBatch, "add", lambda _, pool, groups, n: weakref.ref(groups[0][2])
    )
    for version in range(8):
        held = [loaded.adapter(seed=version), held[0]]
        sample_all(sampler, [Request((5,) * 21, Sampling(1.0, 2), 0, one) for one in held])
    assert [one() is not None for one in fused] == [False] * 6 + [True] * 2
    assert sampler._batch.decoding._pool.table.shape[1] == 2 * 20
    sampler.forget(held[0])
    assert fused[-1]() is None and len(sampler._batch._prefixes) == 20
    again = Request((5,) * 21, Sampling(1.0, 2), 0, held[0])
    assert_as_alone(loaded, [again], outcomes(sampler, [again]))
