"""Each training control, against a small computation of its own."""

import asyncio
import json
import math
import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from faults import differences
from objectives import assert_same_gradient, configured, learner_for
from test_train import LOWERCASE_SHARE, train, weights
from tiny import assert_close, example, random_ids, reference_logprobs

import burnish
from burnish.training.curriculum import Curriculum
from burnish.training.schedule import Pool, Position, Schedule
from burnish.types import Reward, Rollout, Sample, Task, Turn


def rollout(score, *lengths, thinking=0, per_turn=None):
    turns = [Turn((5,), Sample((6,) * n, (-1.0,) * n), thinking_tokens=thinking) for n in lengths]
    return Rollout(Task("1", "x"), tuple(turns), Reward(score, per_turn=per_turn))


def advantages(groups, **settings):
    return [one.advantage for one in configured(**settings)[0].examples(groups)]


def stale_group(loaded, adapter, tmp_path, noise=1.0):
    """With PEFT's model, and the log-probabilities that it gives now."""
    rng, peft = random.Random(3), loaded.reference(adapter, tmp_path)
    prompt, group, now = random_ids(rng, 9), [], []
    for score, length in ((1, 7), (0, 3), (0.25, 11), (2, 5)):
        turn = Turn(prompt, Sample(random_ids(rng, length)))
        now.append(reference_logprobs(peft, turn))
        recorded = tuple(min(p + rng.gauss(0, noise), -0.01) for p in now[-1].tolist())
        turn = replace(turn, sample=replace(turn.sample, logprobs=recorded))
        group.append(Rollout(Task("1", "x"), (turn,), Reward(score)))
    return group, peft, now


def test_logits_2_1_0_at_half_temperature_in_the_learner(tiny, monkeypatch):
    logits = torch.full((1, tiny.model.vocabulary), -torch.inf)
    logits[0, :3] = torch.tensor([2.0, 1.0, 0.0])
    monkeypatch.setattr(tiny.model, "logits", lambda hidden: (logits, None))
    turn = Turn((5,), Sample((0,)), sampling=burnish.types.Sampling(0.5))
    learner = learner_for(tiny, tiny.adapter(), configured()[1])
    assert learner.logprobs([example(turn)], None) == [[pytest.approx(-0.1429, abs=5e-5)]]


def test_length_penalties_come_off_the_reward_by_the_token():
    group = [rollout(1, 10, thinking=8), rollout(1, 4, thinking=0), rollout(0, 2, 2, thinking=1)]
    assert advantages([group], length_penalty_coef=0.1) == pytest.approx(
        [0 - 1 / 15, 0.6 - 1 / 15, -0.4 - 1 / 15]
    )
    assert advantages([group], thinking_length_penalty_coef=0.5) == pytest.approx([-2, 2])
    turns = [rollout(0, 1, 5, per_turn=[1, 1]), rollout(0, 3, 5, per_turn=[1, 0])]
    assert advantages([turns], length_penalty_coef=0.5) == [(0.5, 0.5), (-0.5, -0.5)]


def test_advantages_are_scaled_by_the_spread_of_the_group_or_of_the_step():
    groups = [[rollout(s, 1) for s in scores] for scores in ([0, 2], [10, 16], [0.35] * 3)]
    root = math.sqrt(2)
    assert advantages(groups, advantage="group_std") == pytest.approx(
        [-1 / (root + 1e-4), 1 / (root + 1e-4), -3 / (3 * root + 1e-4), 3 / (3 * root + 1e-4)]
    )
    spread = float(torch.tensor([0, 2, 10, 16, 0.35, 0.35, 0.35]).std()) + 1e-4
    assert advantages(groups, advantage="batch_std") == pytest.approx(
        [-1 / spread, 1 / spread, -3 / spread, 3 / spread]
    )


