"""The real `datasets` and hub client, against a stand-in for the Hub on this machine."""

import gzip
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_images import png
from test_images import url as png_url

from burnish.envs.data.hub import is_hub_id
from burnish.images.parts import label_of

NEW, OLD = "a" * 40, "b" * 40


def as_parquet(**columns):
    data = io.BytesIO()
    pq.write_table(pa.table(columns), data)
    return data.getvalue()


def card(**metadata):
    return f"---\n{json.dumps(metadata)}\n---\n".encode()


def config(name, path):
    return {"config_name": name, "data_files": [{"split": "train", "path": path}]}


LABELS = [
    {"name": "input", "dtype": "string"},
    {"name": "output", "dtype": {"class_label": {"names": {"0": "bad", "1": "good"}}}},
]
ROW = b'{"input": "Q", "output": "2024-01-02"}\n'
REPOS = {
    "me/labels": {
        "README.md": card(dataset_info={"features": LABELS}),
        "data/train-00000-of-00002.parquet": as_parquet(input=["a"], output=[0]),
        "data/train-00001-of-00002.parquet": as_parquet(input=["b"], output=[1]),
        "data/validation-00000-of-00001.parquet": as_parquet(input=["c"], output=[1]),
        "data/test-00000-of-00001.parquet": as_parquet(input=["d"], output=[-1]),
        "data/extra-00000-of-00001.parquet": as_parquet(input=["e"], output=[0]),
    },
    "me/csv": {"train.csv": b"input,output\nAgent?,007\n"},
    "me/packed": {"train.jsonl.gz": gzip.compress(b'{"input": "Q", "output": "A"}\n')},
    "me/configs": {
        "README.md": card(configs=[config("one", "1.jsonl"), config("two", "2.jsonl")]),
        "1.jsonl": b'{"input": "R", "output": "B"}\n',
        "2.jsonl": ROW,
    },
    "me/broken": {"train.jsonl": ROW + b'{"words": "Q"}\n'},
    "me/images": {
        "README.md": card(dataset_info={"features": [{"name": "image", "dtype": "image"}]}),
        "train.parquet": as_parquet(input=["Q"], image=[{"bytes": png(), "path": "a.png"}]),
    },
    "me/paths": {
        "train.parquet": as_parquet(
            input=["Q"], image=[[{"bytes": png(), "path": "a"}, {"path": "b"}]]
        )
    },
    "me/untrainable": {"test.jsonl": ROW},
    "me/script": {"script.py": b"open('ran', 'w')", "train.jsonl": ROW},
    "me/gated": {"train.jsonl": ROW},
    "me/huge": {"train.jsonl": ROW},
}
EARLIER = {"train.csv": b"input,output\nAgent?,006\n"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        found = re.fullmatch(r"(?:/api)?/datasets/(\w+/\w+)/?([\w-]*)/?([^/]*)/?(.*)", path)
        if not found or found[1] not in REPOS:
            return self.answer({}, 401, "RepoNotFound")
        repo, action, revision, name = found.groups()
        commit = {"": NEW, "main": NEW, NEW: NEW, "v1": OLD, OLD: OLD}.get(revision)
        if not commit:
            return self.answer({}, 404, "RevisionNotFound")
        if repo == "me/gated" and action in ("auth-check", "resolve"):
            return self.answer({}, 401, "GatedRepo")
        files = REPOS[repo] if commit == NEW else EARLIER
        folders = {file.rpartition("/")[0] for file in files} - {""}
        entries = [{"type": "directory", "path": folder, "oid": NEW} for folder in folders]
        for file, data in files.items():
            size = 2**40 if repo == "me/huge" else len(data)
            entries.append({"type": "file", "path": file, "size": size, "oid": NEW})
        if action == "resolve" and name in files:
            return self.answer(files[name], commit=commit)
        if action == "resolve" or (action == "tree" and name and name not in folders):
            return self.answer({}, 404, "EntryNotFound", commit)
        if action == "paths-info":
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            asked = json.loads(body) if body.startswith("{") else parse_qs(body)
            return self.answer([entry for entry in entries if entry["path"] in asked["paths"]])
        if action == "tree":
            deep = "recursive=true" in self.path.lower()
            inside = re.compile(re.escape(name and f"{name}/") + (".+" if deep else "[^/]+"))
            return self.answer([entry for entry in entries if inside.fullmatch(entry["path"])])
        return self.answer({"id": repo, "sha": commit})

    do_HEAD = do_POST = do_GET

    def do_CONNECT(self):
        """The stand-in is also the proxy, so that no request can leave this machine."""
        self.server.other_hosts.append(self.path)
        self.answer({}, 403)

    def answer(self, body, status=200, error="", commit=NEW):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


# Its own process, because both libraries read their settings when they are imported.
CLIENT = """
import json, sys
from burnish.envs.data.dataset import Dataset
from burnish.envs.data.hub import pin
from burnish.errors import InputError

def load(id, commit=None):
    try:
        commit = pin(id, commit)
        dataset = Dataset.from_hub(id, commit, None, None)
    except InputError as error:
        return str(error)
    rows = {split: [[t.input, t.output] for t in tasks] for split, tasks in dataset.splits.items()}
    place = dataset.tasks("train")[-1].where
    return rows | {"commit": commit, "place": place, "warnings": list(dataset.warnings())}

print(json.dumps({id: load(*id.split()) for id in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    (folder / "me/csv").mkdir(parents=True)
    (folder / "me/csv/train.csv").write_text("input,output\nA folder of the same name,no\n")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.other_hosts = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {k: v for k, v in os.environ.items() if not re.search("^HF_|_PROXY$", k.upper())}
    settings |= {"HF_ENDPOINT": url, "HF_HOME": str(folder / "home"), "HF_HUB_DISABLE_XET": "1"}
    settings |= {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": "127.0.0.1"}

    def load(*ids, first="", **variables):
        command = [sys.executable, "-c", first + CLIENT, *ids]
        done = subprocess.run(
            command, cwd=folder, env=settings | variables, capture_output=True, timeout=120
        )
        assert done.returncode == 0, done.stderr.decode()
        assert not server.other_hosts
        assert not (folder / "ran").exists()
        return json.loads(done.stdout)

    yield load
    server.shutdown()
    server.server_close()


REFUSED = {
    "me/nothing": "neither a file, a folder nor a dataset",
    "me/gated": "is gated",
    "me/csv@v9": "no revision v9",
    "me/configs": "has several configs.*'one', 'two'",
    "me/configs:three": "has no config 'three'.*'one', 'two'",
    "me/broken": "no input column.*me/broken, train.jsonl:2",
    "me/untrainable": "no train split. It has: test",
    "me/script": "never run",
    "me/paths": "is a path, which a dataset on the Hub may not give",
    "me/huge": "larger than the limit",
}
READ = ["me/labels", "me/csv", "me/csv@v1", f"me/csv {OLD}", "me/packed", "me/configs:two"]


@pytest.fixture(scope="module")
def online(load):
    return load(*READ, "me/images", *REFUSED)


def test_splits_and_shards_are_found_and_classes_get_their_names(online):
    assert online["me/labels"] == {
        "train": [["a", "bad"], ["b", "good"]],
        "dev": [["c", "good"]],
        "test": [["d", None]],
        "commit": NEW,
        "place": "me/labels, data/train-00001-of-00002.parquet, row 1",
        "warnings": ["Only train, dev and test splits are read, not extra."],
    }


def test_an_image_cell_joins_the_input(online):
    (((message,), _),) = online["me/images"]["train"]
    assert message["content"] == f"{label_of(png_url())}Q"
    assert list(message["images"].values()) == [png_url()]


def test_values_keep_their_text(online):
    assert online["me/csv"]["train"] == [["Agent?", "007"]]
    assert online["me/configs:two"]["train"] == [["Q", "2024-01-02"]]


def test_files_that_burnish_cannot_read_itself_are_read_by_the_library(online):
    assert online["me/packed"]["train"] == [["Q", "A"]]
    assert online["me/packed"]["place"] == "me/packed, train.parquet, row 1"


@pytest.mark.parametrize("id_", ["me/csv@v1", f"me/csv {OLD}"])
def test_a_revision_or_a_runs_commit_gives_the_rows_of_that_time(online, id_):
    assert (online[id_]["commit"], online[id_]["train"]) == (OLD, [["Agent?", "006"]])


@pytest.mark.parametrize("id_", REFUSED)
def test_what_cannot_be_used_is_refused_with_its_cause(online, id_):
    assert re.search(REFUSED[id_], online[id_], re.DOTALL)


def test_offline_what_was_downloaded_is_the_same_and_the_rest_is_refused(online, load):
    missing = ["me/other", "me/configs:one", f"me/packed {OLD}"]
    offline = load(*READ, *missing, HF_HUB_OFFLINE="1")
    assert [offline[id_] for id_ in READ] == [online[id_] for id_ in READ]
    assert all("is not in the cache" in offline[id_] for id_ in missing)


def test_without_the_extra_the_error_names_it(load):
    found = load("me/configs:one", first="import sys; sys.modules['datasets'] = None")
    assert "burnish[datasets]" in found["me/configs:one"]


def test_ids_are_told_from_paths():
    assert all(map(is_hub_id, ["a/b", "openai/gsm8k:main", "a/b-v1.1:c@refs/pr/1", "a/b@v1"]))
    paths = ["b", "a/b/c", "./b", "../b", "/b", "~/b", "a/train.CSV", "a/b.py", "github:a/b@c"]
    assert not any(map(is_hub_id, paths))
