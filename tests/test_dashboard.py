"""What the dashboard answers, without a browser."""

import html
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from dashboard import going
from hypothesis import given, settings
from hypothesis import strategies as st
from reported import FORMAT_1, edit, loophole_run, outcome, step_line, stored_run
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.testclient import TestClient
from waiting import eventually

from burnish.dashboard import local, platforms
from burnish.dashboard.pages import log
from burnish.dashboard.site import Viewer
from burnish.dashboard.ui import local_app, ui
from burnish.launch import tracking
from burnish.launch.platform import Sighting
from burnish.openai_api.errors import ApiError
from burnish.runs.checkpoints import Checkpoint
from burnish.runs.folder import RunFolder
from burnish.runs.status import RunStatus
from burnish.serving.address import ServerError

TABS = ("", "/held-out", "/chat", "/checkpoints", "/config", "/log")
ASKED = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_RUNS", str(tmp_path))
    shutil.copytree(FORMAT_1, tmp_path / "job")
    return tmp_path


@pytest.fixture
def client(runs):
    return TestClient(local_app(), "http://localhost:8100", follow_redirects=False)


@pytest.fixture
def site(client):
    return client.app.state.dashboard_site


def words(response):
    assert response.status_code == 200, response.text
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def listed(client, query=""):
    return re.findall(r'name="run" value="(.*?)"', client.get(f"/?{query}").text)


def every_route(app):
    for path, methods in app.openapi()["paths"].items():
        yield from ((method, re.sub("{.*?}", "1", path)) for method in methods)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.invalid"},
        {"Origin": "http://example.invalid"},
        {"Origin": "http://localhost:8101"},
        {"Origin": "null"},
    ],
)
def test_every_route_refuses_a_foreign_host_or_origin(client, headers):
    routes = [*every_route(client.app), ("get", "/nowhere")]
    assert len(routes) > 12
    assert {client.request(*route, headers=headers).status_code for route in routes} == {403}
    assert client.get("/", headers={"Origin": "http://localhost:8100"}).status_code == 200


def test_the_viewer_is_asked_for_before_anything_is_checked(runs, monkeypatch):
    def nobody(self, request: Request):
        raise ApiError(401, "Log in.")

    monkeypatch.setattr(local.LocalSite, "viewer", nobody)
    client = TestClient(local_app(), "http://localhost")
    for method, path in every_route(client.app):
        response = client.request(method, f"{path}?page=x&step=x", content="{")
        assert response.status_code == (404 if path.startswith("/static") else 401), path
    assert (
        "login has ended" in client.post("/runs/job/cancel", headers={"Accept": "text/html"}).text
    )


def test_a_port_that_cannot_be_had_is_a_server_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port in (70000, taken.getsockname()[1]):
            with pytest.raises(ServerError, match=str(port)):
                ui(port=port)