def test_prime_rls_loss_leaves_out_what_has_already_moved(tiny, tmp_path):
    adapter = tiny.adapter()
    group, peft, now = stale_group(tiny, adapter, tmp_path, noise=4.0)
    losses, left_out = [], 0
    for one, logprobs in zip(group, now, strict=True):
        advantage = one.reward.score - 3.25 / 4
        for pi, mu in zip(logprobs, one.turns[0].sample.logprobs, strict=True):
            moved = (math.exp(pi.item()) - math.exp(mu)) * (1 if advantage > 0 else -1)
            left_out += moved > 0.2
            losses.append(-(moved <= 0.2) * advantage * (pi - mu).exp() + 0.001 * (pi - mu) ** 2)
    assert 0 < left_out < len(losses)
    expected = torch.stack(losses).mean()
    expected.backward()
    algorithm, settings = configured(loss="prime_rl")
    learner = learner_for(tiny, adapter, settings, budget=20)
    found = learner.backward(algorithm.examples([group]), algorithm.loss)
    assert found.loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradient(learner, peft)


def test_several_updates_with_lora_plus_are_those_of_a_plain_loop(tiny, tmp_path):
    adapter = tiny.adapter()
    group, peft, _ = stale_group(tiny, adapter, tmp_path, noise=0)
    named = {n: w for n, w in peft.named_parameters() if w.requires_grad}
    rates = [{"params": [w], "lr": 0.008 if "lora_B" in n else 0.002} for n, w in named.items()]
    adam, clipped = torch.optim.AdamW(rates, betas=(0.9, 0.99), weight_decay=0), 0
    for _ in range(3):
        adam.zero_grad()
        for one in group:
            (turn,), advantage = one.turns, one.reward.score - 3.25 / 4
            ratio = (reference_logprobs(peft, turn) - torch.tensor(turn.sample.logprobs)).exp()
            clipped += int(((ratio - 1).abs() > 0.2).sum())
            gains = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            (-gains.sum() / 26).backward()
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        adam.step()
    assert clipped

    algorithm, settings = configured(loss="dapo", updates_per_step=3, lora_plus_ratio=4.0)
    learner = learner_for(tiny, adapter, settings)
    first = learner.update(algorithm.examples([group]), algorithm.loss, 0.002, 1)
    assert first.logprob_mismatch < 1e-4
    for name, weight in named.items():
        own = name.removeprefix("base_model.model.").replace(".default", "")
        assert_close(learner.adapter.weights[own], weight, 2e-4)


@pytest.mark.parametrize("trouble", ["stopped", "not finite"])
def test_trouble_in_a_later_update_undoes_the_whole_step(tiny, tmp_path, trouble):
    adapter = tiny.adapter()
    algorithm, settings = configured(updates_per_step=2)
    examples, calls = algorithm.examples([stale_group(tiny, adapter, tmp_path)[0]]), []

    def troubled(targets):
        calls.append(targets)
        if len(calls) == 2 and trouble == "stopped":
            raise asyncio.CancelledError
        return algorithm.loss(targets) * (math.nan if len(calls) == 2 else 1)

    hurt, whole = (learner_for(tiny, adapter, settings) for _ in range(2))
    for learner in (hurt, whole):
        learner.update(examples, algorithm.loss, 0.01, 1)
    if trouble == "stopped":
        with pytest.raises(asyncio.CancelledError):
            hurt.update(examples, troubled, 0.01, 2)
    else:
        assert not hurt.update(examples, troubled, 0.01, 2).finite
    assert (hurt.consistent, hurt.adapter.version) == (True, 1)
    for learner in (hurt, whole):
        learner.update(examples, algorithm.loss, 0.01, 2)
    assert all(torch.equal(w, whole.weights[name]) for name, w in hurt.weights.items())


