"""Several environments in one run."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest

import burnish
from burnish.config.rules import validate
from burnish.config.schema import MAX_ENVIRONMENTS
from burnish.config.source import ConfigSource
from burnish.config.stored import stored_config
from burnish.launch.limits import stall_seconds
from burnish.redaction import redact
from burnish.training.amending import binding

HEAD = 'model = "m"\nalgorithm = "grpo"\n'
TWO = '[environments.low]\nid = "low"\n[environments.high]\nid = "high"\nweight = 3\n'
REWARD = """
import scale

def reward(task, reply):
    return scale.FLOOR + (reply == task.output) / 2 + sum(reply.encode()) % 7 / 100
"""


@pytest.fixture
def mixed(project):
    """Two environments whose task ids, file names and module names are all the same."""
    for name, floor, held_out in (("low", 10, 3), ("high", 20, 5)):
        for split, numbers in (("train", range(8)), ("dev", range(30, 30 + held_out))):
            rows = (
                {"id": n, "input": f"Is {n} {name}?", "output": str(2 * n + 1)} for n in numbers
            )
            project.write(f"{name}/{split}.jsonl", "".join(f"{json.dumps(r)}\n" for r in rows))
        project.write(f"{name}/environment.py", REWARD)
        project.write(f"{name}/scale.py", f"FLOOR = {floor}\n")
    project.configure("grpo", "max_steps = 2\ngroup_size = 4")
    project.config.write_text(re.sub(r"\[environment]\n.*\n.*\n", TWO, project.config.read_text()))
    return project


def train(project, overrides=None, **options):
    options = {"quiet": True, "skip_check": True} | options
    return burnish.train(project.config, overrides=overrides, **options)


def floors(verdict):
    return {
        name: (part.n, int(part.base.score), int(part.tuned.score))
        for name, part in verdict.environments.items()
    }


@pytest.mark.parametrize(
    ("text", "overrides", "said", "place"),
    [
        ("", {}, "has no 'environment'", "job.toml"),
        (TWO + '[environment]\nid = "x"', {}, "both", "job.toml:8"),
        (TWO, {"environment.workers": 2}, "environments.NAME.KEY", "--set environment.workers"),
        ("[environments]", {}, "names no environment", "job.toml:3"),
        ('[environments]\nid = "x"', {}, "[environments.math]", "job.toml:4"),
        ('[[environments]]\nid = "x"', {}, "[environments.math]", "job.toml:3"),
        ('[environment.low]\nid = "x"', {}, "write [environments.low]", "job.toml:3"),
        ('[environment]\nid = "x"\nweight = 2', {}, "under [environments.NAME]", "job.toml:5"),
        (TWO + '[environments."../up"]\nid = "x"', {}, "cannot name", "job.toml:8"),
        (TWO + '[environments.""]\nid = "x"', {}, "cannot name", "job.toml:8"),
        (TWO + '[environments.Low]\nid = "x"', {}, "only in case", "job.toml:8"),
        (TWO + "[environments.third]", {}, "'third' has no id", "job.toml:8"),
        (TWO, {"environments.hihg.weight": 2}, "mean 'high'", "--set environments.hihg.weight"),
        (TWO, {"environments.low.weight": 0}, "greater than 0", "--set environments.low.weight"),
        (TWO + "wieght = 2", {}, "mean 'weight'", "job.toml:8"),
        (TWO + 'reward = "json"', {}, "under [environments.high], as params", "job.toml:8"),
        (TWO + 'params = { api_key = "abcdefghijklmnop" }', {}, "a secret", "job.toml:8"),
        (TWO + 'secrets = ["UNSET_IN_TESTS"]', {}, "high: The environment needs", "job.toml:8"),
        (TWO + 'pip = ["no-such-package"]', {}, "is not installed", "job.toml:8"),
        (TWO.replace('"high"', '"./gone"'), {}, "high: There is no data", "job.toml:6"),
        (TWO.replace('"high"', '"data"') + "params.reward = 'jsn'", {}, "'json'", "job.toml:8"),
        (TWO + "[train]\nbeta = 0.1", {}, "mean 'kl_penalty_coef'", "job.toml:9"),
        (TWO + "[train]\nload_in_4bit = true", {}, "'quantization' under [compute]", "job.toml:9"),
        (
            "".join(f'[environments.e{n}]\nid = "x"\n' for n in range(MAX_ENVIRONMENTS + 1)),
            {},
            f"The limit is {MAX_ENVIRONMENTS}",
            f"job.toml:{3 + 2 * MAX_ENVIRONMENTS}",
        ),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_bad_mixture_is_refused_at_its_line(project, text, overrides, said, place):
    shutil.copytree(project.folder / "data", project.folder / "low")
    project.config.write_text(HEAD + text)
    with pytest.raises(burnish.InputError) as caught:
        burnish.train("job.toml", overrides=overrides, quiet=True)
    assert said in str(caught.value)
    assert caught.value.where == place


def test_a_config_is_stored_in_the_form_that_it_was_written_in():
    for text, key in (('[environment]\nid = "x"', "environment"), (TWO, "environments")):
        config = validate(tomllib.loads(HEAD + text))
        stored = config.model_dump(mode="json")
        assert stored.keys() & {"environment", "environments"} == {key}
        assert stored_config(stored).members.keys() == config.members.keys()
    stored["environments"]["../up"] = {"id": "x"}
    with pytest.raises(burnish.InputError, match="does not understand"):
        stored_config(stored)


def test_the_supervisor_waits_for_the_slowest_environment():
    timeouts = {"environments.low.timeout_seconds": 500, "environments.high.timeout_seconds": 900}
    config = ConfigSource.read(tomllib.loads(HEAD + TWO), timeouts).load()
    assert stall_seconds(config, "sampling") == 4 * 900
    assert stall_seconds(config, "loading") == 12 * (500 + 900)


def test_each_task_is_scored_by_its_own_frozen_code_after_the_originals_are_gone(mixed):
    expected = {"low": (3, 10, 10), "high": (5, 20, 20)}
    first = train(mixed)
    assert floors(first) == expected
    assert (first.n, first.base.score) == (8, pytest.approx((3 * 10 + 5 * 20) / 8, abs=0.6))
    assert (mixed.run / "environments/high/environment/scale.py").read_text() == "FLOOR = 20\n"

    mixed.write("high/scale.py", "FLOOR = 99\n")
    (edited,) = [line for line in train(mixed).warnings if "changed after" in line]
    assert edited.startswith("high: scale.py changed")
    with pytest.raises(burnish.InputError, match=r"environments.high.weight was 3.0, and is now 2"):
        train(mixed, {"environments.high.weight": 2})
    with pytest.raises(burnish.InputError, match=r"environments.more.id was unset"):
        train(mixed, {"environments.more.id": "data"})

    for name in expected:
        shutil.rmtree(mixed.folder / name)
    longer = train(mixed, {"train.max_steps": 3, "environments.low.timeout_seconds": 7})
    assert (longer.steps, floors(longer)) == (3, expected)
    stored = json.loads((mixed.run / "run.json").read_text())["config"]["environments"]
    assert [one["timeout_seconds"] for one in stored.values()] == [7, 120]
    for rollout in burnish.Run("job").rollouts():
        assert int(rollout.reward) == (10 if "low" in rollout.input else 20)
    for line in mixed.lines():
        drawn = {
            name: (one["tasks"], int(one["reward"])) for name, one in line["environments"].items()
        }
        assert drawn == {"low": (1, 10), "high": (3, 20)}

    (mixed.run / "environments/low/environment/scale.py").write_text("FLOOR = 0\n")
    with pytest.raises(burnish.BurnishError, match=r"low: The run's environment/scale.py has"):
        train(mixed, {"train.max_steps": 4})


def test_an_environment_around_the_runs_folder_does_not_copy_the_run_into_itself(mixed):
    for file in (mixed.folder / "low").iterdir():
        shutil.copy(file, mixed.folder)
    train(mixed, {"environments.low.id": ".", "environments.high.id": "data"})
    copy = mixed.run / "environments/low/environment"
    assert (copy / "scale.py").exists()
    assert not (copy / "runs").exists()


def test_sft_mixes_raw_text_with_scored_rows_and_can_be_extended(mixed, capsys):
    for split, count in (("train", 12), ("dev", 4)):
        rows = (json.dumps({"text": f"Chapter {n} of the {split} book."}) for n in range(count))
        mixed.write(f"book/{split}.jsonl", "\n".join(rows))
    environments = {"rows": {"id": "data"}, "book": {"id": "book"}}
    config = {"model": str(mixed.model), "algorithm": "sft", "environments": environments}
    config["train"] = {"max_examples": 8, "max_completion_tokens": 4}
    verdict = burnish.train(config)
    assert (verdict.name, verdict.steps, verdict.n, verdict.base.unscored) == (
        "rows+book",
        2,
        12,
        0,
    )
    judged = {name: (part.judged_by, part.n) for name, part in verdict.environments.items()}
    assert judged == {"rows": ("score", 12), "book": ("loss", 4)}
    assert re.search(r"^book +4  loss ", capsys.readouterr().out, re.MULTILINE)
    assert burnish.train(config, overrides={"train.epochs": 2}, quiet=True).steps == 4


def test_the_check_names_the_environment_at_fault(mixed, monkeypatch):
    monkeypatch.setenv("BURNISH_TEACHER_KEY", "sh0rt-k")
    leak = (
        "import os\ndef reward(task, reply):\n    raise OSError(os.environ['BURNISH_TEACHER_KEY'])"
    )
    mixed.write("high/environment.py", leak)
    (mixed.folder / "low/environment.py").unlink()
    report = burnish.check_environment(mixed.config, quiet=True)
    assert "OSError: [BURNISH_TEACHER_KEY]" in report.findings[0].detail
    failures = [finding.message for finding in report.findings if finding.severity == "fail"]
    assert {message.partition(":")[0] for message in failures} == {"high"}
    assert report.tasks == 8 + 3 + 8 + 5
    with pytest.raises(burnish.RunError, match="high: The environment fails its check"):
        train(mixed, skip_check=False)
    assert not mixed.run.exists()


def test_a_param_for_the_check_goes_to_the_environment_that_it_names(project):
    environments = {name: {"id": "data"} for name in ("one", "two")}
    config = {"model": str(project.model), "algorithm": "sft", "environments": environments}
    report = burnish.check_environment(config, params={"two.reward": "jsn"}, quiet=True)
    (failure,) = (finding for finding in report.findings if finding.severity == "fail")
    assert failure.message == "two: There is no stock reward 'jsn'."
    with pytest.raises(burnish.InputError, match=r"NAME\.key=value, with one of: one, two"):
        burnish.check_environment(config, params={"reward": "json"}, quiet=True)


def test_a_dry_run_of_the_guides_example_names_and_counts_every_environment(project):
    guide = (Path(__file__).parents[1] / "docs/mixing.md").read_text()
    config = tomllib.loads(re.findall(r"```toml\n(.*?)```", guide, re.DOTALL)[0])
    for settings in config["environments"].values():
        shutil.copytree(project.folder / "data", project.folder / settings["id"])
        settings.pop("params", None)
    overrides = {"model": str(project.model), "train.max_completion_tokens": 6}
    plan = burnish.train(config, overrides=overrides, dry_run=True, skip_check=True, quiet=True)
    assert (plan.name, plan.train_tasks, plan.dev_tasks) == ("math+bookings", 48, 24)
    assert all(part in "".join(plan.summary) for part in ("math, weight 3", "bookings, weight 1"))


@pytest.mark.parametrize(("reward_weight", "fails"), [(None, False), (0.5, True)])
def test_a_flat_reward_fails_distillation_only_if_it_is_learned_from(project, reward_weight, fails):
    project.reward("1.0")
    weight = f"reward_weight = {reward_weight}" if reward_weight else ""
    project.configure("opd", f'teacher_model = "teacher"\n{weight}')
    report = burnish.check_environment(project.config, quiet=True)
    assert (report.algorithm, report.status == "fail") == ("opd", fails)


def test_a_teachers_server_may_move_and_its_key_is_never_stored(monkeypatch):
    assert not binding({"train.teacher_url": ("http://127.0.0.1:1", "http://127.0.0.1:2")})
    assert binding({"train.teacher_url": (None, "http://127.0.0.1:2")})
    assert binding({"compute.quantization": (None, "4bit")})

    monkeypatch.setenv("BURNISH_TEACHER_KEY", "sh0rt-k")
    settings = {"model": "m", "algorithm": "opd", "environment": {"id": "x"}}
    for url in ("http://127.0.0.1/v1?key=sh0rt-k", "http://me:word@127.0.0.1/v1"):
        with pytest.raises(burnish.InputError, match="URL holds a secret"):
            validate(settings | {"train": {"teacher_model": "t", "teacher_url": url}})
    assert redact("Bearer sh0rt-k") == "Bearer [BURNISH_TEACHER_KEY]"
