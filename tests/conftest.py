import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import transformers
from hypothesis import settings
from tiny import ARCHITECTURES, Loaded, save_model

from burnish.api.launching import LAUNCHERS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Keeps measurements out of the user's cache, but still uses the models in it."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def runs_in_this_process(request, monkeypatch):
    """Spares each `burnish.train` a new process's imports. Commands are always supervised."""
    if "supervised" not in request.fixturenames:
        monkeypatch.setitem(LAUNCHERS, "local", LAUNCHERS["inline"])


@pytest.fixture
def supervised():
    """Makes `burnish.train` start a supervisor and a worker, as it does for users."""


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return cache(lambda name="smollm2": save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny(model_folder):
    return Loaded.of(model_folder())


@pytest.fixture(scope="session", params=ARCHITECTURES)
def every_architecture(request, model_folder):
    return Loaded.of(model_folder(request.param))


class Project:
    """A user's folder: data, a config, and the runs made from them."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.config = folder / "job.toml"
        self.run = folder / "runs/job"
        self.rows("train", [{"input": f"Is {n} small?", "output": "yes"} for n in range(24)])
        self.rows("dev", [{"input": f"Is {n} small?", "output": "yes"} for n in range(30, 42)])
        self.configure()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def rows(self, split, rows):
        return self.write(f"data/{split}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def reward(self, expression):
        self.write("data/environment.py", f"def reward(task, reply):\n    return {expression}\n")

    def configure(self, algorithm="sft", train="max_steps = 4", params="", rest=""):
        self.config.write_text(
            f"model = {json.dumps(str(self.model))}\n"
            f'algorithm = "{algorithm}"\n'
            f'[environment]\nid = "data"\nparams = {{ {params} }}\n'
            f"[train]\nmax_completion_tokens = 6\n{train}\n{rest}\n"
        )

    def lines(self, name="metrics.jsonl", run="job"):
        path = self.folder / "runs" / run / name
        text = path.read_text() if path.exists() or name != "metrics.jsonl" else ""
        return [json.loads(line) for line in text.split("\n") if line]

    def command(self, *arguments):
        return [sys.executable, "-m", "burnish", *map(str, arguments)]

    def cli(self, *arguments, stdin="", **variables):
        return subprocess.run(
            self.command(*arguments),
            input=stdin,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )


@pytest.fixture
def project(tmp_path: Path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BURNISH_RUNS", raising=False)
    return Project(tmp_path, model_folder())
