"""What a server asks of the sampler beside replies: the likeliest tokens, and a prompt's scores."""

import asyncio
import random

import pytest
import torch
from tiny import END, VOCABULARY, Loaded, assert_close, random_ids, reference_logits, sample_all

from burnish.errors import RunError
from burnish.sampler.engine import LocalSampler
from burnish.sampler.protocol import Request
from burnish.types import Sampling, Token


def assert_likeliest(found, logprobs, count):
    values, tokens = logprobs.topk(count)
    assert [token for token, _ in found] == tokens.tolist()
    assert_close([logprob for _, logprob in found], values)


def test_the_likeliest_tokens_are_those_of_the_distribution_that_was_drawn_from(tiny):
    sampler, seen = LocalSampler(tiny.model, tiny.compute()), []
    requests = [
        Request((5, 6), Sampling(0.7, 4), likeliest=3),
        Request((5, 6), Sampling(0.7, 4, top_k=2), likeliest=5),
        Request((5, 6), Sampling(1.0, 4, 4, (END,)), likeliest=1000),
        Request((5, 6), Sampling(1.0, 4)),
    ]
    plain, truncated, whole, unasked = sample_all(sampler, requests)
    for turn, kept, count in (plain, VOCABULARY, 3), (truncated, 2, 2):
        logits = reference_logits(tiny.reference(), turn.ids)[1:-1] / 0.7
        logits[logits < logits.topk(kept).values[:, -1:]] = -torch.inf
        for found, logprobs in zip(turn.sample.likeliest, logits.log_softmax(-1), strict=True):
            assert_likeliest(found, logprobs, count)
    assert [len(found) for found in whole.sample.likeliest] == [VOCABULARY - 1] * 4
    assert unasked.sample.likeliest == ()
    sample = asyncio.run(sampler.sample(requests[0], seen.append))
    assert seen == list(map(Token, sample.tokens, sample.logprobs, sample.likeliest))


@pytest.mark.parametrize("name", ["qwen3-biases-window", "gemma2"])
def test_a_prompts_scores_are_pefts_and_come_in_pieces(model_folder, name, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.sampler.scoring.CHUNK_LOGITS", 5 * VOCABULARY)
    loaded = Loaded.of(model_folder(name))
    adapter, prompt = loaded.adapter(), random_ids(random.Random(0), 40)
    sampler = LocalSampler(loaded.model, loaded.compute(budget=16))

    async def score_and_count_turns():
        scoring, turns = asyncio.create_task(sampler.score(prompt, adapter, 2)), 0
        while not scoring.done():
            turns += await asyncio.sleep(0, 1)
        return scoring.result(), turns

    tokens, turns = asyncio.run(score_and_count_turns())
    assert turns >= 39 / 5
    expected = reference_logits(loaded.reference(adapter, tmp_path), prompt)[:-1].log_softmax(-1)
    for token, wanted, logprobs in zip(tokens, prompt[1:], expected, strict=True):
        assert token.id == wanted
        assert_close(token.logprob, logprobs[wanted])
        assert_likeliest(token.likeliest, logprobs, 2)
    assert asyncio.run(sampler.score(prompt[:1], None)) == []


def test_a_server_that_is_stopping_can_end_the_scoring_of_a_prompt(tiny):
    def on_progress():
        raise RunError("It is stopping.")

    with pytest.raises(RunError, match="stopping"):
        asyncio.run(LocalSampler(tiny.model, tiny.compute(), on_progress).score((5, 6, 7), None))


def test_a_prompt_that_cannot_be_scored_is_refused(tiny):
    sampler = LocalSampler(tiny.model, tiny.compute())
    for prompt in (), (5, VOCABULARY), (5,) * 513:
        with pytest.raises(ValueError, match=r"(?i)prompt"):
            asyncio.run(sampler.score(prompt, None))
    with pytest.raises(RunError, match="not finite"):
        asyncio.run(sampler.score((5, 6), tiny.adapter(size=1e30)))
    assert len(asyncio.run(sampler.score((5,) * 512, None))) == 511
