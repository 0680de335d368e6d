"""Asynchronous RL with the local sampler."""

import asyncio
import threading
from collections import Counter

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from test_distillation import other_tokenizer, save_teacher
from test_train import LOWERCASE_SHARE, train

import burnish
from burnish.blocking import in_thread
from burnish.training import overlap
from burnish.training.amending import in_less_memory

# The first episode of task 7 never ends.
STRAGGLING = """
import asyncio, zlib
from pathlib import Path

async def reward(task, reply):
    if task.input == "Is 7 small?" and not Path("held").exists():
        Path("held").touch()
        try:
            await asyncio.Event().wait()
        finally:
            Path("let go").touch()
    return zlib.crc32(reply.encode()) / 2**32
"""
TWO_TURNS = """
import asyncio, zlib
from burnish import Task

class Talk:
    def tasks(self, split):
        return [Task(str(n), f"Is {n} small?") for n in range(24 * (split == "train"))]

    async def run(self, task, policy):
        messages = [{"role": "user", "content": task.input}]
        messages += [(await policy(messages)).message, {"role": "user", "content": "Sure?"}]
        await asyncio.sleep(0.04 * (int(task.id) % 5))
        return zlib.crc32((await policy(messages)).text.encode()) / 2**32

def load_environment():
    return Talk()
"""
ONE_PASS = "max_steps = 12\nprompts_per_step = 2\ngroup_size = 4\nlearning_rate = 0.01"


def configure(project, train=ONE_PASS, algorithm="grpo", rest=""):
    rest = f'[eval]\nmax_examples = 0\n[compute]\ndtype = "float32"\n{rest}'
    project.configure(algorithm, f"max_off_policy_steps = 2\n{train}", rest=rest)


def rollouts(project):
    steps = range(1, len(project.lines()) + 1)
    return [(step, one) for step in steps for one in project.lines(f"rollouts/step-{step}.jsonl")]


def check_each_task_is_trained_once(project):
    assert list(Counter(one["task"] for _, one in rollouts(project)).values()) == [4] * 24


@torch.no_grad()
def check_tokens_carry_their_version(project, max_lag):
    """Each logprob is PEFT's, under the checkpoint of the version that its token names."""
    peft = AutoPeftModelForCausalLM.from_pretrained(project.run / "adapter")
    for checkpoint in project.run.glob("checkpoints/step-*"):
        peft.load_adapter(checkpoint, f"{checkpoint.name}-")
    updated = [line["step"] for line in project.lines() if not line["skipped"]]
    lags = Counter()
    for step, rollout in rollouts(project):
        ids = []
        for turn in rollout["turns"]:
            ids = ids[: turn["kept"]] + turn["prompt"] + turn["tokens"]
            (version,) = set(turn["versions"])
            lags[sum(version < update < step for update in updated)] += 1
            if version:
                peft.set_adapter(f"step-{version}-")
                logits = peft(torch.tensor([ids])).logits[0, -len(turn["tokens"]) - 1 : -1]
                expected = logits.log_softmax(-1)[range(len(logits)), turn["tokens"]]
                assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert max(lags) == max_lag == max(line["max_policy_lag"] for line in project.lines())


def test_it_learns_from_samples_that_are_two_updates_old(project):
    project.reward(LOWERCASE_SHARE)
    configure(project, "max_steps = 16\nlearning_rate = 0.01")
    train(project)
    lines = project.lines()
    assert lines[-1]["reward"] > lines[0]["reward"] + 0.3
    assert [line["max_policy_lag"] for line in lines[:3]] == [0, 1, 2]
    for line in lines:
        assert 0 <= line["idle_seconds"] <= line["seconds"]
        assert line["accepted_per_second"] == pytest.approx(32 / line["seconds"])
    assert "lag 2.0" in (project.run / "log.txt").read_text()


def test_each_turn_is_sampled_by_the_newest_adapter_and_says_so(project):
    project.write("data/environment.py", TWO_TURNS)
    configure(project, f"{ONE_PASS}\nsave_every = 1")
    train(project)
    check_each_task_is_trained_once(project)
    check_tokens_carry_their_version(project, max_lag=2)


