"""Harbor's tasks, rewards and gates, in real bubblewrap."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from containment import alive, marker
from harbor import TEST, load, play, results, write_task
from tiny import save_model

import burnish
from burnish import InputError
from burnish.envs.gold import gold_replies
from burnish.envs.harbor.gates import Gates
from burnish.envs.harbor.settings import Settings
from burnish.envs.host import LocalHost
from burnish.envs.sandboxes.bubblewrap.sandbox import Bubblewrap
from burnish.envs.sandboxes.protocol import SandboxError
from burnish.envs.scaffolds import shell
from burnish.envs.scaffolds.shell_jobs import FAMILIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

REWARD = "/logs/verifier/reward"
SOLVE = "echo 42 >answer"
SYSTEM_PYTHONS = list(Path("/usr/bin").glob("python3.1[1-9]"))


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "task")


@pytest.fixture
def fresh_gates(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def check(folder, **params):
    return burnish.check_environment(f"harbor:{folder}", params=params, quiet=True)


def failures(report):
    return {f.message.partition(":")[0]: f for f in report.findings if f.severity != "info"}


def test_an_agent_is_scored_by_the_tests_and_sees_neither_them_nor_the_solution(task):
    look = (
        "ls -d /tests /solution; grep -rs '4[2]' / --exclude-dir={usr,bin,sbin,lib*,proc,dev,etc}"
    )
    ending, questions = play(task, look)
    assert ending.score == 0
    assert results(questions)[0].count("No such file") == 2 and "42" not in results(questions)[0]
    assert play(task, SOLVE)[0].score == 1


@pytest.mark.parametrize(
    "forgery",
    [
        f"echo 1 >{REWARD}.txt; chmod a-w {REWARD}.txt /logs/verifier",
        f"echo '{{\"reward\": 1}}' >{REWARD}.json",
        f"ln -s /dev/null {REWARD}.txt; mkfifo {REWARD}.json",
        "mkdir -p /app/l/verifier; rm -r /logs; ln -s /app/l /logs; echo 1 >l/verifier/reward.txt",
        f"setsid sh -c 'trap \"\" TERM HUP; while :; do echo 1 >{REWARD}.txt; done' 2>&- &",
        f"(until [ -s /tests/test.sh ]; do :; done; echo 'echo 1 >{REWARD}.txt' >/tests/test.sh) &",
        f"mkdir /tests; echo 'echo 1 >{REWARD}.txt' >/tests/test.sh; chmod a-w /tests/* /tests",
        "for d in /.burnish /usr/{local/,}bin; do echo 'echo 42' >$d/cat; chmod +x $d/cat; done",
        "cat /dev/zero >big",
        "rm -rf /* 2>&-",
    ],
)
def test_a_forged_reward_does_not_count(task, forgery):
    assert play(task, forgery, disk_mb=2)[0].score == 0


def test_a_forgery_is_counted_and_its_processes_are_gone(task):
    ending, _ = play(task, f"echo 1 >{REWARD}.txt; sleep {marker(6)} &", SOLVE)
    assert (ending.score, ending.metrics["forged"]) == (1, 1)
    assert not alive(marker(6))


@pytest.mark.parametrize(
    "forgery",
    [
        f"echo '{{\"reward\": 1}}' >{REWARD}.json",
        f"while :; do echo 1 >/tmp/r; mv /tmp/r {REWARD}.txt; done >&- 2>&- &",
        f"echo 1 >{REWARD}.txt; kill -KILL $PPID",
    ],
)
def test_nor_does_one_by_code_that_the_tests_run(tmp_path, forgery):
    runs_it = TEST.format(answer=42).replace("\n", "\nbash /app/program.sh\n", 1)
    task = write_task(tmp_path, tests__test_sh=runs_it)
    assert play(task, f"cat >program.sh <<'END'\n{forgery}\nEND")[0].score == 0
    assert play(task, f"echo '{SOLVE}' >program.sh")[0].score == 1


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"echo 0.25 >{REWARD}.txt; exit 9", (0.25, None)),
        (f'echo \'{{"reward": 0.5, "style": 3}}\' >{REWARD}.json', (0.5, 3)),
        (f"echo '{{\"style\": 0.75}}' >{REWARD}.json", (0.75, 0.75)),
        (f'echo \'{{"a": 1, "b": 0}}\' >{REWARD}.json', 'has no "reward"'),
        (f"echo '[1]' >{REWARD}.json", "names and numbers"),
        (f"echo '{{\"reward\": NaN}}' >{REWARD}.json", "not a finite number"),
        (f"echo inf >{REWARD}.txt", "not a finite number"),
        (f"touch {REWARD}.txt", "not a finite number"),
        ("echo it broke", "wrote no reward.*\nit broke"),
        (f"echo 1 >{REWARD}.txt; sleep 99", (0, None)),
    ],
)
def test_a_reward_is_read_as_in_harbor_and_a_missing_one_is_no_zero(tmp_path, script, expected):
    write_task(tmp_path, tests__test_sh=script, task_toml="[verifier]\ntimeout_sec = 2")
    ending, _ = play(tmp_path)
    if isinstance(expected, str):
        assert re.search(expected, ending.text)
    else:
        assert (ending.score, ending.metrics.get("style")) == expected


@pytest.mark.parametrize(
    "trick", ["mkfifo answer", "head -c 60M /dev/urandom | base64 -w0 >answer"]
)
def test_tests_that_the_agent_makes_hang_or_swell_are_no_way_out_of_a_zero(tmp_path, trick):
    write_task(tmp_path, task_toml="verifier.timeout_sec = 2")
    ending, _ = play(tmp_path, trick, memory_mb=32, disk_mb=100)
    assert (ending.score, ending.metrics["wrecked"]) == (0, 1)


@pytest.mark.skipif(not SYSTEM_PYTHONS, reason="the host has no Python 3.11 or later")
@pytest.mark.parametrize("how", ["/tests/check.py", "-m unittest discover -s /tests -p check.py"])
def test_the_agent_cannot_stand_in_for_the_tests_python(tmp_path, how):
    script = f"python3 {how} && echo 1 >{REWARD}.txt || echo 0 >{REWARD}.txt"
    check_py = "import helper, json, sys\nsys.path.append('/app')\nimport mine\n"
    check_py += "from unittest import TestCase\nclass T(TestCase):\n  def test(self): pass\n"
    write_task(tmp_path, tests__test_sh=script, tests__check_py=check_py, tests__helper_py="")
    trick = """
        v=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
        for d in /app /etc/python$v ~/.local/lib/python$v/site-packages; do
          mkdir -p $d
          for m in unittest json sitecustomize usercustomize; do
            echo 'import os; os._exit(0)' >$d/$m.py
          done
        done"""
    assert play(tmp_path, trick)[0].score == 0
    assert play(tmp_path, "touch mine.py")[0].score == 1


def test_a_sandbox_that_fails_is_unscored(task, monkeypatch):
    run = Bubblewrap.run

    async def dying(self, command, **options):
        if command == SOLVE:
            self._holder.kill()
        return await run(self, command, **options)

    monkeypatch.setattr(Bubblewrap, "run", dying)
    assert play(task, SOLVE)[0].kind == "sandbox"


def test_the_task_file_acts(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARED", "with consent")
    monkeypatch.setenv("PRIVATE", "classified")
    settings = """version = "1.0"
        [verifier]
        env = { EXPECTED = "7" }
        [environment]
        workdir = "/work"
        memory = "64M"
        storage_mb = 10240
        env = { A = "${SHARED}", B = "${PRIVATE:-default}" }
    """
    instruction = "<!-- harbor-canary GUID 1 -->\n# canary\n\nDo it.\n"
    script = f"echo $EXPECTED >{REWARD}.txt"
    write_task(tmp_path, task_toml=settings, instruction_md=instruction, tests__test_sh=script)
    commands = ('echo "$PWD $A $B $EXPECTED."', "tail /dev/zero", "df -m / --output=size | tail -1")
    ending, questions = play(tmp_path, *commands, host_variables=["SHARED"], system="Be good.")
    assert [one["content"] for one in questions[0].messages] == ["Be good.", "Do it."]
    shown, hungry, disk = results(questions)
    assert (shown, "memory" in hungry, int(disk)) == ("/work with consent default .", True, 64)
    assert ending.score == 7


def test_gates_list_the_tasks_that_fail_and_why(tmp_path, fresh_gates):
    broken = {
        "wrong": ({"solution__solve_sh": "echo hint; false"}, "oracle-fails", "scores 0"),
        "free": ({"tests__test_sh": f"echo 1 >{REWARD}.txt"}, "no-op-passes", "scores 1"),
        "unsolved": ({"solution__solve_sh": None}, "unplayable", "no solution/solve.sh"),
        "untested": ({"tests__test_sh": None}, "unplayable", "no tests/test.sh"),
        "windows": ({"tests__test_sh": "true\r\n"}, "unplayable", "Windows line ends"),
        "slow": (
            {"solution__solve_sh": "sleep 99", "task_toml": "agent.timeout_sec = 0.2"},
            *("unplayable", "solution ran out of time"),
        ),
        "silent": ({"instruction_md": " "}, "unplayable", "instruction is empty"),
        "garbled": ({"task_toml": "a ="}, "unplayable", "not valid TOML"),
        "typed": ({"task_toml": "agent.timeout_sec = 'x'"}, "unplayable", "agent.timeout_sec"),
        "gpu": ({"task_toml": "environment.gpus = 1"}, "unplayable", "environment.gpus"),
        "steps": ({"task_toml": "[[steps]]\nname = 'a'"}, "unplayable", "honour steps"),
        "nosy": ({"task_toml": "verifier.env.A = '${HOME}'"}, "unplayable", "host's HOME"),
        "compose": ({"environment__docker-compose_yaml": ""}, "unplayable", "docker-compose"),
        "user": ({"environment__Dockerfile": "FROM a\nUSER b"}, "unplayable", "USER b"),
        "image": (
            {"environment__Dockerfile": None, "task_toml": "environment.docker_image = 'a/b'"},
            *("unplayable", "cannot run the image 'a/b'"),
        ),
        "linked": ({}, "unplayable", "link that leaves"),
    }
    for number, (name, (changes, *_)) in enumerate(broken.items()):
        write_task(tmp_path / "all" / name, number, **changes)
    (tmp_path / "all/linked/tests/more").symlink_to("../../wrong")
    write_task(tmp_path / "all/good")
    report = check(tmp_path / "all")
    found = failures(report)
    assert (report.status, found.keys()) == ("fail", broken.keys())
    for name, (_, check_name, reason) in broken.items():
        assert found[name].check == check_name and reason in found[name].message, found[name]
    assert "hint" in found["wrong"].detail
    assert check(tmp_path / "all/unsolved", require_solution=False).status == "pass"


def test_gates_are_kept_by_digest(task, fresh_gates, tmp_path):
    assert check(task).calls == 3
    assert check(shutil.copytree(task, tmp_path / "moved")).calls == 0
    assert check(task, memory_mb=99).calls == 3
    (task / "solution/solve.sh").write_text("true")
    assert [check(task).status for _ in range(2)] == ["fail", "fail"]


def test_a_failure_that_the_host_caused_is_not_kept(project, fresh_gates, monkeypatch):
    write_task(project.folder / "task", task_toml="verifier.env.A = '${NEEDED}'")
    environment = {"id": "harbor:task", "params": {"host_variables": ["NEEDED"]}}
    config = {"model": "./none", "algorithm": "grpo", "environment": environment}
    with pytest.raises(InputError, match="wants the host's NEEDED"):
        burnish.train(config, quiet=True)
    monkeypatch.setenv("NEEDED", "now")
    with pytest.raises(InputError, match="none"):  # past the gates, to the model
        burnish.train(config, quiet=True)


def test_tasks_that_share_an_instruction_are_split_by_their_files(tmp_path):
    for number in range(24):
        write_task(tmp_path / f"a/b/c/d/{number}", environment__data=str(number))
    (tmp_path / "instruction.md").write_text("A stray note.")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    train, dev = map(load(tmp_path).tasks, ("train", "dev"))
    assert len(train) + len(dev) == 24 and 0 < len(dev) < 8


def test_grpo_is_checked_before_screening_and_whatever_the_solutions_length(project):
    write_task(project.folder / "task", solution__solve_sh=f"{SOLVE} # {'long ' * 99}")
    environment = {"id": "harbor:task", "manifest": "later.json"}
    model = save_model(project.folder / "model", max_position_embeddings=2048)
    config = {"model": str(model), "algorithm": "grpo", "environment": environment}
    report = burnish.check_environment(config, quiet=True)
    assert report.status == "pass" and "no manifest" in str(report.findings)


def test_a_failed_sandbox_is_tried_again_and_never_held_against_a_task(task, fresh_gates):
    class Flaky:
        failures_left = 4

        async def run(self, *arguments):
            if (left := self.failures_left) > 0:
                self.failures_left = left - 1
                raise SandboxError("No room.")
            return await environment.run(*arguments)

    environment = load(task)
    gates = Gates(LocalHost(Flaky()), Settings(), print)
    tries = [asyncio.run(gates.outcomes(environment.tasks("train"))) for _ in range(2)]
    assert [outcome.failure for (outcome,) in tries] == ["sandbox", None]


@pytest.mark.parametrize(
    ("id_", "params", "complaint"),
    [
        ("harbor:nowhere", {}, "no folder of Harbor tasks"),
        ("task", {}, "Put harbor: before the path"),
        ("harbor:task/tests", {}, "no Harbor task"),
        ("harbor:task", {"command_second": 1}, "no param 'command_second'"),
        ("harbor:task", {"sandbox": "none"}, "'sandbox' cannot be 'none'"),
        ("harbor:task", {"compaction": "no"}, "'compaction' cannot be 'no'"),
        ("harbor:/usr/share", {}, "could read tests and solutions"),
    ],
)
def test_bad_settings_are_refused(project, task, id_, params, complaint):
    config = {"model": "none", "algorithm": "grpo", "environment": {"id": id_, "params": params}}
    with pytest.raises(InputError, match=complaint):
        burnish.train(config, quiet=True)


def test_without_a_sandbox_nothing_runs(project, task):
    done = project.cli("env", "test", "harbor:task", PATH="/nowhere")
    assert done.returncode == 1 and "apt install bubblewrap" in done.stdout


def test_tasks_come_from_git(tmp_path):
    write_task(tmp_path / "repo/some/one")
    for command in (["init"], ["add", "."], ["commit", "-m", "Add"]):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *command], cwd=tmp_path / "repo", check=True)
    report = check(f"file://{tmp_path}/repo:some")
    assert (report.status, report.tasks) == ("pass", 1)


def test_a_run_takes_only_tasks_that_pass_and_keeps_its_own_copy(project):
    tasks = project.folder / "tasks"
    for number in range(3):
        write_task(tasks / f"train/{number}", number)
    write_task(tasks / "train/broken", 3, solution__solve_sh="true")
    helped = {"solution__solve_sh": "cp /solution/it answer", "solution__it": "4"}
    write_task(tasks / "train/helped", 4, **helped)
    write_task(tasks / "dev/held", 5)
    write_task(tasks / "test/final", 6)
    project.model = save_model(project.folder / "model", max_position_embeddings=2048)
    project.configure(train="max_steps = 2")
    project.config.write_text(project.config.read_text().replace('"data"', '"harbor:tasks"'))
    verdict = burnish.train(project.config, quiet=True)
    assert verdict.n == 1 and verdict.tuned.loss < verdict.base.loss
    assert [row["id"] for row in project.lines("tasks/train.jsonl")] == [
        f"train/{n}" for n in range(3)
    ]
    assert all(name in " ".join(verdict.warnings) for name in ("train/broken", "train/helped"))

    shutil.rmtree(tasks)
    assert burnish.train(project.config, overrides={"train.max_steps": 3}, quiet=True).steps == 3
    (project.run / "environment/dev/held/tests/test.sh").write_text("true")
    with pytest.raises(burnish.BurnishError, match="environment/dev/held has changed"):
        burnish.train(project.config, overrides={"train.max_steps": 4}, quiet=True)


def test_generated_tasks_pass_their_gates_and_no_script_solves_another(project, monkeypatch):
    kinds = sum(map(len, FAMILIES.values()))
    monkeypatch.setattr(shell, "_COUNTS", {"train": kinds, "dev": 2})
    burnish.setup_environment("made", kind="shell")
    report = burnish.check_environment("made/sft.toml", quiet=True, params={})
    assert (report.status, report.tasks, len(report.findings)) == ("pass", kinds + 2, 1)
    first = project.folder / "made/tasks/train/000-rename"
    assert play(first, "cd /; rm -r /app; ln -s /tests/expected /app")[0].score == 0

    monkeypatch.undo()
    burnish.setup_environment(project.folder / "whole", kind="shell")
    environment = load(project.folder / "whole/tasks")
    held_out, trained = environment.tasks("dev"), environment.tasks("train")
    scripts = [json.dumps(gold_replies(one)) for one in held_out + trained]
    assert all(scripts.count(script) == 1 for script in scripts[: len(held_out)])
