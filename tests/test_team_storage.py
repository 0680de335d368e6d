"""How a team server starts, and what it keeps. The fixtures are never made again."""

import asyncio
import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from team import paused_server
from waiting import eventually

import burnish
from burnish.dashboard.site import Viewer
from burnish.openai_api.errors import ApiError
from burnish.server import database
from burnish.server.database import MIGRATIONS, Database
from burnish.server.deployments import Deployments
from burnish.server.settings import Settings
from burnish.server.team import Team
from burnish.serving.address import bound, listen

FIXTURES = Path(__file__).with_name("fixtures")
SERVERS = sorted(FIXTURES.glob("server_*"))


def refusal(project, *options):
    done = project.cli("server", "--port=0", *options)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (3, "", 1), done.stderr
    return done.stderr


def changed(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--concurrency=0"], "--concurrency cannot be 0"),
        (["--concurrency=many"], "--concurrency"),
        (["--gpus=0,1", "--concurrency=3"], "Leave out --concurrency"),
        (["--share=TOKEN=hunter2"], "Give the name alone"),
        (["--data=job.toml"], "Cannot use the folder"),
        (["--port=70000"], "70000"),
    ],
)
def test_a_bad_option_ends_it_with_status_3_and_one_line(project, options, reason):
    line = refusal(project, *options)
    assert reason in line
    assert "hunter2" not in line


def test_a_folder_with_someones_own_files_is_not_taken_and_tidied(project):
    project.write("mine/files/thesis.txt", "Chapter 1")
    assert "Choose another --data" in refusal(project, "--data=mine")
    assert [path.name for path in Path("mine").iterdir()] == ["files"]


def test_a_second_server_gets_neither_the_folder_nor_the_port(project, monkeypatch):
    with paused_server(monkeypatch, project.folder / "runs"):
        assert "Another server is using" in refusal(project)
    with bound("127.0.0.1", 0, True) as listener:
        listen(listener)
        assert "in use" in refusal(project, f"--port={listener.getsockname()[1]}")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (f"PRAGMA user_version = {len(MIGRATIONS) + 1}", "Upgrade Burnish"),
        ("PRAGMA application_id = 7", "another program's database"),
        (None, "Cannot open the database"),
    ],
)
def test_a_database_that_it_cannot_use_is_left_as_it_is(project, script, reason):
    path = project.write("runs/.server/server.sqlite", "" if script else "Not a database. " * 99)
    if script:
        Database(path).close()
        changed(path, script)
    before = path.read_bytes()
    assert reason in refusal(project)
    assert path.read_bytes() == before


def test_a_migration_keeps_the_rows_and_one_that_fails_changes_nothing(tmp_path, monkeypatch):
    with closing(Database(path := tmp_path / "server.sqlite")) as first:
        first.insert("owners", thing="run:a", user="ada")
    step = "ALTER TABLE owners ADD COLUMN team TEXT DEFAULT 'all';"
    monkeypatch.setattr(database, "MIGRATIONS", [*MIGRATIONS, f"{step} DROP TABLE absent;"])
    with pytest.raises(burnish.BurnishError, match="no such table"):
        Database(path)
    monkeypatch.setattr(database, "MIGRATIONS", [*MIGRATIONS, step])
    for _ in range(2):
        with closing(Database(path)) as later:
            assert later.rows("SELECT user, team FROM owners") == [{"user": "ada", "team": "all"}]
            assert later.row("PRAGMA user_version") == {"user_version": len(MIGRATIONS) + 1}


def test_the_schema_that_is_written_has_a_fixture():
    assert SERVERS[-1].name == f"server_{len(MIGRATIONS)}"


@pytest.mark.parametrize("stored", SERVERS, ids=lambda path: path.name)
def test_a_stored_server_opens_whole_and_its_queue_goes_on(project, monkeypatch, stored):
    shutil.copytree(FIXTURES / "format_1", project.folder, dirs_exist_ok=True)
    shutil.copytree(stored / "data", project.folder / "runs/.server")
    with paused_server(monkeypatch, project.folder / "runs") as server:
        server.log_in(monkeypatch, (stored / "ada.txt").read_text().strip())
        assert [(key.user, bool(key.revoked)) for key in server.team.keys.listed()][:3] == [
            *[("admin", False), ("ada", False), ("bob", True)]
        ]
        assert burnish.Run("job").status().owner == "ada"
        assert [(job.name, job.state) for job in burnish.list_jobs()] == [("next", "queued")]
        (version,) = burnish.list_environments()
        assert burnish.push_environment(burnish.pull_environment(version.id)).id == version.id

        asked = {"model": "stored", "prompt": "Is 3 small?", "max_tokens": 2}
        assert server.ask(server.admin, "POST", "/v1/completions", json=asked).is_success
        server.is_paused = False
        assert "the stored job ran" in eventually(lambda: burnish.Run("next").status().error)


def test_tidying_removes_only_what_is_old_and_not_needed(project, monkeypatch):
    with paused_server(monkeypatch, project.folder / "runs") as server:
        team, key = server.team, server.admin
        server.log_in(monkeypatch, key)
        burnish.push_environment("data")
        jobs = {}
        for name in ("waiting", "ended", "forgotten"):
            config = f'model = "/no/{name}"\nalgorithm = "sft"\n[environment]\nid = "lookup"'
            order = {"kind": "train", "name": name}
            order["project"] = server.upload(key, {"job.toml": config}, "job.toml")
            jobs[name] = server.ask(key, "POST", "/api/jobs", json=order).json()["id"]
        burnish.cancel_job(jobs["ended"])
        burnish.cancel_job(jobs["forgotten"])
        server.table.update(server.table.find(jobs["forgotten"]), ended="2020-01-01T00:00:00")
        server.upload(key, {"a": "an old stray"})
        for path in team.files.folder.iterdir():
            os.utime(path, (0, time.time() - 2 * 86400))
        server.upload(key, {"a": "a new stray"})

        team.tidy()
        assert [row.name for row in server.table.everything()] == ["waiting", "ended"]
        assert len([*server.table.folder.iterdir()]) == 2
        kept = "".join(path.read_text() for path in team.files.folder.iterdir())
        assert all(text in kept for text in ("/no/waiting", "/no/ended", "new stray", "Is 3 small"))
        assert not any(text in kept for text in ("/no/forgotten", "old stray"))


def test_a_start_removes_a_job_that_never_reached_the_queue(tmp_path, monkeypatch):
    shutil.copytree(SERVERS[0] / "data", tmp_path / ".server")
    (known,) = (jobs := tmp_path / ".server/jobs").iterdir()
    shutil.copytree(known, jobs / "0123456789ab")
    monkeypatch.setenv("BURNISH_RUNS", str(tmp_path))
    with Team.opened(Settings.checked()):
        assert [*jobs.iterdir()] == [known]


def test_a_name_that_is_undeployed_while_it_loads_keeps_no_error(tmp_path, monkeypatch):
    """Or a later deployment of that name would not be loaded again when its process died."""
    shutil.copytree(SERVERS[0] / "data", tmp_path / ".server")
    monkeypatch.setenv("BURNISH_RUNS", str(tmp_path))

    async def load(deployments, _):
        deployments.undeploy("stored", Viewer())
        raise ApiError(409, "Its folder is gone.")

    monkeypatch.setattr(Deployments, "_load", load)
    with Team.opened(Settings.checked()) as team:
        asyncio.run(team.deployments.keep_loaded())
        assert (team.deployments.listed(), team.deployments._errors) == ([], {})
