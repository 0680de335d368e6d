"""`env test`, `env setup` and the check before a run. The corpus has the kinds of flaw."""

import json
import subprocess
import sys

import pytest
from tiny import save_model

import burnish

ROWS = [{"input": f"What follows {n}?", "output": str(n + 1)} for n in range(10, 90)]
COUNTING = """
def reward(task, reply):
    with open("calls", "a") as calls:
        calls.write("x")
    return float(reply == task.output)
"""


@pytest.fixture
def project(project):
    project.rows("train", ROWS[:60])
    project.rows("dev", ROWS[60:])
    return project


def check(*arguments, **options):
    report = burnish.check_environment(*arguments, quiet=True, **options)
    return report.status, {finding.check for finding in report.findings}


def test_a_failure_shows_the_task_the_text_the_scores_and_the_mend(project):
    project.reward("print('scoring') or float(reply.strip() in task.output)")
    shown = project.cli("env", "test", "data")
    assert shown.returncode == 1
    for part in ("train.jsonl:1", "What follows 10?", "scored: ''", "gold 1;", "fix:", "Failed"):
        assert part in shown.stdout

    as_json = project.cli("env", "test", "data", "--json")
    report = json.loads(as_json.stdout)
    assert (as_json.returncode, report["status"]) == (1, "fail")
    assert report["findings"][0].keys() >= {"check", "severity", "message"}
    assert "scoring" in as_json.stderr


def test_warnings_exit_0_and_bad_usage_exits_2(project):
    project.reward("float(task.output in reply.split())")
    assert project.cli("env", "test", "data").returncode == 0
    for usage in (["dta"], ["data", "--algorithm", "ppo"], ["data", "--param", "x"]):
        result = project.cli("env", "test", *usage)
        assert (result.returncode, result.stdout) == (2, "")
    misspelt = project.cli("env", "test", "data", "--param", "sytem=Hi")
    assert (misspelt.returncode, "Did you mean 'system'" in misspelt.stdout) == (1, True)


def test_without_a_config_it_loads_neither_torch_nor_transformers(project):
    code = (
        "import sys, burnish; burnish.check_environment('data'); "
        "sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("cap", [None, 0, 1, 9, 30])
def test_the_number_of_scorer_calls_is_true_and_can_be_capped(project, cap):
    project.write("data/environment.py", COUNTING)
    project.write("calls", "")
    report = burnish.check_environment("data", max_calls=cap, quiet=True)
    assert report.status == "pass"
    assert report.calls == len((project.folder / "calls").read_text())
    assert report.calls > 100 if cap is None else report.calls <= cap
    assert cap != 0 or report.findings[0].check == "not-judged"


def test_a_small_cap_still_finds_a_constant_reward(project):
    project.reward("0.5")
    assert check("data", max_calls=5) == ("fail", {"constant-reward", "not-judged"})


@pytest.mark.parametrize("algorithm", ["sft", "opd"])
def test_a_reward_that_is_not_trained_on_is_not_judged(project, algorithm):
    project.reward("0")
    assert check("data", algorithm=algorithm) == ("pass", {"not-judged"})


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        (r"Put it in \boxed{}.", r"\\boxed\{(.*)\}"),
        ("Use <answer></answer> tags.", "<answer>(.*)</answer>"),
        ("End with 'FINAL: <number>'.", "FINAL: (.*)"),
        ('Reply as {"next": 5}.', r'"next": (.*)\}'),
    ],
)
def test_a_bare_gold_is_given_in_the_form_that_the_prompt_asks_for(project, asked, pattern):
    project.reward(f"float(__import__('re').findall({pattern!r}, reply) == [task.output])")
    assert check("data", params={"system": asked}) == ("pass", set())
    assert check("data") == ("fail", {"zero-reward"})


def test_a_seeded_noisy_scorer_is_random_and_no_leak(project):
    code = "import random\nrng = random.Random(1)\ndef reward(task, reply): return rng.random()"
    project.write("data/environment.py", code)
    assert check("data") == ("fail", {"random-reward"})


