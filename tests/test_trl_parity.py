"""On a batch that TRL sampled and scored, each loss that both have agrees, as does its slope."""

import pytest
import torch
from objectives import assert_same_gradient, configured, learner_for
from tiny import Loaded, make_tokenizer, reference_logprobs, save_model

from burnish.learner.teacher import WholeTeacher
from burnish.types import Grade, Reward, Rollout, Sample, Sampling, Task, Turn

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

PROMPTS = ["a question", "a much longer question", "?"]
REWARDS = [1.0, 0.0, 0.25, 3.0, 0.5, 0.5, 0.5, 0.5, 0.0, 0.0, 1.0, 0.0]  # one group is flat
GROUP, LIMIT, TEMPERATURE = 4, 12, 0.8

# Our settings, and TRL's for the same.
CASES = {
    "dapo": ({"loss": "dapo"}, {"loss_type": "dapo"}),
    "dapo-uneven-clip": (
        {"loss": "dapo", "clip_low": 0.1, "clip_high": 0.28},
        {"loss_type": "dapo", "epsilon": 0.1, "epsilon_high": 0.28},
    ),
    "grpo": (
        {"loss": "grpo", "advantage": "group_std"},
        {"loss_type": "grpo", "scale_rewards": "group"},
    ),
    "dr_grpo": ({"loss": "dr_grpo"}, {"loss_type": "dr_grpo"}),
    "cispo": (
        {"loss": "cispo", "advantage": "batch_std"},
        {"loss_type": "cispo", "epsilon_high": 5.0, "scale_rewards": "batch"},
    ),
    "gspo": ({"loss": "gspo"}, {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    "kl": (
        {"loss": "grpo", "kl_penalty_coef": 0.3},
        {"loss_type": "grpo", "beta": 0.3, "use_bias_correction_kl": False},
    ),
    "entropy": (
        {"loss": "dapo", "entropy_quantile": 0.3, "kl_penalty_coef": 0.1},
        {"top_entropy_quantile": 0.3, "beta": 0.1, "use_bias_correction_kl": False},
    ),
}


def arguments(kind, folder, **more):
    common = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    sizes = {"per_device_train_batch_size": len(REWARDS), "max_completion_length": LIMIT}
    return kind(output_dir=str(folder), temperature=TEMPERATURE, **common, **sizes, **more)


def rows():
    return [{"prompt": [{"role": "user", "content": p}]} for p in PROMPTS for _ in range(GROUP)]


def trl_batch(peft, folder, **settings):
    """Replies are cut to different lengths, as stop tokens would have."""
    settings = {"scale_rewards": "none", "num_generations": GROUP} | settings
    trainer = trl.GRPOTrainer(
        peft,
        reward_funcs=lambda **_: REWARDS,
        args=arguments(trl.GRPOConfig, folder, **settings),
        train_dataset=datasets.Dataset.from_list(rows()),
        processing_class=make_tokenizer(),
    )
    trainer.current_gradient_accumulation_steps = 1
    torch.manual_seed(0)
    peft.train()
    batch = trainer._generate_and_score_completions(rows())
    for row, mask in enumerate(batch["completion_mask"]):
        mask[1 + row :] = 0
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    return trainer, batch


def turns_of(batch):
    def unpadded(part):
        pairs = zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)
        return [tuple(ids[mask.bool()].tolist()) for ids, mask in pairs]

    pairs = zip(unpadded("prompt"), unpadded("completion"), strict=True)
    return [Turn(p, Sample(c), "", Sampling(TEMPERATURE), grade=Grade(p)) for p, c in pairs]


def padded(rows):
    return torch.stack([torch.nn.functional.pad(row, (0, LIMIT - len(row))) for row in rows])


@pytest.mark.parametrize("case", CASES)
def test_a_policy_loss(tiny, case, tmp_path):
    ours, theirs = CASES[case]
    adapter, origin = tiny.adapter(0), tiny.adapter(1)
    peft = tiny.reference(adapter, tmp_path)
    trainer, batch = trl_batch(peft, tmp_path, **theirs)
    turns, chance = turns_of(batch), torch.Generator().manual_seed(1)
    with torch.no_grad():  # as if sampled some updates ago, so that every bound is reached
        now = [reference_logprobs(peft, turn) for turn in turns]
        old = [row + 0.9 * torch.randn(len(row), generator=chance) - 0.1 for row in now]
        (tmp_path / "origin").mkdir()
        anchor = tiny.reference(origin, tmp_path / "origin")
        batch["ref_per_token_logps"] = padded([reference_logprobs(anchor, t) for t in turns])
    batch["old_per_token_logps"] = padded(old)
    ratios = (torch.cat(now) - torch.cat(old)).exp()
    assert ratios.max() > 5 and ratios.min() < 0.8
    expected = trainer._compute_loss(peft, batch)
    expected.backward()

    def rollout(turn, recorded, score):
        sample = Sample(turn.sample.tokens, tuple(recorded.tolist()))
        return Rollout(Task("", ""), (Turn(turn.prompt, sample, "", turn.sampling),), Reward(score))

    rollouts = list(map(rollout, turns, old, REWARDS))
    groups = [rollouts[start : start + GROUP] for start in range(0, len(rollouts), GROUP)]
    algorithm, train = configured(max_completion_tokens=LIMIT, **ours)
    for budget in (4096, 40):
        learner = learner_for(tiny, adapter, train, origin, budget=budget)
        found = learner.backward(algorithm.examples(groups), algorithm.loss)
        assert found.loss == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
        assert_same_gradient(learner, peft)


@pytest.mark.parametrize("forward_share", [0.0, 1.0])  # between them, TRL's is Jensen-Shannon
def test_distillation(tiny, tmp_path, forward_share):
    teacher = Loaded.of(save_model(tmp_path / "teacher", "qwen3", hidden_size=48))
    adapter = tiny.adapter()
    peft = tiny.reference(adapter, tmp_path)
    _, batch = trl_batch(peft, tmp_path)
    trainer = trl.DistillationTrainer(
        peft,
        teacher.reference(),
        arguments(trl.DistillationConfig, tmp_path, beta=1 - forward_share),
        datasets.Dataset.from_list(rows()),
        processing_class=make_tokenizer(),
    )
    expected = trainer.compute_loss(peft, batch)
    expected.backward()

    algorithm, train = configured("opd", whole=True)
    learner = learner_for(
        tiny, adapter, train, None, WholeTeacher(teacher.model, None, (1, 1), True, forward_share)
    )
    groups = [[Rollout(Task("", ""), (turn,))] for turn in turns_of(batch)]
    found = learner.backward(algorithm.examples(groups), algorithm.loss)
    assert found.loss == found.divergence == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradient(learner, peft)
