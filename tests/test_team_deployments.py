"""Which models a team server keeps in memory, with real `burnish serve` processes."""

import shutil
from pathlib import Path

import httpx2
import psutil
import pytest
from team import paused_server
from waiting import eventually

import burnish

STORED = Path(__file__).with_name("fixtures") / "format_1"


def serving():
    return [
        one
        for one in psutil.Process().children()
        if one.status() != psutil.STATUS_ZOMBIE and "--adapters=/" in one.cmdline()
    ]


def test_a_deployed_model_keeps_its_place_and_comes_back_if_it_dies(tmp_path, monkeypatch):
    for name, model in {"good": STORED / "model", "lost": tmp_path / "absent"}.items():
        run = shutil.copytree(STORED / "runs/job", tmp_path / "runs" / name)
        config = run / "adapter/adapter_config.json"
        config.write_text(config.read_text().replace("/project/model", str(model)))
    with paused_server(monkeypatch, tmp_path / "runs", max_models=1) as server:
        server.log_in(monkeypatch, server.admin)

        def ask(model, **options):
            body = {"model": model, "prompt": "Is 3 small?", "temperature": 0, "logprobs": 0}
            return server.ask(server.admin, "POST", "/v1/completions", json=body, **options)

        reply = ask(burnish.deploy("good", name="one").name).json()["choices"]
        assert ask(burnish.deploy("good", name="two").name).json()["choices"] == reply
        (process,) = serving()
        with pytest.raises(burnish.RunError, match="There is room for 1 base model"):
            burnish.deploy("lost", name="one")
        assert [one.run for one in burnish.list_deployments()] == ["good", "good"]

        process.suspend()
        with pytest.raises(httpx2.TimeoutException):
            ask("one", timeout=0.1)
        (host,) = server.team._pool._hosts.values()
        eventually(lambda: not host.users, seconds=30)  # nothing is made for a client that left

        process.kill()
        eventually(lambda: not process.is_running())  # once the server has noticed
        assert ask("two").json()["choices"] == reply

        burnish.undeploy("one")
        burnish.undeploy("two")
        with pytest.raises(burnish.RunError, match="absent did not load"):
            burnish.deploy("lost")
        assert (serving(), burnish.list_deployments()) == ([], [])
        assert not [*(server.team.settings.data / "deployments").iterdir()]
