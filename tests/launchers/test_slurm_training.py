"""Real runs on a real SLURM: requeues, two nodes, and a sweep's array."""

from pathlib import Path

import pytest
import torch
from slurm_cluster import NODES
from team import ServerProcess
from waiting import until

import burnish
from burnish.launch.slurm.requeueing import IDLE_STARTS
from burnish.launch.torchrun import LEAD_VARIABLE
from burnish.runs.folder import RunFolder

# Within a job, it waits once as many steps are done as the file `hold` says.
REWARD = """
import asyncio, os
from pathlib import Path

async def reward(task, reply):
    steps = len(list(Path("runs/job/rollouts").glob("step-*")))
    while "SLURM_JOB_ID" in os.environ and steps >= int(Path("hold").read_text() or 0):
        Path("held").touch()
        await asyncio.sleep(0.1)
    return sum(map(ord, reply)) % 7
"""
PINNED = '[compute]\ndtype = "float32"\nkernel = "plain"\ntoken_budget = 512\n'
TRAIN = "max_steps = 5\nprompts_per_step = 4\ngroup_size = 4\nlearning_rate = 0.01"


class Job:
    """The project's run, on the cluster."""

    def __init__(self, project, cluster):
        self.project, self.cluster, self.run = project, cluster, RunFolder(project.run)
        self.id = None
        project.write("data/environment.py", REWARD)
        self.configure("grpo", TRAIN)

    def configure(self, algorithm, train):
        self.project.configure(algorithm, train, rest=f"{PINNED}[launcher]\n{self.cluster.section}")
        config, patient = self.project.config, "[environment]\ntimeout_seconds = 900"
        config.write_text(config.read_text().replace("[environment]", patient))

    def launch(self, **launcher):
        overrides = {f"launcher.{key}": value for key, value in launcher.items()}
        options = {"launch": True, "detach": True, "skip_check": True, "quiet": True}
        burnish.train(self.project.config, overrides=overrides, **options)
        self.id = self.cluster.jobs(self.run.manifest()["id"])[-1]

    def field(self, name):
        return self.cluster.field(self.id, name)

    def wait_for_its_end(self):
        until(lambda: self.field("State") not in ("PENDING", "RUNNING", "COMPLETING"))

    def events(self, kind):
        return [event for event in self.run.events() if event["event"] == kind]

    def wait_for_attempt(self, number):
        until(lambda: len(self.events("attempt")) == number)

    def output(self):
        token = self.events("submitted")[-1]["token"]
        return (self.run.path / "slurm" / token / "output.txt").read_text()


@pytest.fixture
def job(project, slurm, monkeypatch):
    for name, value in slurm.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # as in this process
    job = Job(project, slurm)
    yield job
    if job.id:
        slurm.ask("scancel", job.id)


def test_4_a_requeued_job_ends_with_the_unbroken_adapter_whatever_was_left_behind(
    job, project, slurm
):
    project.write("hold", "2")
    job.launch(warning_seconds=1800)
    until(Path("held").exists)
    slurm.ask("scontrol", "hold", job.id)  # which acts once it is back in the queue
    slurm.ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=30")  # the warning is now due
    # SLURM looks for due warnings twice a minute, which leaves time for the unbroken run.
    local = project.write("unbroken.toml", project.config.read_text().partition("[launcher]")[0])
    unbroken = burnish.train(local, skip_check=True, quiet=True).adapter.parent
    until(lambda: job.field("State") == "PENDING")
    status = burnish.Run("job").status()
    assert (status.state, status.step) == ("queued", 2)
    assert [one.step for one in burnish.Run("job").checkpoints()] == [2]

    project.write("hold", "99")
    stale = (project.run / "rollouts/step-1.jsonl").read_text()
    for step in (3, 4, 9):
        project.write(f"runs/job/rollouts/step-{step}.jsonl", stale)
    project.write("runs/job/published/attempt-1-version-3/adapter_model.safetensors", "stale")
    slurm.ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    slurm.ask("scontrol", "release", job.id)
    job.wait_for_its_end()
    assert (job.field("State"), job.field("RestartCnt")) == ("COMPLETED", "1")
    assert [one["outcome"] for one in job.events("receipt")] == ["interrupted", "done"]
    assert slurm.jobs(job.run.manifest()["id"]) == [job.id]
    assert all(line["grad_norm"] for line in project.lines())
    for name in ("adapter/adapter_model.safetensors", "rollouts/step-3.jsonl"):
        assert (project.run / name).read_bytes() == (unbroken / name).read_bytes()
    assert not (project.run / "published").exists()
    assert len(list(project.run.glob("attempts/2/set-aside/rollouts/*"))) == 3


