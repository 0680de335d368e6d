import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from tiny import END, OTHER_END, Loaded, assert_close, random_ids, sample_all, save_model

from burnish.model.distribution import log_distribution
from burnish.model.reply_batch import ReplyBatch
from burnish.sampler.drawing import draw
from burnish.sampler.engine import LocalSampler
from burnish.sampler.generation import Generation
from burnish.sampler.protocol import Request
from burnish.types import Mask, Sampling


def generation(prompt=(5, 6), seed=0, adapter=None, **sampling):
    return Generation(Request(prompt, Sampling(**sampling), seed, adapter))


def varied_requests(adapter=None):
    rng = random.Random(3)
    prompts = [random_ids(rng, rng.randint(1, 40)) for _ in range(7)]
    return [
        Request(rng.choice(prompts), Sampling(1.0, rng.randint(1, 30)), seed, adapter)
        for seed in range(30)
    ]


def test_logits_2_1_0_at_half_temperature():
    logits = torch.tensor([[2.0, 1.0, 0.0]])
    tokens, logprobs, _ = draw(logits.clone(), [generation(temperature=0.5)])
    learned = log_distribution(logits.clone(), [0.5], [Mask()])[0, :1]
    assert tokens.tolist() == [0]
    assert float(logprobs) == pytest.approx(-0.1429, abs=5e-5)
    assert float(learned) == pytest.approx(-0.1429, abs=5e-5)


def test_tokens_are_drawn_with_their_probabilities_and_barred_ones_never():
    logits = torch.tensor([9, 0.5, 0.3, 0.2, 9]).log().repeat(5000, 1)
    batch = [generation(seed=seed, min_tokens=1, stop_ids=(0, 4)) for seed in range(5000)]
    counts = Counter(draw(logits, batch).tokens.tolist())
    assert {token: count / 5000 for token, count in counts.items()} == pytest.approx(
        {1: 0.5, 2: 0.3, 3: 0.2}, abs=0.02
    )


@pytest.mark.parametrize("limits", [{}, {"sequences": 3}, {"cache": 90, "budget": 7}])
def test_a_reply_depends_on_its_seed_and_not_on_its_batch(tiny, limits):
    requests = varied_requests(tiny.adapter())
    together = sample_all(LocalSampler(tiny.model, tiny.compute(**limits)), requests)
    for request, turn in zip(requests, together, strict=True):
        (alone,) = sample_all(LocalSampler(tiny.model, tiny.compute()), [request])
        assert turn.sample.tokens == alone.sample.tokens
        assert_close(turn.sample.logprobs, alone.sample.logprobs)
    assert len({turn.sample.tokens for turn in together}) == len(requests)


def test_greedy_replies_equal_those_of_transformers(every_architecture):
    prompt = random_ids(random.Random(0), 20)
    sampler = LocalSampler(every_architecture.model, every_architecture.compute())
    (turn,) = sample_all(sampler, [Request(prompt, Sampling(0.0, 25, stop_ids=(END,)))])
    expected = every_architecture.reference().generate(
        torch.tensor([prompt]), max_new_tokens=25, do_sample=False
    )
    assert list(turn.ids) == expected[0].tolist()


def test_a_shared_prefix_is_computed_once_for_each_adapter(tiny):
    system, first = tuple(range(10, 40)), tiny.adapter(seed=1)
    requests = [
        Request((*system, end, 5), Sampling(1.0, 4), n, first) for n in range(4) for end in (7, 8)
    ]
    sampler = LocalSampler(tiny.model, tiny.compute())
    sample_all(sampler, requests)
    sample_all(sampler, requests)
    assert sampler.prefilled_tokens == len(system) + 2

    second = tiny.adapter(seed=2)
    assert second.version == first.version
    requests = [replace(request, adapter=second) for request in requests]
    cold = sample_all(LocalSampler(tiny.model, tiny.compute()), requests)
    assert sample_all(sampler, requests) == cold


def test_replies_are_computed_once_for_as_long_as_they_agree(tiny, monkeypatch):
    rows, forward = [], tiny.model.head.forward
    monkeypatch.setattr(tiny.model.head, "forward", lambda x: rows.append(len(x)) or forward(x))
    adapter = tiny.adapter()
    requests = [
        Request(prompt, Sampling(0.1, 8 + seed % 5), seed, adapter)
        for prompt in ((5, 6, 7), (9, 6, 7))
        for seed in range(12)
    ]
    turns = sample_all(LocalSampler(tiny.model, tiny.compute()), requests)
    contexts = {turn.ids[:end] for turn in turns for end in range(3, len(turn.ids))}
    assert 2 * 12 < sum(rows) == len(contexts) < sum(len(turn.sample.tokens) for turn in turns)
    for request, turn in zip(requests, turns, strict=True):
        (alone,) = sample_all(LocalSampler(tiny.model, tiny.compute()), [request])
        assert turn.sample.tokens == alone.sample.tokens
        assert_close(turn.sample.logprobs, alone.sample.logprobs)