@pytest.mark.parametrize(
    ("shape", "warmup", "rates"),
    [
        ("constant", 0, [1, 1, 1, 1, 1]),
        ("constant", 4, [0.25, 0.5, 0.75, 1, 1]),
        ("linear", 2, [0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", 2, [0.5, 1, 0.5 + math.sqrt(0.125), 0.5, 0.5 - math.sqrt(0.125)]),
    ],
)
def test_schedules(project, shape, warmup, rates):
    project.configure(train=f'max_steps = 5\nlr_schedule = "{shape}"\nwarmup_steps = {warmup}')
    train(project, train__learning_rate=0.01, eval__max_examples=0)
    assert [100 * line["learning_rate"] for line in project.lines()] == pytest.approx(rates)


def test_lora_targets_are_the_only_layers_adapted(project):
    train(project, train__lora_targets=["v_proj", "layers.1.mlp.down_proj"], eval__max_examples=0)
    assert {name.split("layers.")[1].split(".lora")[0] for name in weights(project)} == {
        "0.self_attn.v_proj",
        "1.self_attn.v_proj",
        "1.mlp.down_proj",
    }
    with pytest.raises(burnish.InputError, match="Did you mean 'v_proj'"):
        train(project, "other", train__lora_targets=["v_prj"])


def test_environments_are_drawn_by_weight_from_any_step_on():
    pools = (Pool(range(5), 3.0), Pool(range(5, 25), 0.7), Pool(range(25, 27), 0.3))

    def drawn(per_step):
        schedule = Schedule(27, per_step, 420, 1.0, 0, Position(), pools=pools)
        return [task for step in range(1, schedule.steps + 1) for task in schedule.indices(step)]

    order = drawn(420)
    assert order == drawn(1) == drawn(7)
    for count in range(1, 420):
        for pool in pools:
            assert abs(sum(t in pool.tasks for t in order[:count]) - count * pool.weight / 4) < 1.5
    assert Counter(task for task in order if task < 5) == dict.fromkeys(range(5), 63)


def test_spares_are_new_to_the_step_unlearned_and_of_the_same_environment():
    schedule = Schedule(9, 3, 30, 1.0, 0, Position(), pools=(Pool(range(4)), Pool(range(4, 9))))
    curriculum = Curriculum(schedule, retire_after=2)
    for step, task, scores in [(1, 0, [1, 1]), (1, 1, [1, 1]), (2, 0, [1, 2]), (2, 1, [1, 0])]:
        curriculum.observe(step, task, [rollout(score, 1) for score in scores])
    assert curriculum.streaks_after(1) == {0: 1, 1: 1}
    assert curriculum.streaks_after(2) == {0: 2}
    assert sorted(curriculum.spares(3, 1, [2, 2, 2], [2])) == [1, 3]
    steps = [curriculum.tasks(step) for step in range(1, 11)]
    assert all(len(tasks) == 3 and 0 not in tasks for tasks in steps)


SOME_VARY = f"{LOWERCASE_SHARE} if task.input[3] in '12' else 0"
GRPO = "prompts_per_step = 4\ngroup_size = 4\nlearning_rate = 0.01\nmax_steps = 6\n"


def test_flat_groups_are_replaced_and_still_recorded(project):
    project.reward(SOME_VARY)
    project.configure("grpo", f"{GRPO}refill_rounds = 8")
    train(project, eval__max_examples=0)
    assert sum(line["replaced"] for line in project.lines()) > 3
    for line in project.lines():
        records = project.lines(f"rollouts/step-{line['step']}.jsonl")
        assert line["tasks"] == 4 + line["replaced"] == len(records) / 4
        assert len({record["group"] for record in records if record["advantage"]}) == 4


def test_when_the_tasks_run_out_the_groups_that_were_kept_are_trained(project):
    project.reward(f"{LOWERCASE_SHARE} if task.input == 'Is 0 small?' else 0")
    project.rows("train", [{"input": f"Is {n} small?"} for n in range(6)])
    project.configure("grpo", f"{GRPO}refill_rounds = 100")
    train(project, eval__max_examples=0, train__max_steps=1)
    (line,) = project.lines()
    assert (line["tasks"], line["flat_groups"], line["skipped"]) == (6, 5, None)

    project.reward("0")
    with pytest.raises(burnish.RunError, match=r"(?s)never varied.*4 flat group.*replaced"):
        train(project, "flat", eval__max_examples=0, train__max_steps=2)


def test_solved_tasks_are_retired_and_the_run_ends_when_all_are(project):
    project.rows("train", [{"input": f"Is {n} small?"} for n in range(8)])
    project.reward(f"5 if task.input[3] in '01234' else {LOWERCASE_SHARE}")
    project.configure("grpo", f"{GRPO}retire_solved_after = 2\nsolved_reward = 5")
    train(project, eval__max_examples=0, train__max_steps=10)
    files = (project.lines(f"rollouts/step-{step}.jsonl") for step in range(1, 11))
    played = Counter(record["input"][3] for records in files for record in records)
    assert [played[digit] for digit in "01234"] == [2 * 4] * 5
    assert project.lines()[-1]["retired"] == 5

    project.reward(f"5 + {LOWERCASE_SHARE}")
    assert train(project, "all", train__max_steps=10).steps == 4
    assert "always solved" in (project.folder / "runs/all/log.txt").read_text()
    project.reward("5")
    with pytest.raises(burnish.RunError, match="never varied"):
        train(project, "flat", train__max_steps=10)


EVERYTHING = (
    f'{GRPO}save_every = 3\nloss = "gspo"\nupdates_per_step = 2\nkl_penalty_coef = 0.1\n'
    "entropy_quantile = 0.5\nlora_plus_ratio = 4.0\nrefill_rounds = 2\nretire_solved_after = 1\n"
    'top_k = 50\nlength_penalty_coef = 0.01\ninit_from_adapter = "first"'
)


def stop_after(step, monkeypatch):
    from burnish.training.loop import Loop

    report = Loop._report

    def interrupt(loop, sample):
        report(loop, sample)
        if len(loop.history) == step:
            monkeypatch.setattr(Loop, "_report", report)
            raise asyncio.CancelledError

    monkeypatch.setattr(Loop, "_report", interrupt)


def test_4_holds_with_every_control_on(project, monkeypatch):
    train(project, "first", eval__max_examples=0)
    project.reward(f"1 if task.input[3] == '1' else {LOWERCASE_SHARE} / 2")
    project.rows("train", [{"input": f"Is {n} small?"} for n in range(6, 16)])
    project.configure("grpo", EVERYTHING)
    train(project, "whole")
    stop_after(2, monkeypatch)
    with pytest.raises((KeyboardInterrupt, burnish.RunError)):
        train(project)
    train(project)
    assert "Resuming after step 2" in (project.run / "log.txt").read_text()
    assert not list(differences(project.folder / "runs/whole", project.run))
    assert all(a["kl"] != b["kl"] for a, b in pairwise(project.lines()))


OWN = """
from __future__ import annotations
from dataclasses import dataclass

@dataclass
class Settings:
    place: str = __file__

def ranks(rewards):
    return [sorted(rewards).index(reward) - 1.0 for reward in rewards]

def squared(targets):
    return targets.advantages * targets.logprobs**2
"""


def test_a_users_functions_act_and_the_run_keeps_its_copy(project):
    project.write("my/own.py", OWN)
    project.reward(LOWERCASE_SHARE)
    project.configure("grpo", f'{GRPO}advantage = "my.own:ranks"\nloss = "my/own.py:squared"')
    exact = {"eval__max_examples": 0, "compute__dtype": "float32"}
    train(project, **exact, train__max_steps=1)
    project.write("my/own.py", "raise SystemExit")
    warnings = train(project, **exact, train__max_steps=2).warnings
    assert any("own.py changed after this run was created" in warning for warning in warnings)
    for line in project.lines():
        records, losses = project.lines(f"rollouts/step-{line['step']}.jsonl"), []
        for record in records:
            rivals = [other["reward"] for other in records if other["group"] == record["group"]]
            assert record["advantage"] == sum(rival < record["reward"] for rival in rivals) - 1
            losses += [record["advantage"] * p**2 for p in record["turns"][0]["logprobs"]]
        assert line["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-3)


def test_sft_takes_a_users_loss(project):
    project.write("own.py", "def doubled(targets):\n    return -2 * targets.logprobs\n")
    train(project, "plain", eval__max_examples=0)
    train(project, eval__max_examples=0, train__loss="own:doubled")
    assert project.lines()[0]["loss"] == pytest.approx(2 * project.lines(run="plain")[0]["loss"])


@pytest.mark.parametrize(
    ("key", "code", "cause"),
    [
        ("loss", "def f(t): return -t.logprobs.mean()", "a loss for each token"),
        ("loss", "def f(t): return t.advantages", "with a gradient"),
        ("loss", "def f(t): return t.logprobs - t.logprobs.mean()", "depends on the others"),
        ("loss", "def f(t): return t.logprobs.log()", "not finite"),
        ("loss", "def f(t): return t.logps", r"(?s)AttributeError.*own\.py"),
        ("loss", "def g(t): pass", "no function 'f'"),
        ("loss", "import nowhere", "nowhere"),
        ("advantage", "def f(r): return r[1:]", "finite number for each"),
        ("advantage", "def f(r): return [x / max(r) for x in r]", "ZeroDivisionError"),
    ],
)
def test_a_broken_function_is_refused_before_a_run_is_made(project, key, code, cause):
    project.write("own.py", code)
    project.configure("grpo", f'{GRPO}{key} = "own:f"')
    with pytest.raises(burnish.InputError, match=cause):
        train(project)
    assert not project.run.exists()


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        ("sft", {"kl_penalty_coef": 0.1}, "sft would ignore"),
        ("sft", {"top_p": 0.9}, "sft would ignore"),
        ("sft", {"loss": "dapo"}, "sft has no loss"),
        ("grpo", {"teacher_model": "t"}, 'algorithm = "opd"'),
        ("grpo", {"loss": "gsp"}, "Did you mean 'gspo'"),
        ("grpo", {"advantage": "std"}, "no advantage"),
        ("grpo", {"clip_low": 0.1}, "reinforce has no such bound"),
        ("grpo", {"loss": "prime_rl", "clip_high": 0.3}, "no such bound"),
        ("grpo", {"clip_high": 0.28}, "must exceed 1"),
        ("grpo", {"solved_reward": 2.0}, "retire_solved_after"),
        ("grpo", {"group_size": 1}, "compared with its group"),
        ("grpo", {"top_k": 1}, "every token is certain"),
        ("opd", {"length_penalty_coef": 0.1}, "reward_weight"),
        ("opd", {"refill_rounds": 1}, "opd would ignore"),
        ("opd", {"teacher_tokenizer": "t"}, "local teacher"),
        ("opd", {"reward_weight": 1.0, "group_size": 1}, "compared with its group"),
    ],
)
def test_a_control_that_would_not_act_is_refused(algorithm, settings, cause):
    with pytest.raises(burnish.InputError, match=cause):
        configured(algorithm, **settings)


def test_each_environment_has_its_share_and_its_own_reward(project):
    project.reward(LOWERCASE_SHARE)
    project.write("other/environment.py", "def reward(task, reply):\n    return 9 + len(reply)\n")
    project.write("other/train.jsonl", json.dumps({"input": "Hello"}) + "\n")
    config = {
        "model": str(project.model),
        "algorithm": "grpo",
        "environments": {"a": {"id": "data", "weight": 3}, "b": {"id": "other"}},
        "train": {"max_steps": 3, "max_completion_tokens": 6, "max_examples": 2},
        "eval": {"max_examples": 0},
    }
    burnish.train(config, name="job", skip_check=True, quiet=True)
    for line in project.lines():
        a, b = line["environments"].values()
        assert (a["tasks"], b["tasks"]) == (3, 1)
        assert a["reward"] < 9 <= b["reward"]
    assert json.loads((project.run / "run.json").read_text())["train_tasks"] == 3