def test_an_admins_requeue_and_pre_emption_are_survived_but_not_for_ever_and_scancel_is_final(
    job, project, slurm
):
    project.write("hold", "0")
    job.launch(options=["--nodelist=one"])
    job.wait_for_attempt(1)
    slurm.ask("scontrol", "requeue", job.id)
    job.wait_for_attempt(2)
    slurm.ask("sbatch", "-purgent", "-wone", "--exclusive", "-o/dev/null", "--wrap=true")
    job.wait_for_attempt(IDLE_STARTS)
    slurm.ask("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_for_its_end()
    assert (job.field("State"), job.field("RestartCnt")) == ("FAILED", "2")
    assert "DUE TO PREEMPTION" in job.output()
    assert job.output().count("requeues itself") == 1  # SLURM did the first
    (ended,) = job.events("ended")
    assert "3 times in a row without saving a further step" in ended["error"]["cause"]

    job.launch(options=["--nodelist=one"])
    job.wait_for_attempt(4)
    slurm.ask("scancel", job.id)
    job.wait_for_its_end()
    assert (job.field("State"), job.field("RestartCnt")) == ("CANCELLED", "0")
    assert job.run.state() == "cancelled"  # by the job's own word: nobody has asked SLURM


def test_a_job_over_two_nodes_fails_without_one_and_trains_on_both(job, project, slurm):
    broken = "import os\nif os.environ['SLURMD_NODENAME'] == 'two': raise SystemExit('no disk')"
    site = project.write("site/sitecustomize.py", broken).parent
    job.launch(nodes=2, setup=[f"export PYTHONPATH={site}"])
    job.wait_for_its_end()
    error = job.events("ended")[-1]["error"]
    assert (job.field("State"), job.field("RestartCnt")) == ("FAILED", "0")
    assert "another node failed" in error["cause"]
    assert "no disk" in error["detail"]

    project.write("hold", "1")
    job.launch(nodes=2)
    until(lambda: Path("held").exists() or job.field("State") == "FAILED")
    ranks = [
        (process.environ()["SLURMD_NODENAME"], process.environ()[LEAD_VARIABLE].partition(":")[0])
        for process in slurm.processes_of(job.id)
        if "torch.distributed.run" in str(process.cmdline())
    ]
    assert sorted(ranks) == [(node, NODES["one"]) for node in NODES]
    project.write("hold", "99")
    job.wait_for_its_end()
    assert (job.field("State"), job.run.state()) == ("COMPLETED", "done")
    assert "2 processes on 2 nodes" in (project.run / "log.txt").read_text()
    assert [line["episodes"] for line in project.lines()] == [16] * 5
    until(lambda: not slurm.processes_of(job.id))


def test_a_sweep_is_one_array_after_its_canary_and_a_task_requeues_only_itself(job, project, slurm):
    project.write("data/environment.py", REWARD.replace("SLURM_JOB_ID", "SLURM_ARRAY_TASK_ID"))
    project.write("hold", "0")
    job.configure("sft", "max_steps = 2")
    file = project.write("study.toml", 'base = "job.toml"\nseeds = [1, 2, 3]\nconcurrency = 2\n')
    options = {"launch": True, "skip_check": True, "quiet": True}
    try:
        burnish.sweep(file, detach=True, **options)
        runs = [RunFolder(project.folder / f"runs/study-base-s{seed}") for seed in (1, 2, 3)]
        until(lambda: all((run.path / "attempts/1").exists() for run in runs))
        (canary,), (first,), (last,) = (slurm.jobs(run.manifest()["id"]) for run in runs)
        array = slurm.field(last, "JobID")  # the task that starts last has the id of the whole
        assert ("_" in canary, first, last) == (False, f"{array}_0", f"{array}_1")
        slurm.ask("scancel", "--batch", "--signal=USR1", last)
        until(lambda: slurm.field(last, "RestartCnt") == "1")
    finally:
        project.write("hold", "99")
    status = burnish.sweep(file, **options)
    assert [(one.state, one.error) for one in status.jobs] == [("done", None)] * 3
    assert [slurm.jobs(run.manifest()["id"]) for run in runs] == [[canary], [first], [last]]
    assert [slurm.field(one, "RestartCnt") for one in (canary, first, last)] == ["0", "0", "1"]
    assert len({(run.adapter / "adapter_model.safetensors").read_bytes() for run in runs}) == 3


def test_a_team_server_queues_for_the_cluster_and_finds_its_job_again(job, project, monkeypatch):
    gates = REWARD.replace('Path("', f'Path("{project.folder}/').replace("runs/", "server/runs/")
    project.write("data/environment.py", gates)
    project.write("hold", "1")
    with ServerProcess(project.folder / "server") as server:
        server.log_in(monkeypatch, server.new_key("ada"))
        job.run = RunFolder(server.runs / "job")
        job.launch()
        until(Path("held").exists)
        options = {"name": "next", "launch": True, "detach": True, "skip_check": True}
        assert burnish.train("job.toml", **options).waiting.startswith("1 job(s) ahead")
        burnish.Run("next").cancel()

        (order,) = burnish.list_jobs()
        server.stop()
        server.kill_job(order.id)  # as when the login node restarts
        server.start()
        project.write("hold", "99")
        until(lambda: not burnish.list_jobs())
        status = burnish.Run("job").status()
    assert (status.state, status.job, status.attempts, status.owner) == ("done", job.id, 1, "ada")
    assert len(job.events("submitted")) == 1