def test_requests_for_different_adapters_each_get_their_own(tiny):
    adapters = [None, tiny.adapter(seed=1), tiny.adapter(seed=2)] * 2
    requests = [Request((5, 6, 7), Sampling(0.0, 8), 0, adapter) for adapter in adapters]
    turns = sample_all(LocalSampler(tiny.model, tiny.compute()), requests)
    assert [turn.sample.tokens for turn in turns[:3]] == [turn.sample.tokens for turn in turns[3:]]
    assert len({turn.sample.logprobs[0] for turn in turns[:3]}) == 3


def test_any_listed_end_id_stops_a_reply(tmp_path):
    loaded = Loaded.of(save_model(tmp_path, eos_token_id=[END, OTHER_END]))
    assert loaded.template.stop_ids == (END, OTHER_END)
    sampling = Sampling(50.0, 300, stop_ids=loaded.template.stop_ids)
    sampler = LocalSampler(loaded.model, loaded.compute())
    turns = sample_all(sampler, [Request((5,), sampling, seed) for seed in range(24)])
    stopped = [turn.sample.tokens for turn in turns if turn.sample.finish_reason == "stop"]
    assert {tokens[-1] for tokens in stopped} == {END, OTHER_END}
    assert not {END, OTHER_END} & {token for tokens in stopped for token in tokens[:-1]}


def test_a_late_request_joins_the_running_batch_and_leaves_first(tiny):
    sampler, order = LocalSampler(tiny.model, tiny.compute()), []

    async def ask(name, length, delay):
        for _ in range(delay):
            await asyncio.sleep(0)
        await sampler.sample(Request((5, 6), Sampling(1.0, length)), lambda _: order.append(name))

    async def both():
        await asyncio.gather(ask("long", 30, 0), ask("late", 3, 5))

    asyncio.run(both())
    assert order[0] == order[-1] == "long"
    assert Counter(order) == {"long": 30, "late": 3}


def test_one_long_prompt_does_not_widen_the_cache_of_every_other(tiny, monkeypatch):
    sizes, advance = [], ReplyBatch.advance

    def measured(batch, tokens):
        tables = (batch._prompt_cache.table, batch._row_cache.table)
        sizes.append(sum(table.shape[2] * table.shape[4] for table in tables))
        return advance(batch, tokens)

    monkeypatch.setattr(ReplyBatch, "advance", measured)
    rng, sampling = random.Random(0), Sampling(1.0, 16, stop_ids=tuple(range(1, 40)))
    lengths = [*[8] * 100, 480, *[8] * 100]
    requests = [Request(random_ids(rng, n), sampling, seed) for seed, n in enumerate(lengths)]
    sample_all(LocalSampler(tiny.model, tiny.compute(cache=2000)), requests)
    assert max(sizes) < 2 * 2000


def test_a_cancelled_request_frees_its_row(tiny):
    sampler, tokens = LocalSampler(tiny.model, tiny.compute(sequences=1)), []

    async def scenario():
        doomed = asyncio.create_task(
            sampler.sample(Request((5,), Sampling(1.0, 400)), tokens.append)
        )
        while not tokens:
            await asyncio.sleep(0)
        doomed.cancel()
        return await sampler.sample(Request((6,), Sampling(1.0, 3)))

    assert len(asyncio.run(scenario()).tokens) == 3
    assert len(tokens) < 5


def test_when_the_model_fails_every_waiter_gets_the_error_and_the_sampler_recovers(tiny):
    broken = replace(tiny.adapter(), weights={})
    broken.weights["model.layers.0.mlp.up_proj.lora_A.weight"] = torch.zeros(4, 32)  # and no B
    sampler = LocalSampler(tiny.model, tiny.compute(sequences=2))

    async def scenario():
        asking = (sampler.sample(Request((5, 6), Sampling(1.0, 4), n, broken)) for n in range(5))
        return await asyncio.gather(*asking, return_exceptions=True)

    assert [type(result) for result in asyncio.run(scenario())] == [KeyError] * 5
    assert len(sample_all(sampler, [Request((5, 6), Sampling(1.0, 4))])[0].sample.tokens) == 4


@pytest.mark.parametrize("prompt", [(), (-1,), (10**6,), (5,) * 510])
def test_an_impossible_request_is_refused(tiny, prompt):
    with pytest.raises(ValueError, match=r"(?i)prompt"):
        sample_all(LocalSampler(tiny.model, tiny.compute()), [Request(prompt, Sampling(1.0, 3))])
