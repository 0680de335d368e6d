"""It imports torch only within fixtures, because xdist's controller loads this file too."""

import gc
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from burnish.api.launching import LAUNCHERS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# On tiny models, waking a second thread takes longer than the work. See `two_threads`.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["BURNISH_SERVER"] = "local"  # whoever runs the tests may be logged in to their team's


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays, so no collection of garbage need go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.freeze()  # or leaving takes seconds


def pytest_generate_tests(metafunc):
    if "every_architecture" in metafunc.fixturenames:
        from tiny import ARCHITECTURES

        metafunc.parametrize("every_architecture", ARCHITECTURES, indirect=True, scope="session")


@pytest.fixture
def two_threads(monkeypatch):
    """For tests that would show a race between threads, here or in the processes they start."""
    import torch

    before = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Keeps measurements out of the user's cache, but still uses the models in it."""
    from huggingface_hub.constants import HF_HOME

    folder = tmp_path_factory.mktemp("cache")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the C kernels are compiled once for all of them
        (compiled := tmp_path_factory.getbasetemp().with_name("native")).mkdir(exist_ok=True)
        (folder / "burnish").mkdir()
        (folder / "burnish/native").symlink_to(compiled)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(folder))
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
    from tiny import save_model

    return cache(lambda name="smollm2": save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny(model_folder):
    from tiny import Loaded

    return Loaded.of(model_folder())


@pytest.fixture(scope="session")
def every_architecture(request, model_folder):
    from tiny import Loaded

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