def test_a_straggler_is_passed_over_cancelled_and_played_again(project, monkeypatch):
    monkeypatch.setattr(overlap, "MIN_PATIENCE_SECONDS", 0.2)
    project.write("data/environment.py", STRAGGLING)
    configure(project)
    train(project)
    lines = project.lines()
    assert sum(line["stale_drops"] for line in lines) >= 1
    assert max(line["max_policy_lag"] for line in lines) == 2
    assert not any(line["unscored"] for line in lines)
    assert (project.folder / "let go").exists()
    check_each_task_is_trained_once(project)


@pytest.mark.parametrize("stop", [2, 4])
def test_4_a_resume_plays_the_groups_that_were_under_way(project, monkeypatch, stop):
    monkeypatch.setattr(overlap, "MIN_PATIENCE_SECONDS", 0.2)
    project.write("data/environment.py", STRAGGLING)
    configure(project)

    def fail(history, *_):
        if len(history) == stop:
            raise burnish.RunError("Stopped.")

    with monkeypatch.context() as patch, pytest.raises(burnish.RunError, match="Stopped"):
        patch.setattr("burnish.training.loop.check_health", fail)
        train(project)
    assert train(project).steps == 12
    assert f"Resuming after step {stop}" in (project.run / "log.txt").read_text()
    check_each_task_is_trained_once(project)


def test_flat_groups_are_replaced(project):
    # Timing decides which spares are drawn, so there are fewer flat tasks than rounds.
    project.reward(f"{LOWERCASE_SHARE} * bool(int(task.input.split()[1]) % 4)")
    configure(project, "max_steps = 4\nrefill_rounds = 10")
    train(project)
    for line in project.lines():
        assert line["tasks"] - line["replaced"] == 4 == line["tasks"] - line["flat_groups"]
    assert sum(line["replaced"] for line in project.lines())


def test_a_teacher_grades_old_samples(project):
    teacher = f'teacher_model = "{project.model}"\nteacher_system = "Be brief."'
    configure(project, f"max_steps = 4\n{teacher}", "opd")
    train(project)
    assert all(line["divergence"] > 0 for line in project.lines())
    assert project.lines()[-1]["policy_lag"] == 2


def test_an_old_sample_is_compared_with_the_teacher_as_the_learner_now_sees_it(project):
    save_teacher(project.folder / "teacher", other_tokenizer())
    configure(project, 'max_steps = 2\nlearning_rate = 0.01\nteacher_model = "teacher"', "opd")
    train(project)
    # At any other temperature than 1, the recorded logprobs cannot be used.
    train(project, "rescored", train__temperature=1 + 1e-7)
    line, rescored = project.lines()[1], project.lines(run="rescored")[1]
    assert line["policy_lag"] == 1 and line["logprob_mismatch"] > 0.01
    assert line["divergence"] == pytest.approx(rescored["divergence"], abs=1e-3)


@pytest.mark.parametrize(
    ("lag", "sampler", "left"), [(2, None, 32), (0, None, 64), (2, {"devices": ["cpu"]}, 64)]
)
def test_an_update_that_runs_out_of_memory_shrinks_the_cache_beside_it(lag, sampler, left):
    config = {"compute": {"token_budget": 768}, "train": {"max_off_policy_steps": lag}}
    manifest = {"config": config | {"sampler": sampler}, "digests": {}, "cache_tokens": 64}
    assert in_less_memory(manifest, "update")["cache_tokens"] == left


def test_an_error_in_any_group_ends_the_run(project, monkeypatch):
    async def broken(self, request, on_token=None):
        raise burnish.RunError("The sampler broke.")

    monkeypatch.setattr("burnish.sampler.engine.LocalSampler.sample", broken)
    configure(project)
    with pytest.raises(burnish.RunError, match="The sampler broke"):
        train(project)


def test_a_cancellation_waits_for_an_update_in_a_thread_and_lands_after_it():
    begun, happened = threading.Event(), []

    async def step():
        task = asyncio.current_task()

        def update():
            begun.set()
            while not task.cancelling():
                pass
            return "updated"

        happened.append(await in_thread(update))
        await asyncio.sleep(0)
        happened.append("went on")

    async def cancel_it():
        stepping = asyncio.create_task(step())
        await asyncio.to_thread(begun.wait)
        stepping.cancel()
        await asyncio.wait([stepping])
        return stepping.cancelled()

    assert asyncio.run(cancel_it())
    assert happened == ["updated"]
