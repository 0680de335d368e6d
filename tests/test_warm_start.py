"""`init_from_adapter`, and the KL penalty that is anchored to it."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from test_train import LEARNS, LOWERCASE_SHARE, train, weights
from tiny import reference_logprobs

import burnish
from burnish.types import Sample, Turn

STEPS = {
    "sft": "max_steps = 2\n",
    "grpo": "max_steps = 2\ngroup_size = 4\n",
    "opd": 'max_steps = 2\nteacher_model = "first"\nteacher_system = "Shout."\n',
}


@pytest.mark.parametrize(("before", "after"), [("sft", "grpo"), ("grpo", "opd"), ("opd", "sft")])
def test_one_algorithm_goes_on_from_another(project, before, after):
    train(project, "first", eval__max_examples=0)
    project.reward(LOWERCASE_SHARE)
    project.configure(before, f"{STEPS[before]}lora_rank = 3\nlearning_rate = 0.02")
    earlier = train(project, "earlier")
    project.configure(after, f'{STEPS[after]}init_from_adapter = "earlier"\nlearning_rate = 1e-4')
    verdict = train(project)
    assert verdict.started_from == "earlier"
    assert verdict.base.loss == earlier.tuned.loss != earlier.base.loss
    moved = [(w - weights(project, "earlier")[n]).abs().max() for n, w in weights(project).items()]
    assert 0 < max(moved) < 3e-4


def test_kl_is_to_the_starting_adapter_also_after_a_resume_without_it(project, tiny):
    project.configure(train=f"{LEARNS}\nsave_every = 2")
    train(project, "first", train__max_steps=4, eval__max_examples=0)
    start = shutil.copytree(
        project.folder / "runs/first/checkpoints/step-2", project.folder / "kept"
    )
    project.reward(LOWERCASE_SHARE)
    settings = 'init_from_adapter = "first/step-2"\nkl_penalty_coef = 0.5\nlearning_rate = 0.01'
    project.configure("grpo", settings, rest='[compute]\ndtype = "float32"')
    train(project, train__max_steps=2, eval__max_examples=0)
    shutil.rmtree(project.folder / "runs/first")
    train(project, train__max_steps=3, eval__max_examples=0)

    first, _, third = project.lines()
    assert first["kl"] == pytest.approx(0, abs=1e-9)
    anchor, gaps = PeftModel.from_pretrained(tiny.reference(), start), []
    for record in project.lines("rollouts/step-3.jsonl"):
        (turn,) = record["turns"]
        ids = Turn(tuple(turn["prompt"]), Sample(tuple(turn["tokens"])))
        gaps.append(reference_logprobs(anchor, ids).detach() - torch.tensor(turn["logprobs"]))
    gap = torch.cat(gaps)
    assert third["kl"] == pytest.approx(float((gap.exp() - gap - 1).mean()), rel=1e-3)
    assert third["kl"] > 0.01


def test_the_template_is_inherited_and_a_missing_system_prompt_is_noticed(project):
    project.configure(params='system = "Agree."')
    earlier = train(project, "earlier", chat_template="plain")
    verdict = train(project, train__init_from_adapter="earlier")
    assert verdict.base.loss == earlier.tuned.loss
    assert (verdict.adapter / "chat_template.jinja").exists()
    assert not any("starting adapter" in warning for warning in verdict.warnings)
    project.configure()
    verdict = train(project, "other", train__init_from_adapter="earlier")
    assert any("system prompt 'Agree.'" in warning for warning in verdict.warnings)


def peft_folder(project, tiny, **settings):
    config = LoraConfig(init_lora_weights=False, **{"target_modules": ["q_proj"]} | settings)
    get_peft_model(tiny.reference(), config).save_pretrained(project.folder / "theirs")
    project.configure(train='max_steps = 2\ninit_from_adapter = "theirs"')
    return project.folder / "theirs"


def test_a_peft_folder_keeps_its_shape_and_its_meaning(project, tiny):
    shape = {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}
    folder = peft_folder(project, tiny, target_modules=["q_proj", "up_proj"], r=5, **shape)
    verdict = train(project, train__learning_rate=1e-7)
    ids = torch.tensor([[5, 9, 200, 31]])
    before, after = (
        PeftModel.from_pretrained(tiny.reference(), one)(ids).logits
        for one in (folder, verdict.adapter)
    )
    assert (before - after).abs().max() < 1e-2 < (before - tiny.reference()(ids).logits).abs().max()
    assert json.loads((project.run / "run.json").read_text())["config"]["train"]["lora_rank"] == 5


@pytest.mark.parametrize(
    ("settings", "overrides", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({}, {"train.lora_rank": 16}, "has rank 8"),
        ({}, {"train.lora_targets": ["v_proj"]}, "lora_targets is not that of"),
        ({}, {"train.init_from_adapter": "nobody"}, "no run or adapter"),
    ],
)
def test_the_dry_run_refuses_an_adapter_that_does_not_fit(
    project, tiny, settings, overrides, cause
):
    peft_folder(project, tiny, **settings)
    with pytest.raises(burnish.InputError, match=cause):
        burnish.train(project.config, overrides=overrides, dry_run=True, quiet=True)


def test_another_base_is_warned_of_and_a_changed_copy_stops_a_resume(project, tiny):
    peft_folder(project, tiny)
    copy = shutil.copytree(project.model, project.folder / "copy")
    assert any("same model" in warning for warning in train(project, model=str(copy)).warnings)
    with (project.run / "borrowed/start/adapter_config.json").open("a") as file:
        file.write("\n")
    with pytest.raises(burnish.BurnishError, match="own files have changed"):
        train(project, model=str(copy), train__max_steps=3)
