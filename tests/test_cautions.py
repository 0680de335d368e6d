"""Warnings of settings that the tasks would not let act."""

import json
import shutil

import pytest
from test_train import train
from tiny import make_tokenizer

import burnish


def warnings_of(project, **overrides):
    plan = burnish.train(
        project.config, overrides=overrides, dry_run=True, skip_check=True, quiet=True
    )
    return " ".join(plan.warnings)


@pytest.mark.parametrize(
    ("key", "harmless", "harmful", "warning"),
    [
        ("stop_sequences", ["no"], ["es"], "is in the gold answer 'yes'"),
        ("structured_outputs", {"regex": "y.*"}, {"choice": ["yes!"]}, "'yes' does not follow"),
    ],
)
def test_a_gold_answer_that_no_reply_could_equal(project, key, harmless, harmful, warning):
    assert "gold answer" not in warnings_of(project, **{f"train.{key}": harmless})
    assert warning in warnings_of(project, **{f"train.{key}": harmful})


def test_settings_for_replies_with_raw_text(project):
    for split in ("train", "dev"):
        project.rows(split, [{"text": f"{split} {n}"} for n in range(4)])
    assert "do nothing" not in warnings_of(project)
    assert "do nothing" in warnings_of(project, **{"train.stop_sequences": ["x"]})


def test_an_environment_that_is_too_light_to_be_drawn(project):
    text = project.config.read_text().replace("[environment]", "[environments.a]")
    project.config.write_text(f'{text}\n[environments.b]\nid = "data"\nweight = 0.001')
    assert "b has so little weight" in warnings_of(project)


def test_retirement_in_a_single_pass(project):
    project.configure("grpo", "retire_solved_after = 1")
    assert "retire_solved_after does nothing" in warnings_of(project)
    assert "retire_solved_after" not in warnings_of(project, **{"train.epochs": 2})


def test_a_run_from_before_spacing_was_read_goes_on_as_it_began(project):
    project.model = shutil.copytree(project.model, project.folder / "spaced")
    spaced = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|end|>{% endfor %}"
    asking = "{% if add_generation_prompt %}[assistant]{% endif %}"
    make_tokenizer(spaced + asking).save_pretrained(project.model)
    project.configure(train="max_steps = 30\nlearning_rate = 0.01")
    assert train(project).examples[0].tuned == "yes"
    manifest = json.loads((project.run / "run.json").read_text())
    del manifest["spaces_replies"]
    (project.run / "run.json").write_text(json.dumps(manifest))
    assert train(project, train__max_steps=31).examples[0].tuned == " yes"