@pytest.mark.parametrize("seed", range(6))
def test_a_judge_that_slips_now_and_then_does_not_fail(project, seed):
    slips = "def reward(task, reply): return (reply == task.output) != (random.random() < 0.08)"
    project.write("data/environment.py", f"import random\nrandom.seed({seed})\n{slips}")
    assert check("data")[0] != "fail"


def test_a_hang_on_one_task_is_a_warning_and_on_all_a_failure(project):
    project.reward(
        "__import__('time').sleep(99 * (task.output == '11')) or float(reply == task.output)"
    )
    assert check("data", timeout_seconds=0.5) == ("warn", {"hang"})
    project.reward("__import__('time').sleep(99)")
    assert check("data", timeout_seconds=0.5) == ("fail", {"hang", "not-judged"})


def test_text_that_would_act_on_a_terminal_is_spelled_out(project, capsys):
    project.rows("train", [row | {"input": f"\x1b[2J[red]{row['input']}"} for row in ROWS[:60]])
    project.reward("0")
    burnish.check_environment("data")
    assert r"\x1b[2J[red]What" in capsys.readouterr().out


def test_a_model_that_cannot_be_had_leaves_only_the_token_limits_unchecked(project):
    config = {"model": "./missing", "algorithm": "grpo", "environment": {"id": "data"}}
    assert check(config) == ("pass", {"not-judged"})


def test_train_refuses_a_failing_environment_and_leaves_no_run_unless_told_to_go_on(project):
    project.reward("len(reply)")
    project.configure("grpo", "max_steps = 1")
    refused = project.cli("train", project.config)
    assert refused.returncode == 1
    assert "length-reward" in refused.stderr
    assert "--skip-check" in refused.stderr
    assert not project.run.parent.exists()
    assert project.cli("train", project.config, "--skip-check").returncode == 0


def test_train_keeps_to_the_configs_cap_and_logs_the_checks_warnings(project):
    project.reward("float(task.output in reply.split())")
    project.configure("grpo", "max_steps = 1")
    with pytest.raises(burnish.RunError, match="never varied"):
        burnish.train(project.config, overrides={"environment.max_check_calls": 7}, quiet=True)
    log = (project.run / "log.txt").read_text()
    assert "with 7 scorer call(s)" in log
    assert "all answers listed scores as high as gold" in log


def test_missing_packages_and_secrets_are_reported_before_any_code_runs(project):
    project.write("data/environment.py", "raise SystemExit")
    wanted = {"environment.pip": ["no-such-package"], "environment.secrets": ["NO_SUCH_KEY"]}
    with pytest.raises(burnish.InputError, match=r"(?s)no-such-package.*NO_SUCH_KEY"):
        burnish.train(project.config, overrides=wanted, quiet=True)


@pytest.mark.parametrize("kind", ["single-turn", "multi-turn", "tools"])
def test_a_scaffold_passes_its_own_check_and_trains(project, kind):
    assert project.cli("env", "setup", "my env", "--kind", kind).returncode == 0
    for name in ("sft", "grpo"):
        config = project.folder / f"my env/{name}.toml"
        config.write_text(config.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "../m"))
    save_model(project.folder / "m", max_position_embeddings=2048)
    for target in ("my env", "my env/grpo.toml"):
        report = burnish.check_environment(target, quiet=True)
        assert not [f for f in report.findings if f.severity != "info" and f.check != "token-limit"]
    short = {"train.max_steps": 2, "eval.max_examples": 4}
    verdict = burnish.train("my env/sft.toml", overrides=short, quiet=True)
    assert verdict.tuned.loss < verdict.base.loss


def test_setup_overwrites_nothing(project):
    mine = project.write("data/grpo.toml", "mine")
    before = sorted(project.folder.rglob("*"))
    with pytest.raises(burnish.InputError, match="already exists"):
        burnish.setup_environment("data")
    assert (sorted(project.folder.rglob("*")), mine.read_text()) == (before, "mine")
