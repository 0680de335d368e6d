"""A laptop and a team server, each in real processes, from the first key to an export."""

import json
import os
import signal
import subprocess
import sys

import openai
import psutil
import pytest
from team import ServerProcess
from waiting import eventually

import burnish
from burnish.display.text import printable

# Once the run has saved step 1, episodes wait for as long as there is a file called hold.
REWARD = """
import asyncio, os, zlib
from pathlib import Path

RUN, GATES = Path(__file__).parents[1], Path({gates!r})

async def reward(task, reply):
    assert os.environ["GRADER_KEY"].startswith("the laptop's") and "SERVER_TOKEN" not in os.environ
    while (GATES / "hold").exists() and (RUN / "checkpoints/step-1").exists():
        (GATES / "held").touch()
        await asyncio.sleep(0.05)
    return zlib.crc32(reply.encode()) / 2**32
"""
REST = '[eval]\nmax_examples = 3\n[compute]\ndevice = "cpu"\ndtype = "float32"\nkernel = "plain"'
SECRET = "the laptop's own secret"


@pytest.fixture
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("server"), SERVER_TOKEN="the server's own") as one:
        yield one


@pytest.fixture
def laptop(project, monkeypatch):
    """Its commands fail if they import torch."""
    project.write("no-torch/torch.py", "raise SystemExit('a client command imported torch')")
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "no-torch"), os.pathsep)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.folder / "config"))
    monkeypatch.setenv("GRADER_KEY", SECRET)
    monkeypatch.delenv("BURNISH_SERVER")

    def run(*arguments, status=0, **options):
        done = project.cli(*arguments, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    return run


def test_from_logging_in_to_an_export_with_the_server_killed_on_the_way(server, project, laptop):
    project.write("data/environment.py", REWARD.format(gates=str(project.folder)))
    project.configure("grpo", "max_steps = 3\nsave_every = 1", 'system = "Be brief."', REST)
    project.config.write_text(
        project.config.read_text().replace("[train]", 'secrets = ["GRADER_KEY"]\n[train]')
    )
    laptop("login", server.url, stdin=server.admin)
    key = laptop("keys", "create", "ada", "--json")["key"]
    assert "as ada (member)" in laptop("login", server.url, "--key", key)
    pushed = laptop("env", "push", "data", "--json")

    (hold := project.folder / "hold").touch()
    started = laptop("train", "job.toml", "--detach", "--json")
    assert (started["owner"], started["server"]) == ("ada", server.url)
    assert [one.id for one in burnish.list_environments()] == [pushed["id"]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(project.command("runs", "log", "job", "--follow"), **pipes) as follower,
        subprocess.Popen(project.command("train", "job.toml", "--json"), **pipes) as second,
    ):
        try:
            eventually((project.folder / "held").exists)
            early = [follower.stdout.readline()]
            assert any("already going" in line for line in second.stderr)
            worker = burnish.Run("job").status().pid
            server.stop(signal.SIGKILL)
            assert any("Its jobs go on" in line for line in follower.stderr)
            server.start()
            assert "burnish_" not in server.output.read_text()
            status = burnish.Run("job").status()
            assert (status.state, status.pid, status.owner) == ("running", worker, "ada")
            assert [job.state for job in burnish.list_jobs()] == ["running"]
        finally:
            hold.unlink()
        log, verdict = "".join([*early, *follower.stdout]), json.loads(second.stdout.read())
    assert (follower.returncode, second.returncode) == (0, 0)
    run = server.runs / "job"
    stored = printable((run / "log.txt").read_text(), sys.stdout)
    assert log == f"{stored}The run's state is done.\n"
    assert (verdict["steps"], verdict["n"]) == (3, 3)
    assert laptop("runs", "list", "--json")[0]["attempts"] == 1
    assert len(laptop("runs", "log", "job", "--step", "2", "--json")) == 32
    assert [one.step for one in burnish.Run("job").checkpoints()] == [1, 2, 3]
    assert laptop("eval", "job", "--json")["tuned"]["score"] == verdict["tuned"]["score"]

    url = laptop("deploy", "job", "--json")["url"]
    burnish.deploy("job/step-1", name="first")
    client = openai.OpenAI(
        base_url=url,
        api_key=server.new_key("app", "read-only"),
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    assert [model.id for model in client.models.list()] == ["first", "job"]
    scored = json.loads((run / "eval/step-3.jsonl").read_text().split("\n")[0])
    asked = {
        "model": "job",
        "max_tokens": 6,
        "messages": [{"role": "user", "content": scored["prompt"]}],
    }
    answer = client.chat.completions.create(**asked)
    assert (answer.model, answer.choices[0].message.content) == ("job", scored["reply"])
    chunks = list(client.chat.completions.create(**asked, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == scored["reply"]
    assert {chunk.model for chunk in chunks} == {"job"}
    assert burnish.chat("job", max_tokens=6).send(scored["prompt"]).text == scored["reply"]
    assert laptop("chat", "job/step-2", "--max-tokens", "2", stdin="Hi\n")

    laptop("export", "job", "--to", "out")
    weights = "adapter_model.safetensors"
    assert (project.folder / "out" / weights).read_bytes() == (
        run / "adapter" / weights
    ).read_bytes()
    assert not (project.folder / "runs").exists()
    files = (path for path in server.runs.rglob("*") if path.is_file())
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]

    # A deployment outlasts its run and its server, and its model's process does not.
    burnish.undeploy("first")
    burnish.Run("job").delete()
    models = psutil.Process(server.process.pid).children()
    server.stop(signal.SIGKILL)
    assert models and not psutil.wait_procs(models, 20)[1]
    server.start()
    assert client.chat.completions.create(**asked).choices[0].message.content == scored["reply"]
    assert [(one.name, one.state) for one in burnish.list_deployments()] == [("job", "ready")]
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**asked | {"model": "first"})
    assert "Traceback" not in server.output.read_text()


def test_a_sweep_runs_within_the_servers_limit_and_is_compared_there(server, project, laptop):
    project.configure(train="max_steps = 1", rest=f'{REST}\n[launcher]\nkind = "inline"')
    project.write("studies/more/train.jsonl", (project.folder / "data/train.jsonl").read_text())
    project.write("studies/more/dev.jsonl", (project.folder / "data/dev.jsonl").read_text())
    arms = '[arms.first]\n[arms.second]\nenvironment.id = "more"\ntrain.lora_rank = 2'
    project.write("studies/study.toml", f'base = "../job.toml"\nconcurrency = 2\n{arms}')
    burnish.login(server.url, server.new_key("ada"))

    output = laptop("sweep", "studies/study.toml", "--launch")
    assert "the server runs 1 job(s) at a time, not 2" in output
    assert "2 done." in output
    assert [(one.owner, one.state) for one in burnish.list_runs()] == [("ada", "done")] * 2
    assert [one.name for one in burnish.list_environments()] == ["data", "more"]
    compared = laptop("compare", "studies/study.toml", "--report", "study.html", "--json")
    assert [arm["name"] for arm in compared["arms"]] == ["first", "second"]
    assert "second" in (project.folder / "study.html").read_text()
    assert burnish.Run("study-first-s42").report().path.read_text().startswith("<!doctype html>")

    burnish.login(server.url, server.new_key("bob"))
    for options in ({"launch": True}, {"cancel": True}):
        with pytest.raises(burnish.InputError, match="is ada's"):
            burnish.sweep("studies/study.toml", quiet=True, **options)
    assert "There are no runs in" in laptop("--local", "runs", "list")
