"""Runs that meet trouble keep what they learned, and resume to an honest verdict."""

import json
import shutil

import pytest
from test_train import LOWERCASE_SHARE, train

import burnish

JUDGE = f"""
from pathlib import Path

def reward(task, reply):
    steps = len(list(Path("runs/job/rollouts").glob("*")))
    if Path("outage").exists() and steps >= int(Path("outage").read_text()):
        raise ConnectionError("the judge is down")
    return {LOWERCASE_SHARE} + Path("bonus").exists() * 100
"""


@pytest.fixture
def interrupted(project):
    project.write("data/judge.py", JUDGE)
    project.write("data/environment.py", "from judge import reward")
    project.configure("grpo", "max_steps = 9")
    project.write("outage", "3")
    with pytest.raises(burnish.RunError, match="the judge is down"):
        train(project)
    (project.folder / "outage").unlink()
    return project


def test_an_outage_of_the_reward_loses_no_update(interrupted):
    assert train(interrupted).steps == 9
    assert "Resuming after step 3" in (interrupted.run / "log.txt").read_text()
    assert [line["unscored"] for line in interrupted.lines()] == [0] * 9


def test_retries_during_an_outage_use_up_no_steps_and_keep_the_base_scores(interrupted):
    base = interrupted.lines("eval/base.jsonl")
    interrupted.write("outage", "0")
    for _ in range(4):
        with pytest.raises(burnish.RunError, match="the judge is down"):
            train(interrupted)
    assert [one.step for one in burnish.Run("job").checkpoints()] == [3]
    assert interrupted.lines("eval/base.jsonl") == base


def test_steps_that_a_short_outage_cost_are_named_in_the_verdict(project):
    project.write("data/environment.py", JUDGE.replace("steps >=", "steps =="))
    project.configure("grpo", "max_steps = 4")
    project.write("outage", "2")
    assert "In 1 of 4 steps, most episodes could not be scored." in train(project).warnings


def test_an_edit_to_a_module_that_the_environment_imports_is_noticed_and_changes_nothing(
    interrupted,
):
    interrupted.write("data/judge.py", "raise SystemExit")
    verdict = train(interrupted)
    assert verdict.steps == 9
    assert "judge.py changed after this run was created" in verdict.warnings[-1]


def test_a_reward_that_changed_its_scale_unseen_does_not_pass_for_learning(interrupted):
    interrupted.write("bonus", "")
    assert abs(train(interrupted).difference) < 1


def test_nor_does_it_when_the_best_step_is_chosen(project):
    project.write("data/environment.py", JUDGE)
    project.configure("grpo", "max_steps = 9", rest="[eval]\nevery = 2\npatience = 9")
    project.write("outage", "3")
    with pytest.raises(burnish.RunError, match="the judge is down"):
        train(project)
    (project.folder / "outage").rename("bonus")
    assert abs(train(project).difference) < 1
    scores = project.lines("eval/scores.jsonl")
    assert [(one["step"], one["score"] >= 100) for one in scores] == [
        (step, True) for step in (0, 2, 4, 6, 8, 9)
    ]


def test_a_task_that_was_dropped_stays_dropped_whatever_the_environment_does_later(project):
    project.write(
        "data/environment.py",
        "import os\n"
        "from burnish import Task\n"
        "class Moody:\n"
        "    def tasks(self, split):\n"
        "        return [Task(str(n), f'Say {n}') for n in range(8 * (split == 'train'))]\n"
        "    async def run(self, task, policy):\n"
        "        padding = 'x' * 600 * (task.id == '3' and not os.path.exists('brief'))\n"
        "        reply = await policy([{'role': 'user', 'content': task.input + padding}])\n"
        "        return sum(map(ord, reply.text)) % 7\n"
        "def load_environment(): return Moody()\n",
    )
    project.configure("grpo", "max_steps = 1\nprompts_per_step = 8")
    train(project)
    project.write("brief", "")
    train(project, train__max_steps=3)
    assert "3" not in {rollout.task for rollout in burnish.Run("job").rollouts()}


def test_a_run_may_resume_in_less_memory(interrupted):
    train(interrupted, compute__token_budget=64, compute__activation_checkpointing=True)
    assert "activation checkpointing" in (interrupted.run / "log.txt").read_text()


def test_an_outage_in_the_last_evaluation_keeps_the_adapter_and_is_tried_again(project):
    project.write("data/environment.py", JUDGE)
    project.configure("grpo", "max_steps = 2")
    project.write("outage", "2")
    with pytest.raises(burnish.RunError, match="12 of 12"):
        train(project)
    assert (project.run / "adapter").is_dir()
    (project.folder / "outage").unlink()
    assert train(project).n == 12


def test_a_finished_run_rebuilds_its_adapter_and_its_verdict(project):
    verdict = train(project)
    shutil.rmtree(project.run / "adapter")
    assert train(project) == verdict
    (project.run / "verdict.json").unlink()
    assert train(project) == verdict
    (verdict.adapter / "adapter_model.safetensors").unlink()
    assert train(project) == verdict
    assert (verdict.adapter / "adapter_model.safetensors").exists()
    assert len({file.stat().st_mode for file in verdict.adapter.iterdir()}) == 1


def test_a_run_killed_before_it_saved_anything_gives_up_its_name(project):
    train(project)
    for part in ("adapter", "checkpoints"):
        shutil.rmtree(project.run / part)
    project.write("runs/job/events.jsonl", json.dumps({"state": "running"}) + "\n")
    assert train(project, train__max_steps=2).steps == 2


def test_an_error_in_a_rewards_task_group_costs_one_episode_and_not_the_run(project):
    project.write(
        "data/environment.py",
        "import asyncio\n"
        "async def judge(reply):\n"
        "    return 1 / (sum(map(ord, reply)) % 5)\n"
        "async def reward(task, reply):\n"
        "    async with asyncio.TaskGroup() as judges:\n"
        "        score = judges.create_task(judge(reply))\n"
        "    return score.result()\n",
    )
    project.configure("grpo", "max_steps = 1")
    assert train(project, eval__max_examples=0).steps == 1
    assert 0 < project.lines()[0]["unscored"] < 32
