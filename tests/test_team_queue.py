"""The queue, with a real server and real jobs. These stop while they load, and so need no model."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from team import ServerProcess, paused_server
from waiting import eventually

import burnish
from burnish.runs.folder import RunFolder, now
from burnish.server.jobs.folder import JobFolder
from burnish.server.jobs.scheduler import Scheduler

STORED = Path(__file__).with_name("fixtures") / "format_1"

# It says that it is loading, and with what variables. It then waits for its gate, and fails.
WAITING = """
import json, os, time
from pathlib import Path

def load_environment(name):
    gates = Path({gates!r})
    (gates / f"new-{{name}}").write_text(json.dumps(dict(os.environ)))
    (gates / f"new-{{name}}").rename(gates / f"{{name}}-{{os.getpid()}}.loading")
    while not (gates / f"{{name}}.open").exists():
        time.sleep(0.02)
    raise ValueError("through the gate")
"""


class Member:
    def __init__(self, project, server):
        self.project, self.server = project, server
        project.write("waits/environment.py", WAITING.format(gates=str(project.folder)))
        project.reward("float(reply == 'yes')")

    def order(self, name, environment="waits", rest="", **fields):
        """Without following it."""
        params = f'params = {{ name = "{name}" }}' * (environment == "waits")
        config = (
            f'model = "/no/model"\nalgorithm = "grpo"\n[environment]\nid = "e"\n{params}\n{rest}'
        )
        files = {
            f"p/e/{one.name}": one.read_text()
            for one in (self.project.folder / environment).iterdir()
        }
        project = self.server.upload(self.server.admin, files | {"p/c.toml": config}, "p/c.toml")
        body = {"kind": "train", "name": name, "project": project} | fields
        return self.server.ask(self.server.admin, "POST", "/api/jobs", json=body).json()

    def loading(self, name, times=1):
        """The variables that its code saw, the last time."""

        def found():
            paths = sorted(self.project.folder.glob(f"{name}-*.loading"), key=os.path.getmtime)
            return len(paths) == times and json.loads(paths[-1].read_text())

        return eventually(found)

    def finish(self, name):
        (self.project.folder / f"{name}.open").touch()
        eventually(lambda: burnish.Run(name).status().state == "failed")

    def queue(self):
        return [(job.name, job.state) for job in burnish.list_jobs()]


@pytest.fixture
def member(project, monkeypatch, request):
    options = getattr(request, "param", ())
    variables = {
        "AWS_SECRET_ACCESS_KEY": "a secret by its name",
        "DATABASE_URL": "one by no rule at all",
        "HF_HUB_TOKEN": "one among those that are passed on",
        "HF_TOKEN": "one among those that are passed on",
        "SBATCH_ACCOUNT": "lab",
        "HTTPS_PROXY": "http://user:password@127.0.0.1:9",
        "TEAM_TOKEN": "one that the admin shares",
    }
    (project.folder / "disk").mkdir()
    (project.folder / "server").symlink_to("disk")  # as a cluster's scratch folder often is
    with ServerProcess(project.folder / "server", *options, **variables) as server:
        server.log_in(monkeypatch, server.admin)
        yield Member(project, server)


def test_jobs_wait_their_turn_and_a_broken_one_is_found_before_it(member, project):
    with ThreadPoolExecutor(4) as threads:
        jobs = list(threads.map(lambda _: member.order("first"), range(4)))
    assert len({job["id"] for job in jobs}) == 1
    assert sum(job["is_new"] for job in jobs) == 1
    member.loading("first")
    assert "not the same job" in member.order("first", rest="[eval]\nevery = 2")["error"]["message"]

    project.configure("grpo")
    waiting = burnish.train("job.toml", name="second", detach=True, quiet=True)
    assert (waiting.state, waiting.waiting) == ("queued", "1 job(s) ahead in the server's queue")
    project.reward("1 / 0")
    with pytest.raises(burnish.RunError, match="fails its check") as failure:
        burnish.train("job.toml", name="broken", detach=True, quiet=True)
    assert f'File "{project.folder}/data/environment.py", line 2' in str(failure.value)
    assert "ZeroDivisionError" in "\n".join(burnish.Run("broken").log())
    assert "train CONFIG --name broken" in project.cli("runs", "status", "broken").stdout
    assert member.queue() == [("first", "running"), ("second", "queued")]

    assert burnish.Run("second").cancel().state == "cancelled"
    assert burnish.Run("second").resume(detach=True, quiet=True).state == "queued"
    with pytest.raises(burnish.InputError, match="queue --cancel"):
        burnish.Run("second").delete()
    assert burnish.cancel_job(burnish.list_jobs()[1].id).state == "cancelled"

    member.order("third", skip_check=True)
    member.loading("third")  # its check
    member.finish("first")
    assert "through the gate" in burnish.Run("first").status().error
    assert burnish.Run("third").cancel().state == "cancelled"
    assert member.queue() == []
    assert not [*member.server.runs.glob(".server/projects/*")]  # since none became a run


def test_a_restarted_server_finds_its_jobs_and_starts_again_any_that_died(member):
    job, server = member.order("first"), member.server
    member.loading("first")
    process = server.job_process(job["id"])
    member.order("second", "data", skip_check=True)
    server.stop(signal.SIGKILL)
    server.start()
    assert member.queue() == [("first", "running"), ("second", "queued")]
    assert member.order("first")["id"] == job["id"]
    assert server.job_process(job["id"]) == process

    assert server.stop(signal.SIGTERM) == 0
    server.kill_job(job["id"])  # as when the machine stops
    server.start()
    member.loading("first", times=2)
    assert member.queue() == [("first", "running"), ("second", "queued")]

    burnish.Run("second").cancel()
    server.kill_job(job["id"])
    member.loading("first", times=3)
    server.kill_job(job["id"])
    assert "killed 3 times" in eventually(lambda: burnish.Run("first").status().error)


@pytest.mark.parametrize("member", [("--gpus", "4,5,6", "--share", "TEAM_TOKEN")], indirect=True)
def test_a_job_gets_its_own_gpus_and_secrets_and_none_of_the_servers(member):
    job = member.order("one", secrets={"JUDGE_KEY": "the member's own"})
    member.order("two", rest="[compute]\nprocesses = 2")
    one, two = member.loading("one"), member.loading("two")
    assert (one["CUDA_VISIBLE_DEVICES"], two["CUDA_VISIBLE_DEVICES"]) == ("4", "5,6")
    assert (one["JUDGE_KEY"], "JUDGE_KEY" in two) == ("the member's own", False)
    assert (one["TEAM_TOKEN"], one["SBATCH_ACCOUNT"]) == ("one that the admin shares", "lab")
    withheld = {"AWS_SECRET_ACCESS_KEY", "DATABASE_URL", "HF_HUB_TOKEN", "HTTPS_PROXY"}
    assert not withheld & one.keys()
    assert member.server.admin not in json.dumps(one)
    too_large = member.order("four", rest="[compute]\nprocesses = 4")
    assert "needs 4 GPUs, and the server has 3" in too_large["error"]["message"]

    # The small job would fit once the first has ended, but may not pass the large one.
    member.order("large", "data", "[compute]\nprocesses = 3", skip_check=True)
    member.order("small", "data", skip_check=True)
    member.finish("one")
    assert not (member.server.runs / ".server/jobs" / job["id"] / "secrets.json").exists()
    assert member.queue() == [("two", "running"), ("large", "queued"), ("small", "queued")]


def test_ctrl_c_cancels_only_the_job_that_the_command_made(member, project):
    project.configure("grpo", params='name = "job"')
    command = project.command("train", "job.toml", "--set", "environment.id=waits")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as maker, ExitStack() as at_the_end:
        at_the_end.callback((project.folder / "job.open").touch)
        member.loading("job")
        with subprocess.Popen(command, **pipes) as follower:
            assert any("already going" in line for line in follower.stdout)
            follower.send_signal(signal.SIGINT)
            assert "The job goes on" in follower.stdout.read()
        assert member.queue() == [("job", "running")]
        maker.send_signal(signal.SIGINT)
        assert "The same command resumes" in maker.stdout.read()
    assert (maker.returncode, burnish.Run("job").status().state) == (1, "cancelled")


def test_a_published_version_is_laid_out_for_the_job_that_names_it(member, project):
    first = burnish.push_environment("waits")
    project.write("waits/environment.py", "def load_environment(name):\n    raise KeyError(2)")
    burnish.push_environment("waits")
    (project.folder / "job.open").touch()
    project.configure("grpo", params='name = "job"')
    for id_, error in {first.id: "through the gate", "team:admin/waits": "KeyError: 2"}.items():
        with pytest.raises(burnish.BurnishError, match=error):
            burnish.train("job.toml", overrides={"environment.id": id_}, quiet=True)
    with pytest.raises(burnish.InputError, match="no environment 'team:nobody/waits'"):
        burnish.train("job.toml", overrides={"environment.id": "team:nobody/waits"}, quiet=True)


@pytest.fixture
def paused(tmp_path, monkeypatch):
    """With two places, and one finished run, "job"."""
    shutil.copytree(STORED / "runs", tmp_path / "runs")
    with paused_server(monkeypatch, tmp_path / "runs", concurrency=2) as server:
        server.log_in(monkeypatch, server.admin)
        yield server


def queued(server, name, **state):
    config = 'model = "/no/model"\nalgorithm = "sft"\n[environment]\nid = "lookup"'
    order = {"kind": "train", "name": name}
    order["project"] = server.upload(server.admin, {"job.toml": config}, "job.toml")
    row = server.table.find(server.ask(server.admin, "POST", "/api/jobs", json=order).json()["id"])
    server.table.update(row, is_checked=True, **state)
    return row


def test_a_slow_check_keeps_its_own_place_and_holds_up_no_other(paused, monkeypatch):
    started = []
    monkeypatch.setattr(Scheduler, "_start", lambda _, row, *how: started.append((row.name, *how)))
    with queued(paused, "slow", state="checking").folder.claim():
        queued(paused, "second")
        queued(paused, "third")
        Scheduler(paused.table, paused.team.settings).tick()
    assert started == [("second", "running", [1])]
    assert "being checked" in burnish.Run("slow").status().waiting


def test_cancels_that_wait_do_not_keep_the_server_from_answering(paused, monkeypatch):
    row, waiting = queued(paused, "slow", state="running", starts=1), []
    monkeypatch.setattr(JobFolder, "ask_to_stop", lambda _: waiting.append(1))
    with ThreadPoolExecutor(many := 50) as threads, ExitStack() as at_the_end:
        at_the_end.callback(paused.table.end, row, "cancelled")
        for _ in range(many):
            threads.submit(paused.ask, paused.admin, "POST", f"/api/jobs/{row.id}/cancel")
        eventually(lambda: len(waiting) == many, seconds=30)
        assert len(burnish.list_jobs()) == 1


def test_a_run_that_is_started_again_never_shows_its_last_ending(paused, monkeypatch):
    queued(paused, "job", state="running", started=now(), starts=1)
    local, read = paused.team.site.local, paused.team.site.local.status

    def just_before_the_launch(name):
        before = read(name)
        RunFolder.named(name).record("submitted")
        return before

    monkeypatch.setattr(local, "status", just_before_the_launch)
    assert paused.team.site.status("job").state == "queued"


def test_a_job_that_was_started_again_lets_a_command_detach(paused):
    """It may only follow its run, which went on at a cluster, and so launch nothing."""
    row = queued(paused, "job", state="running", started=now(), starts=2)
    assert paused.ask(paused.admin, "GET", f"/api/jobs/{row.id}").json()["is_accepted"]


def test_equal_exports_share_no_files_that_either_might_remove(paused):
    order = {"kind": "export", "run": "job"}
    assert all(
        paused.ask(paused.admin, "POST", "/api/jobs", json=order).json()["is_new"] for _ in "ab"
    )
