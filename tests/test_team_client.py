"""What a client stores and sends, to a real server whose queue stands still."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest
from team import paused_server

import burnish
from burnish.client import login as logins
from burnish.client.following import Follower
from burnish.client.wire import Failure, JobNews

ADAPTER = Path(__file__).with_name("fixtures") / "format_1/runs/job/adapter"
SECRET = "a value that must stay here"


@pytest.fixture
def server(project, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    with paused_server(monkeypatch, tmp_path_factory.mktemp("runs"), max_upload_mb=1) as server:
        server.log_in(monkeypatch, server.new_key("ada"))
        yield server


@pytest.fixture
def sent(server):
    """Submits a config, and gives it and the other files as the server has them."""

    def send(config, **options):
        burnish.train(config, detach=True, **options)
        project = server.table.active()[-1].folder.ticket().order.project
        entry = server.team.files.folder / project.files[project.entry].sha256
        home = Path(project.entry).parent
        others = {os.path.relpath(name, home) for name in project.files if name != project.entry}
        return tomllib.loads(entry.read_text()), others

    return send


def tree(folder):
    return {
        str(path.relative_to(folder)): path.is_file()
        and (path.read_bytes(), os.access(path, os.X_OK))
        for path in folder.rglob("*")
    }


def test_a_login_is_tried_first_kept_private_and_sent_to_no_other_server(server, monkeypatch):
    monkeypatch.delenv("BURNISH_SERVER")
    monkeypatch.delenv("BURNISH_SERVER_KEY")
    with pytest.raises(burnish.InputError, match="wrong, or was revoked"):
        burnish.login(server.url, "burnish_wrong")
    assert logins.current() is None
    assert burnish.login(f" {server.url}/ ", f"{server.admin}\n").role == "admin"
    assert logins.login_file().stat().st_mode & 0o777 == 0o600
    assert server.admin not in repr(logins.current())

    monkeypatch.setenv("BURNISH_SERVER", "http://localhost:1")
    with pytest.raises(burnish.InputError, match="for which there is no key"):
        logins.current()
    monkeypatch.delenv("BURNISH_SERVER")
    logins.login_file().write_text("[]")
    with pytest.raises(burnish.InputError, match="stored login cannot be read"):
        burnish.list_runs()
    assert [burnish.logout(), burnish.logout()] == [True, False]
    with pytest.raises(burnish.InputError, match="none is logged in"):
        burnish.list_jobs()


@pytest.mark.parametrize(
    "url", ["", "host:8200", "ftp://a", "http://a/v1", "http://a:x", "http://ada:hunter2@a"]
)
def test_what_is_no_servers_address_is_refused(url):
    with pytest.raises(burnish.InputError, match="address") as refusal:
        logins.checked_url(url)
    assert "hunter2" not in str(refusal.value)


def test_a_version_follows_from_its_files_and_comes_back_as_it_was(server, project):
    project.write("data/tools/run it.sh", "echo é\r\n").chmod(0o755)
    (project.folder / "data/empty").mkdir()
    first, before = burnish.push_environment("data"), tree(project.folder / "data")
    os.utime("data/train.jsonl", (0, 0))
    assert burnish.push_environment(project.folder / "data").id == first.id
    project.reward("1")
    second = burnish.push_environment("data")
    assert [one.id for one in burnish.list_environments()] == [second.id, first.id]

    assert tree(burnish.pull_environment(first.id, "first")) == before
    assert tree(burnish.pull_environment("data", "latest")) == tree(project.folder / "data")
    with pytest.raises(burnish.InputError, match="has that name already"):
        burnish.pull_environment(first.id)
    stored = next(server.team.files.folder.iterdir())
    stored.chmod(0o644)
    stored.write_text("damaged")
    with pytest.raises(burnish.RunError, match="damaged"):
        burnish.pull_environment(second.id, "third")
    assert not Path("third").exists()


def test_secrets_stay_behind(server, project, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_API_KEY", SECRET)
    for name, text in {".env": "A=1", "id_rsa": "key", "notes.txt": "x" * 99 + SECRET}.items():
        project.write(f"data/{name}", text)
    (project.folder / "data/innocent.txt").symlink_to("id_rsa")
    (project.folder / "data/loop").symlink_to(".")
    assert burnish.push_environment("data").files == 2
    assert "hold a secret: id_rsa, innocent.txt, notes.txt" in capsys.readouterr().err

    project.configure(rest=f"# {SECRET}")
    with pytest.raises(burnish.InputError, match="config holds the value of JUDGE_API_KEY"):
        burnish.train("job.toml")
    project.reward(repr(SECRET))
    with pytest.raises(burnish.InputError, match=r"environment\.py holds the value of JUDGE"):
        burnish.push_environment("data")
    assert not [path for path in server.team.files.folder.iterdir() if SECRET in path.read_text()]


def test_an_evaluation_sends_a_listed_secret_only_as_a_secret(server, project, monkeypatch):
    monkeypatch.setenv("NOT_NAMED_LIKE_ONE", SECRET)
    project.write("data/notes.txt", SECRET)
    listed = {"environment.secrets": ["NOT_NAMED_LIKE_ONE"]}
    order = order_of(monkeypatch, burnish.evaluate, "job.toml", overrides=listed)
    assert order.secrets == {"NOT_NAMED_LIKE_ONE": SECRET}
    assert not [path for path in server.team.files.folder.iterdir() if SECRET in path.read_text()]
    with pytest.raises(burnish.InputError, match="holds the value of NOT_NAMED_LIKE_ONE"):
        burnish.evaluate(environment="data", model="a/b", params={"judge": SECRET})


def test_linked_code_is_said_to_go_without_its_neighbours(server, project, capsys):
    (project.folder / "data/environment.py").symlink_to(project.write("code/shared.py", ""))
    assert burnish.push_environment("data").files == 3
    assert "without the files beside it" in capsys.readouterr().err


def test_harbors_tasks_are_sent_whole_or_not_at_all(server, project):
    for name in ("task.toml", "environment/.bashrc", "environment/id_rsa"):
        project.write(f"tasks/one/{name}", "")
    pushed = burnish.push_environment("harbor:tasks")
    assert tree(burnish.pull_environment(pushed.id, "copy")) == tree(project.folder / "tasks")
    (project.folder / "tasks/one/link").symlink_to(project.config)
    with pytest.raises(burnish.InputError, match="link within a task"):
        burnish.push_environment("harbor:tasks")


def test_a_config_takes_what_it_names_from_wherever_that_is(project, sent):
    project.write("code/loss.py", "")
    project.write("unrelated.txt", "")
    shutil.copytree(ADAPTER, "earlier")
    project.write(
        "configs/job.toml",
        f'model = {json.dumps(str(project.model))}\nalgorithm = "grpo"\n'
        f"[environment]\nid = {json.dumps(str(project.folder / 'data'))}\n"
        '[train]\nloss = "../code/loss.py:mine"\ninit_from_adapter = "../earlier"\n',
    )
    config, files = sent("configs/job.toml", overrides={"train.max_steps": 2})
    assert (config["model"], config["environment"]["id"]) == (str(project.model), "../data")
    assert config["train"]["max_steps"] == 2
    assert files == {
        *("../data/train.jsonl", "../data/dev.jsonl", "../code/loss.py"),
        *("../earlier/adapter_config.json", "../earlier/adapter_model.safetensors"),
    }


def test_a_dict_is_sent_as_a_config_and_a_lone_file_without_its_neighbours(project, sent):
    environment = {"id": Path("data/train.jsonl")}
    config, files = sent({"model": "a/b", "algorithm": "sft", "environment": environment})
    assert (config["environment"]["id"], files) == ("data/train.jsonl", {"data/train.jsonl"})
    assert [one.name for one in burnish.list_environments()] == ["train"]


def test_too_much_is_refused_unless_the_server_may_have_it(server, project, sent, capsys):
    project.write("data/large.txt", "x" * 10**6)
    with pytest.raises(burnish.InputError, match="this has more"):
        sent("job.toml")
    assert not [*server.team.files.folder.iterdir()]
    config, files = sent("job.toml", overrides={"environment.id": str(project.folder / "data")})
    assert (config["environment"]["id"], files) == (str(project.folder / "data"), set())
    assert "too large to send" in "".join(capsys.readouterr())


def order_of(monkeypatch, call, *arguments, **options):
    """What a command that cannot detach would have the server do."""

    def stop(_, order, detach=False):
        raise StopIteration(order)

    monkeypatch.setattr(Follower, "carry_out", stop)
    with pytest.raises(StopIteration) as stopped:
        call(*arguments, **options)
    return stopped.value.value


def test_a_name_is_the_servers_run_and_a_path_is_never(server, project, sent, monkeypatch, capsys):
    def scored(model):
        options = {"environment": "data", "model": model}
        return order_of(monkeypatch, burnish.evaluate, **options).model

    shutil.copytree(ADAPTER, "job")
    shutil.copytree(ADAPTER.parent, "mine")
    start = {"train.init_from_adapter": "job"}
    config, files = sent("job.toml", name="first", overrides=start)
    assert config["train"]["init_from_adapter"] == "./job"
    assert "job/adapter_config.json" in files
    sent("job.toml")
    config, files = sent("job.toml", name="second", overrides=start)
    assert config["train"]["init_from_adapter"] == "job"
    assert "job/adapter_config.json" not in files
    assert [*map(scored, ("job", "./job", "job/", "mine"))] == [
        *("job", "./job", "./job", "mine/adapter")
    ]
    said = "".join(capsys.readouterr())
    assert "For the folder here, write ./job" in said
    assert "of the run 'mine', only the adapter is sent" in said
    for mixed in (("job", "./mine"), ("./mine,job", "./mine"), ([Path("mine"), "job"], "./mine")):
        with pytest.raises(burnish.InputError, match="'job' means a run on the server"):
            burnish.compare(*mixed)


def test_none_unsets_a_key_and_is_never_dropped_from_params(sent, monkeypatch):
    config, _ = sent("job.toml", overrides={"train.max_steps": None})
    assert "max_steps" not in config["train"]
    with pytest.raises(burnish.InputError, match="only what TOML can hold"):
        sent("job.toml", overrides={"environment.params.limit": None})
    unset = {"train.init_from_adapter": None}
    order = order_of(monkeypatch, burnish.evaluate, "job.toml", overrides=unset)
    assert order.overrides == unset


def test_an_error_says_on_which_machine_its_file_is(server, project, monkeypatch):
    def refusal(**failure):
        job = {"id": "1", "kind": "train", "name": "job", "owner": "ada", "created": ""}
        news = JobNews(**job, state="failed", folder="/there", error=Failure(**failure))
        monkeypatch.setattr(Follower, "_submit", lambda *_: news)
        with pytest.raises(burnish.RunError) as raised:
            burnish.train("job.toml")
        return raised.value

    project.write("words.txt", "")
    there = f"/there/{project.folder.name}"
    missed = f"No such file or directory: '{there}/data/../words.txt'"
    error = refusal(cause="It raised.", where=f"{there}/data", detail=missed)
    assert error.where == str(project.folder / "data")
    assert error.mend.startswith("words.txt is here, but was not sent.")
    error = refusal(cause=f"There is no manifest at {there}/absent.", where="/runs/job", mend="M")
    assert (error.where, error.mend) == ("/runs/job, on the server", "M")
    assert "its own packages" in refusal(cause="It raised ModuleNotFoundError: no").mend


def test_what_cannot_work_after_a_login_says_what_does(project, sent):
    with pytest.raises(burnish.InputError, match="folder that is not kept"):
        sent("job.toml", overrides={"tensorboard.folder": "boards"})
    with pytest.raises(burnish.InputError, match="Name its run: job"):
        burnish.Run("job/step-1")
    with pytest.raises(burnish.InputError, match="export job --to DIR"):
        burnish.predict("job", "data/dev.jsonl")
    project.write("studies.toml", 'base = "job.toml"\nname = "study"\nseeds = [1, 2]')
    burnish.sweep("studies.toml", launch=True, detach=True, quiet=True)
    assert burnish.sweep("study", cancel=True, quiet=True).file == project.folder / "studies.toml"


def test_a_subclass_of_run_may_take_arguments_of_its_own():
    class Labelled(burnish.Run):
        def __init__(self, run, label):
            super().__init__(run)

    assert Labelled(ADAPTER.parent, label="mine").status().name == "job"