def test_no_page_loads_torch(runs):
    script = f"""
import sys
from starlette.testclient import TestClient
from burnish.dashboard.ui import local_app
client = TestClient(local_app(), "http://localhost")
for path in ("/", "/compare?run=job", *("/runs/job" + tab for tab in {TABS})):
    client.get(path).raise_for_status()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/runs/none", 404),
        ("/runs/%2E%2E", 404),
        ("/runs/job%00", 404),
        ("/static/..%2Fapp.py", 404),
        ("/compare?" + "&".join(f"run={n}" for n in range(13)), 400),
        ("/?page=0", 422),
        ("/?page=" + "9" * 30, 422),
        ("/?state=asleep", 422),
        ("/runs/job/held-out?step=7", 404),
        ("/runs/job/chat?step=7", 404),
        ("/runs/job/log?before=-1", 422),
    ],
)
def test_a_bad_address_is_explained_as_a_page_or_as_json(client, path, status):
    as_json, as_page = client.get(path), client.get(path, headers={"Accept": "text/html"})
    assert as_json.status_code == as_page.status_code == status
    assert as_json.json()["error"]["message"] in html.unescape(as_page.text)
    assert "script-src 'self';" in as_page.headers["content-security-policy"]


def test_the_list_is_searched_filtered_sorted_and_paged(client, runs, monkeypatch):
    monkeypatch.setattr("burnish.dashboard.pages.runs.PAGE_SIZE", 3)
    for day, (name, score) in enumerate({"b": 1.0, "C": 0.0, "a": 0.5}.items(), 26):
        path = stored_run(
            runs / name, [step_line(1)], {0: [outcome(0, 0.5)], 1: [outcome(0, score)]}
        )
        edit(path / "run.json", lambda run, day=day: run.update(created=f"2026-12-{day}T00:00:00Z"))
    RunFolder(runs / "job").record("ended", state="cancelled")
    (runs / "notes").mkdir()
    assert listed(client) == ["a", "C", "b"]
    assert listed(client, "page=2") == listed(client, "page=99") == ["job"]
    assert listed(client, "sort=name&order=ascending") == ["a", "b", "C"]
    assert listed(client, "sort=change") == ["b", "a", "C"]
    assert listed(client, "sort=change&order=ascending") == ["C", "a", "b"]
    assert listed(client, "state=cancelled") == listed(client, "q=GRPO+jo") == ["job"]
    assert "No run matches" in words(client.get("/?q=job&state=done"))
    shutil.rmtree(runs)
    assert "No runs yet" in words(client.get("/"))


def test_the_newest_run_is_first_whatever_its_time_zone(client, runs):
    for name, created in {"east": "2027-01-01T12:00+09:00", "utc": "2027-01-01T04:00Z"}.items():
        path = shutil.copytree(FORMAT_1, runs / name)
        edit(path / "run.json", lambda run, created=created: run.update(created=created))
    assert listed(client) == ["utc", "east", "job"]


def test_an_ended_run_is_read_again_only_when_it_changes(site, runs, monkeypatch):
    read, status_of = [], local.status_of
    monkeypatch.setattr(local, "status_of", lambda *given: read.append(1) or status_of(*given))
    assert ([run.state for run in site.runs()], read) == (["done"], [])
    with going(runs / "job"):
        assert site.status("job").state == "running"
    assert site.status("job").state == "failed", "its locks went, and no file changed"
    RunFolder(runs / "job").record("ended", state="cancelled")
    assert site.status("job").state == site.runs()[0].state == "cancelled"
    assert len(read) == 3


def test_a_slow_platform_holds_up_no_page(client, runs, monkeypatch):
    answers, asked = threading.Event(), []

    def find(submission, job):
        asked.append(job)
        assert answers.wait(60)
        return Sighting("77", "queued", "no free GPU")

    platform = SimpleNamespace(poll_seconds=5, find=find, fetch=lambda *_: None)
    monkeypatch.setattr(tracking, "platform_of", lambda kind: platform)
    monkeypatch.setattr(platforms, "_PATIENCE_SECONDS", 0)
    RunFolder(runs / "job").submit("slurm", token="t", settings={"kind": "slurm"}, place={})
    for path in ("/", "/runs/job", "/"):
        assert "has not shown the job yet" in words(client.get(path))
    answers.set()
    eventually(lambda: "no free GPU" in words(client.get("/")))
    assert "slurm job 77" in words(client.get("/runs/job"))
    assert len(asked) == 1


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "events.jsonl",
        "metrics.jsonl",
        "verdict.json",
        "eval/scores.jsonl",
        "eval/base.jsonl",
    ],
)
def test_every_page_opens_whichever_file_is_damaged(client, runs, name):
    whole = (runs / "job" / name).read_text()
    huge = json.dumps({"step": 10**400, "score": 1, "event": "receipt", "seconds": float("nan")})
    for text in (
        whole[: len(whole) // 2],
        re.sub(r'": \d[\d.]*(?=,\s+"(?!id))', '": []', whole),
        huge + "\n",
    ):
        (runs / "job" / name).write_text(text)
        for path in ("/", "/compare?run=job", *(f"/runs/job{tab}" for tab in TABS)):
            is_a_run = name != "run.json" or text != huge + "\n"
            assert client.get(path).status_code == (200 if is_a_run or "runs" not in path else 404)


def test_a_damaged_verdict_is_named_beside_the_curves(client, runs):
    edit(runs / "job/verdict.json", lambda verdict: verdict.pop("base"))
    shown = words(client.get("/runs/job"))
    assert "The run's records are damaged" in shown
    assert "Training reward" in shown


def test_a_run_without_a_folder_has_every_page(client, site, runs):
    waiting = RunStatus(name="next", path=runs / "next", state="queued", waiting="2 are ahead")
    site.status = lambda name: waiting
    for tab in TABS:
        assert "2 are ahead" in words(client.get(f"/runs/next{tab}"))
    assert "queued" in words(client.get("/compare?run=next"))
    waiting.state = "cancelled"
    assert "burnish runs resume next" in words(client.get("/runs/next"))
    waiting.state, waiting.error = "failed", "It fails its check."
    assert "The overview says why" in client.get("/runs/next/log").text


@pytest.mark.parametrize(
    ("viewer", "may_cancel", "may_chat"),
    [
        (Viewer("ann", "member"), True, True),
        (Viewer("bob", "member"), False, True),
        (Viewer("bob", "admin"), True, True),
        (Viewer("ann", "read-only"), False, False),
    ],
)
def test_what_a_viewer_may_not_do_is_hidden_and_refused(client, site, viewer, may_cancel, may_chat):
    async def chat(viewer, body, base):
        return JSONResponse([body["model"], base])

    run = site.status("job").model_copy(update={"state": "running", "owner": "ann"})
    cancelled = []
    site.viewer, site.status, site.chat = lambda _: viewer, lambda _: run, chat
    site.cancel = lambda _, name: cancelled.append(name)
    page = words(client.get("/runs/job/chat"))
    assert ("Cancel run" in page, "Send" in page, "Log out" in page) == (may_cancel, may_chat, True)
    assert client.post("/runs/job/cancel").status_code == (303 if may_cancel else 403)
    assert cancelled == ["job"] * may_cancel
    response = client.post("/runs/job/chat", json=ASKED | {"step": 2, "base": True})
    assert response.json() == ["job/step-2", True] if may_chat else response.status_code == 403


@pytest.mark.parametrize(
    "body",
    [
        [],
        {},
        ASKED | {"model": "other"},
        ASKED | {"temperature": float("nan")},
        ASKED | {"step": 0},
    ],
)
def test_a_bad_question_is_refused(client, body):
    headers = {"Content-Type": "application/json"}
    assert (
        client.post("/runs/job/chat", content=json.dumps(body), headers=headers).status_code == 400
    )


def test_a_checkpoint_is_hashed_only_when_asked(client, runs, monkeypatch):
    hashed, is_whole = [], Checkpoint.is_whole
    monkeypatch.setattr(Checkpoint, "is_whole", lambda one: hashed.append(1) or is_whole(one))
    assert "job/step-2" in words(client.get("/runs/job/checkpoints"))
    assert not hashed
    for _ in range(2):
        assert "they match" in words(client.get("/runs/job/checkpoints?check=2"))
    assert len(hashed) == 1
    (runs / "job/checkpoints/step-2/optimiser.safetensors").write_bytes(b"torn")
    assert "damaged" in words(client.get("/runs/job/checkpoints?check=2"))


def test_held_out_tasks_are_paired_filtered_searched_and_paged(client, runs):
    def tasks(query):
        return list(map(int, re.findall(r"Task dev-(\d+)", words(client.get(f"{page}?{query}")))))

    base = [outcome(task, 0.5) for task in range(24)]
    tuned = [outcome(0, 0.75), outcome(1, 0.0), outcome(2, None), outcome(3, 1.0), *base[4:]]
    stored_run(runs / "a", [step_line(1), step_line(2)], {0: base, 1: base, 2: tuned})
    page = "/runs/a/held-out"
    assert "All 24 Gained 2 Lost 1 Same 20 Unscored 1" in words(client.get(page))
    assert (tasks(""), tasks("page=2")) == (list(range(20)), [20, 21, 22, 23])
    assert (tasks("show=gained"), tasks("show=gained&sort=gain")) == ([0, 3], [3, 0])
    assert (tasks("show=lost"), tasks("show=lost&step=1")) == ([1], [])
    assert tasks("q=PARIS") == [1, 2]
    assert "<mark>Paris</mark>" in client.get(f"{page}?q=PARIS").text


def test_overlaid_runs_show_what_differs_and_long_curves_are_thinned(client, runs):
    loophole_run(runs / "a", "vanilla", 1, steps=1000, tasks=8)
    loophole_run(runs / "b", "absorb", 1, steps=8, tasks=8)
    response = client.get("/compare?run=a&run=b&run=a")
    assert '1 setting Setting a b environment.params.routing "vanilla" "absorb"' in words(response)
    assert max(len(one.split()) for one in re.findall(' points="(.*?)"', response.text)) == 100
    assert "different held-out tasks" not in response.text
    edit(runs / "b/run.json", lambda manifest: manifest["digests"].update(dev="other"))
    assert "different held-out tasks" in client.get("/compare?run=a&run=b").text


def test_an_overlay_goes_on_without_a_run_that_is_gone(client):
    shown = words(client.get("/compare?run=gone&run=job&run=../job"))
    assert "1 run overlaid There is no run 'gone', so it is left out. There is no run '../" in shown
    assert "Training reward" in shown


def test_the_log_is_shown_as_a_terminal_would_and_without_secrets(client, runs, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "0123456789abcdef")
    (runs / "job/log.txt").write_text("\x1b[31mred\x1b[0m\r\n10%\r99%\nit is 0123456789abcdef\nend")
    assert words(client.get("/runs/job/log")).endswith("red 99% it is [SOME_TOKEN] end")
    for query in ("before=32", "after=32"):
        assert not re.search("01234|bcdef", client.get(f"/runs/job/log?{query}").text)


@settings(max_examples=60)
@given(st.lists(st.text("aé", max_size=7), max_size=20), st.integers(1, 12))
def test_no_line_of_a_log_is_lost_or_repeated(tmp_path_factory, lines, written_at_once):
    path, whole = tmp_path_factory.getbasetemp() / "growing.txt", "\n".join(lines).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "STRETCH_BYTES", 32)
        followed, end = "", 0
        for size in range(0, len(whole) + written_at_once + 1, written_at_once):
            path.write_bytes(whole[:size])
            stretch = log.read_stretch(path, end, None, may_grow=size <= len(whole))
            followed, end = followed + stretch.text, stretch.end
        paged, start = "", len(whole)
        while start:
            stretch = log.read_stretch(path, 0, start, may_grow=False)
            assert stretch.start < start
            paged, start = stretch.text + paged, stretch.start
    assert followed == paged == whole.decode()
