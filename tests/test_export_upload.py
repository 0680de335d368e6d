"""The real hub client, against a stand-in for the Hub on this machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard, constants

import burnish
from burnish import BurnishError, InputError
from burnish.model.source import ModelSource

TOKEN, COMMIT = "hf_only_for_this_test", "a" * 40


class Hub(BaseHTTPRequestHandler):
    """It has one repository at most, `me/model`, and takes every file inline."""

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer({"error": "Invalid credentials in Authorization header"}, 401)
        elif path == "/api/whoami-v2":
            self.answer({"name": "me"})
        elif path == "/api/models/me/model" and hub.private is not None:
            siblings = [{"rfilename": name} for name in hub.files]
            self.answer({"id": "me/model", "private": hub.private, "siblings": siblings})
        else:
            self.answer({"error": "Repository not found"}, 404, "RepoNotFound")

    def do_POST(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            hub.private = hub.made_meanwhile if hub.private is None else hub.private
            status = 200 if hub.private is None else 409
            if status == 200:
                hub.private = json.loads(body)["visibility"] == "private"
            self.answer({"url": f"{constants.ENDPOINT}/me/model"}, status)
        elif "/preupload/" in path:
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [file | inline for file in json.loads(body)["files"]]})
        elif "/commit/" in path and hub.is_full:
            self.answer({"error": "Storage limit reached"}, 403)
        elif "/commit/" in path:
            files = [line["value"] for line in map(json.loads, body.splitlines())][1:]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            url = f"{constants.ENDPOINT}/me/model/commit/{COMMIT}"
            self.answer({"commitUrl": url, "commitOid": COMMIT})
        else:
            self.answer({})

    def answer(self, value, status=200, code=""):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.private, server.made_meanwhile, server.is_full, server.files = None, None, False, {}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def upload(hub, tiny, tmp_path, monkeypatch):
    """Of an adapter whose base seems to be on the Hub."""
    base = ModelSource("me/base", tiny.source.folder, COMMIT)
    monkeypatch.setattr(ModelSource, "find", lambda *_, **__: base)
    tiny.adapter().save(tmp_path, base)

    def upload(repository="me/model", **options):
        return burnish.export(tmp_path, tmp_path / "out", upload=repository, quiet=True, **options)

    return upload


@pytest.mark.parametrize("options", [{}, {"public": True}])
def test_a_new_repository_gets_the_export_and_is_private_by_default(hub, upload, options):
    result = upload(**options)
    assert hub.private is (not options)
    assert hub.files == {file.name: file.read_bytes() for file in result.path.iterdir()}
    assert result.url == f"{constants.ENDPOINT}/me/model"
    card = ModelCard(hub.files["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation) == ("me/base", "adapter")
    assert f"revision='{COMMIT}'" in card.text


@pytest.mark.parametrize(
    ("private", "files", "options", "cause"),
    [
        (False, {}, {}, "exists, and is public"),
        (True, {}, {"public": True}, "exists, and is private"),
        (True, {"model.safetensors": b""}, {}, "already has files"),
        (None, {}, {"repository": "model"}, "OWNER/NAME"),
        (None, {}, {"repository": "me/../model"}, "OWNER/NAME"),
    ],
)
def test_the_wrong_repository_is_refused_first(
    hub, upload, tmp_path, private, files, options, cause
):
    hub.private, hub.files = private, dict(files)
    with pytest.raises(InputError, match=cause):
        upload(**options)
    assert (hub.private, hub.files) == (private, files)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("token", "cause"), [("", "not logged in"), ("hf_stale", "Cannot upload")])
def test_a_bad_login_is_refused_first(upload, tmp_path, monkeypatch, token, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=cause):
        upload()
    assert not (tmp_path / "out").exists()


def test_a_public_repository_that_appears_meanwhile_gets_nothing(hub, upload):
    hub.made_meanwhile = False
    with pytest.raises(InputError, match="exists, and is public"):
        upload()
    assert not hub.files


def test_a_failed_upload_keeps_the_export(hub, upload, tmp_path):
    hub.is_full = True
    with pytest.raises(BurnishError, match=r"(?s)Cannot upload.*export is whole.*--private"):
        upload()
    assert (tmp_path / "out/adapter_model.safetensors").exists()
