"""Choosing the dtype, the kernel and what fits in memory."""

import shutil
from dataclasses import replace

import pytest
from test_templates import NEVER_THINKING, chat
from tiny import make_tokenizer

import burnish
from burnish.config.schema import ComputeConfig
from burnish.errors import InputError
from burnish.model import hardware, memory
from burnish.model.blueprint import Blueprint
from burnish.model.kernels import OneDnn

PINNED = ComputeConfig(device="cpu", dtype="float32", kernel="plain")


@pytest.mark.parametrize(("bfloat16", "winner"), [(0.5, "bfloat16"), (0.9, "float32")])
def test_the_faster_dtype_is_measured_once(tiny, tmp_path, monkeypatch, bfloat16, winner):
    seconds = {"float32": 1.0, "bfloat16": bfloat16}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hardware, "_measure", lambda placement, _: seconds.pop(placement.dtype))
    for _ in range(2):
        assert hardware.rank_placements(tiny.shape, "cpu", "auto", "plain")[0].dtype == winner


def test_a_missing_kernel_is_passed_over_unless_it_was_asked_for(tiny, monkeypatch):
    monkeypatch.setattr(OneDnn, "runs_on", lambda device, dtype: False)
    assert {p.kernel for p in hardware.rank_placements(tiny.shape, "cpu", "auto", "auto")} == {
        "plain"
    }
    with pytest.raises(InputError, match="onednn"):
        hardware.rank_placements(tiny.shape, "cpu", "auto", "onednn")


def test_as_memory_shrinks_the_budget_falls_then_checkpointing_starts(tiny, monkeypatch):
    shape = replace(tiny.shape, width=2048, mlp_width=8192, windows=(None,) * 24)
    model, choices = replace(Blueprint.read(tiny.source, PINNED), shape=shape), []

    def plan(free):
        monkeypatch.setattr(memory, "free_memory", lambda device: free)
        return memory.plan_compute(model, PINNED, longest=400, trained=13_000_000)

    free = 10**12
    with pytest.raises(InputError, match="needs about"):
        while True:
            choices.append(plan(free))
            assert choices[-1].estimated_bytes <= free
            free = choices[-1].estimated_bytes - 1
    assert choices[0].token_budget > choices[1].token_budget
    assert [one.activation_checkpointing for one in choices[:2] + choices[-1:]] == [
        False,
        False,
        True,
    ]


def test_memory_is_planned_for_every_branch_of_a_rewritten_conversation(project, tmp_path):
    model = shutil.copytree(project.model, tmp_path / "model")
    make_tokenizer(NEVER_THINKING).save_pretrained(model)
    thoughtful = f"<think>{'x' * 200}</think>yes"
    estimates = []
    for turns in (1, 8):
        project.rows("train", [{"messages": chat(*["Q", thoughtful] * turns)}])
        overrides = {"model": model, "compute.token_budget": 512}
        plan = burnish.train(project.config, overrides=overrides, dry_run=True, quiet=True)
        estimates.append(plan.estimates["memory_bytes"].value)
    assert estimates[0] < estimates[1]
