"""The learner takes over the sampler's passes over prompts, and gets the same gradient."""

import random
from dataclasses import replace

import pytest
from test_invariants import STOPS, plain_gradient
from tiny import Loaded, assert_close, example, random_ids, sample_all

from burnish.algorithms.grpo import Grpo
from burnish.learner.learner import Learner, Method
from burnish.model.decoder import Decoder
from burnish.model.placement import Placement
from burnish.sampler.engine import LocalSampler
from burnish.sampler.protocol import Request
from burnish.types import Sampling

SYSTEM, OWN = 11, (30, 24, 19)
PROMPT_TOKENS = SYSTEM + sum(OWN) - len(OWN)  # a prompt's last token is read with its reply


@pytest.fixture
def computed(monkeypatch):
    """How many tokens each pass takes through the blocks."""
    sizes, forward = [], Decoder.forward

    def counted(self, tokens, *rest):
        sizes.append(len(tokens))
        return forward(self, tokens, *rest)

    monkeypatch.setattr(Decoder, "forward", counted)
    return sizes


def play(loaded, compute, adapter, turns=1):
    sampler, rng = LocalSampler(loaded.model, compute), random.Random(0)
    sampler.reset(to_train=True)
    system = random_ids(rng, SYSTEM)
    prompts, played = [p for n in OWN for p in [(*system, 40 + n, *random_ids(rng, n - 1))] * 2], []
    for _ in range(turns):
        requests = [
            Request(p, Sampling(1.0, 5, 0, STOPS), rng.getrandbits(32), adapter) for p in prompts
        ]
        played.append(sample_all(sampler, requests))
        prompts = [turn.ids + random_ids(rng, 8) for turn in played[-1]]
    sampler.reset()
    return [example(*own, advantage=i - 2.3) for i, own in enumerate(zip(*played, strict=True))]


def check(loaded, learner, examples, tmp_path):
    _, expected = plain_gradient(loaded.reference(learner.adapter, tmp_path), examples, "grpo")
    assert learner.backward(examples, Grpo().loss).logprob_mismatch < 1e-4
    for name, weight in learner.weights.items():
        assert_close(weight.grad, expected[name], 1e-4 * float(expected[name].abs().max()))


@pytest.mark.parametrize("kernel", ["plain", "native"])
@pytest.mark.parametrize("name", ["llama-biases", "qwen3-biases-window"])
def test_the_learner_computes_no_prompt_again(model_folder, name, kernel, computed, tmp_path):
    if obstacle := Placement("cpu", "float32", kernel).obstacle():
        pytest.skip(obstacle)
    loaded = Loaded.of(model_folder(name), kernel)
    compute = loaded.compute(budget=32, kept=PROMPT_TOKENS)
    learner = Learner(loaded.model, loaded.adapter(), compute)
    examples = play(loaded, compute, learner.adapter)
    computed.clear()
    check(loaded, learner, examples, tmp_path)
    shared = len(OWN)  # a prompt's two replies both begin at its last token
    assert sum(computed) == sum(one.rollout.reply_tokens for one in examples) - shared
    computed.clear()
    check(loaded, learner, examples, tmp_path)  # the passes are used up
    assert sum(computed) > PROMPT_TOKENS


@pytest.mark.parametrize(
    ("settings", "turns"),
    [
        ({"kept": 40}, 1),
        ({"kept": 1000}, 3),
        ({"kept": 1000, "cache": 50, "sequences": 2}, 2),
        ({"kept": 1000, "sequences": 2}, 1),
    ],
    ids=["some fit", "several turns", "evicted", "admitted in turn"],
)
def test_the_gradient_is_the_same_whatever_was_kept(tiny, settings, turns, tmp_path):
    compute = tiny.compute(budget=32, **settings)
    method = Method(origin=tiny.adapter(seed=3), anchored=True)
    learner = Learner(tiny.model, tiny.adapter(), compute, method=method)
    check(tiny, learner, play(tiny, compute, learner.adapter, turns), tmp_path)


def test_prompts_of_groups_that_are_not_trained_on_get_no_backward_pass(tiny, computed, tmp_path):
    compute = tiny.compute(kept=1000)
    learner = Learner(tiny.model, tiny.adapter(), compute)
    examples = play(tiny, compute, learner.adapter)[-2:]
    computed.clear()
    check(tiny, learner, examples, tmp_path)
    assert sum(computed) >= SYSTEM + OWN[-1]


def test_what_an_older_adapter_computed_is_not_used(tiny, computed):
    compute = tiny.compute(kept=1000)
    learner = Learner(tiny.model, tiny.adapter(), compute)
    examples = play(tiny, compute, replace(learner.adapter))
    computed.clear()
    learner.backward(examples, Grpo().loss)
    assert sum(computed) > PROMPT_TOKENS
