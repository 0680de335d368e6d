"""Who may do what on a team server, and what it does with bad requests."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from browser import NO_CHROMIUM, chromium, find_chromium
from dashboard import opened
from fastapi.routing import iter_route_contexts
from team import paused_server

STORED = Path(__file__).with_name("fixtures") / "format_1"
CONFIG = 'model = "/no/model"\nalgorithm = "sft"\n[environment]\nid = "lookup"\n'
JSON = {"Content-Type": "application/json"}

OPEN = {"GET /health", "GET /openapi.json", "GET /login", "POST /login", "GET /static/{name}"}
# Any other GET is for every key, and any other method for members.
ROLES = {
    **dict.fromkeys(("GET /api/keys", "POST /api/keys", "DELETE /api/keys/{id}"), "admin"),
    **dict.fromkeys(("GET /api/jobs/{id}", "GET /api/jobs/{id}/export/{name}"), "member"),
    **dict.fromkeys(("POST /v1/chat/completions", "POST /v1/completions"), "read-only"),
    **dict.fromkeys(("POST /api/comparisons", "POST /logout"), "read-only"),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """With one finished run, "job", which was not made through it."""
    shutil.copytree(STORED / "runs", tmp_path / "runs")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with paused_server(monkeypatch, tmp_path / "runs", max_upload_mb=1) as server:
        yield server


def route_table(server):
    routes = iter_route_contexts(server.app.routes)
    return [(method, one.path) for one in routes for method in one.methods - {"HEAD"}]


def filled(path, name="job"):
    return re.sub(r"\{[^}]*\}", "1", re.sub(r"\{name[^}]*\}", lambda _: name, path))


def order(server, key, name="mine", config=CONFIG, **fields):
    project = server.upload(key, {"p/job.toml": config}, "p/job.toml")
    body = {"kind": "train", "name": name, "project": project} | fields
    return server.ask(key, "POST", "/api/jobs", json=body)


def test_every_route_refuses_a_missing_wrong_revoked_or_too_weak_key(server):
    keys = {role: server.new_key(role, role) for role in ("read-only", "member", "admin")}
    revoked = server.team.keys.create("gone", "admin")
    session = server.team.keys.open_session(revoked.key)
    server.team.keys.revoke(revoked.id)
    table = route_table(server)
    assert len(table) > 45
    assert {*OPEN, *ROLES} <= {f"{method} {path}" for method, path in table}

    for method, path in table:
        route, address = f"{method} {path}", filled(path)
        if route in OPEN:
            continue
        for key in (None, "burnish_wrong", server.admin[:-1], revoked.key, session):
            refusal = server.ask(
                key, method, address, content="{", headers={"Cookie": f"burnish_session={session}"}
            )
            assert refusal.status_code == 401, route
        needed = ROLES.get(route, "read-only" if method == "GET" else "member")
        for role, key in keys.items():
            is_enough = [*keys].index(role) >= [*keys].index(needed)
            # A name that nothing has, so that only the role decides, and nothing changes.
            answer = server.ask(key, method, filled(path, "absent"), json={})
            assert answer.status_code != 401, route
            assert (answer.status_code == 403) != is_enough, (route, role, answer.text)


def test_what_needs_no_key_says_nothing_of_the_team(server):
    assert server.ask(None, "GET", "/health").json() == {"status": "ok"}
    spec = server.ask(None, "GET", "/openapi.json").json()
    assert spec["security"] == [{"key": []}]
    assert "/api/jobs" in spec["paths"]
    assert server.ask(None, "GET", "/no/such/route").status_code == 401
    for address in ("/static/../api/runs", "/static/%2e%2e/api/runs", "/static/..%2frendering.py"):
        assert server.ask(None, "GET", address).status_code in (401, 404)
    assert server.ask(None, "POST", "/login", content="key=" + "x" * 20_000).status_code == 413


def test_a_seeded_fuzzer_finds_no_500(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-method = "GET"\ninclude-path-regex = "/runs/"\n'
        'parameters = { "path.name" = "job" }\n'
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {server.admin}", "--seed", "11"]
    command += ["--checks", "not_a_server_error", "--phases", "coverage,fuzzing", "--no-color"]
    command += ["--max-examples", "12", "--generation-database", "none", "--max-redirects", "0"]
    command += ["--suppress-health-check", "all", "--warnings", "off", "--no-shrink"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    paths = server.ask(None, "GET", "/openapi.json").json()["paths"]
    assert f"Tested: {sum(map(len, paths.values()))}\n" in done.stdout
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 1000


@pytest.mark.parametrize(
    "name", ["%2e%2e", "..%2f..%2fruns", "%00", "%ed%a0%80", "x" * 5000, "界" * 99], ids=len
)
def test_no_route_takes_a_name_for_a_path(server, name):
    for method, path in route_table(server):
        if "{name" in path:
            answer = server.ask(server.admin, method, filled(path, name), json={})
            assert answer.status_code in (400, 404, 422), (method, path, answer.text)


def test_a_body_names_no_path_either(server, tmp_path):
    shutil.copytree(STORED / "runs/job", outside := tmp_path / "outside")
    bodies = {
        "/api/chat": [{"model": str(outside), "messages": []}, {"model": "../outside"}],
        "/api/deployments": [{"run": str(outside)}, {"run": "job/../../outside"}],
        "/api/comparisons": [
            {"references": ["job", one]} for one in (str(outside), ["../outside"])
        ],
        "/api/jobs": [{"kind": kind, "run": str(outside)} for kind in ("resume", "export")],
    }
    for path, tries in bodies.items():
        for body in tries:
            assert server.ask(server.admin, "POST", path, json=body).status_code == 404, body
    assert order(server, server.admin, name="../outside").status_code == 400


def test_members_change_only_their_own_runs(server):
    ada, bob, ada_again = map(server.new_key, ("ada", "bob", "ada"))
    job = order(server, ada).json()["id"]
    changes = [
        ("POST", "/api/runs/{}/cancel", {}),
        ("DELETE", "/api/runs/{}", None),
    ]
    for name in ("mine", "job"):  # Ada's, and nobody's
        for method, path, body in changes:
            assert server.ask(bob, method, path.format(name), json=body).status_code == 403
        assert server.ask(bob, "POST", f"/runs/{name}/cancel").status_code == 403
        resuming = {"kind": "resume", "run": name}
        assert server.ask(bob, "POST", "/api/jobs", json=resuming).status_code == 403
        assert "--name" in order(server, bob, name).json()["error"]["message"]
    assert server.ask(bob, "POST", "/api/deployments", json={"run": "job"}).status_code == 403
    scoring = {"kind": "eval", "run": "job", "project": server.upload(bob, {"p/e": ""}, "p/e")}
    starting = {"run": None, "overrides": {"train.init_from_adapter": "job/step-4"}}
    for way in ({}, {"run": None, "model": "job"}, starting):
        testing = scoring | way | {"split": "test"}
        assert server.ask(bob, "POST", "/api/jobs", json=testing).status_code == 403
    assert server.ask(bob, "POST", "/api/jobs", json=scoring).is_success
    for method, path in (("GET", ""), ("POST", "/cancel"), ("DELETE", "/export")):
        assert server.ask(bob, method, f"/api/jobs/{job}{path}").status_code == 403
    assert server.ask(bob, "GET", "/api/runs/mine").json()["owner"] == "ada"

    cancelled = server.ask(ada_again, "POST", "/api/runs/mine/cancel", json={})
    assert cancelled.json()["state"] == "cancelled"
    server.ask(server.admin, "POST", "/api/jobs", json={"kind": "resume", "run": "mine"})
    assert server.ask(ada, "POST", "/api/runs/mine/cancel", json={}).json()["owner"] == "ada"
    assert server.ask(server.admin, "DELETE", "/api/runs/mine").is_success
    assert server.ask(server.admin, "DELETE", "/api/runs/job").is_success
    assert server.ask(bob, "GET", "/api/runs").json() == []


def test_keys_and_sessions_are_stored_only_as_hashes(server):
    key = server.new_key("ada")
    session = server.ask(None, "POST", "/login", data={"key": key}).cookies["burnish_session"]
    stored = b"".join(path.read_bytes() for path in server.team.settings.data.glob("*.sqlite*"))
    assert hashlib.sha256(key.encode()).hexdigest().encode() in stored
    assert not any(secret[-20:].encode() in stored for secret in (key, session, server.admin))
    assert [one["key"] for one in server.ask(server.admin, "GET", "/api/keys").json()] == [None] * 2


def test_the_last_admins_key_cannot_be_revoked(server):
    (own,) = server.team.keys.listed()
    assert server.ask(server.admin, "DELETE", f"/api/keys/{own.id}").status_code == 409
    other = server.new_key("ada", "admin")
    assert server.ask(other, "DELETE", f"/api/keys/{own.id}").json()["revoked"]
    assert server.ask(server.admin, "GET", "/api/me").status_code == 401


def test_a_session_works_only_on_pages_and_from_them(server):
    for wanted, given in {
        "/runs/job?a=b": "/runs/job?a=b",
        "//x.test": "/",
        "/\\x.test": "/",
    }.items():
        answer = server.ask(None, "POST", "/login", data={"key": server.admin, "next": wanted})
        assert answer.headers["location"] == given
    assert "HttpOnly" in answer.headers["set-cookie"]
    cookie = {"Cookie": f"burnish_session={answer.cookies['burnish_session']}"}
    assert server.ask(None, "GET", "/runs/job", headers=cookie).is_success
    assert server.ask(None, "GET", "/api/runs", headers=cookie).status_code == 401
    foreign = cookie | {"Origin": "http://127.0.0.1:1"}
    for path in ("/runs/job/cancel", "/logout", "/login"):
        assert server.ask(None, "POST", path, headers=foreign).status_code == 403
    server.ask(None, "POST", "/logout", headers=cookie)
    assert server.ask(None, "GET", "/runs/job", headers=cookie).status_code == 401
    again = server.ask(None, "POST", "/logout", headers=cookie | {"Accept": "text/html"})
    assert 'name="next" value="/"' in again.text
    assert "Nothing was changed" in again.text


@pytest.mark.skipif(not find_chromium(), reason=NO_CHROMIUM)
def test_a_member_logs_in_with_a_browser_and_cancels_a_queued_run(server):
    order(server, key := server.new_key("ada"))
    with chromium() as browser, opened(browser, f"{server.url}/runs/mine") as visit:
        page = visit.page
        for typed in ("wrong", key):
            page.get_by_label("Key").fill(typed)
            page.keyboard.press("Enter")
            page.get_by_text(
                "was revoked" if typed == "wrong" else "server's queue"
            ).first.wait_for()
        assert key not in page.content() + str(page.context.cookies())
        page.get_by_role("button", name="Cancel").first.click()
        page.get_by_role("button", name="Stop").click()
        page.get_by_text("cancelled").first.wait_for()
        assert server.ask(key, "GET", "/api/runs/mine").json()["state"] == "cancelled"
        page.goto(f"{server.url}/runs/job")
        page.get_by_role("button", name="Log out").click()
        page.get_by_label("Key").wait_for()
        assert not visit.requests


@pytest.mark.parametrize(
    "paths",
    [
        *(["../x"], ["/etc/x"], ["a/../../x"], ["a//b"], ["."], [""], ["a\0b"], ["x" * 256]),
        *(["a", "a/b"], [".published/ids.json"], ["a/" * 600 + "b"]),
    ],
)
def test_an_upload_cannot_name_a_place_outside_its_folder(server, paths):
    bundle = server.upload(server.admin, dict.fromkeys(paths, "x"))
    for tree in (bundle, {"folders": paths, "files": {"a": bundle["files"][paths[0]]}}):
        pushed = server.ask(
            server.admin, "POST", "/api/environments", json={"name": "e", "bundle": tree}
        )
        assert pushed.status_code == 422
    assert server.ask(server.admin, "GET", "/api/environments").json() == []


def test_uploads_have_limits_and_must_match_their_digests(server):
    large, key = b"x" * (10**6 + 1), server.admin
    address = f"/api/files/{hashlib.sha256(large).hexdigest()}"
    for content in (large, iter([large[:-1], b"x"])):  # with its length, and without
        assert server.ask(key, "PUT", address, content=content).status_code == 413
    assert server.ask(key, "PUT", address, content=b"other").status_code == 400
    assert not [*server.team.files.folder.iterdir()]

    many = server.upload(key, {f"copy-{n}": "x" * 400_000 for n in range(3)})
    absent = {"files": {"a": {"sha256": "0" * 64}}}
    for bundle, status in ((many, 413), (absent, 409), ({}, 400)):
        push = {"name": "e", "bundle": bundle}
        assert server.ask(key, "POST", "/api/environments", json=push).status_code == status
    endless = iter([b" " * 2**20] * 33)
    assert server.ask(key, "POST", "/api/jobs", content=endless, headers=JSON).status_code == 413


def test_a_refusal_does_not_repeat_a_secret(server):
    refusal = order(server, server.admin, secrets={"TOKEN": "hunter2\0"})
    assert refusal.status_code == 422
    assert "hunter2" not in refusal.text
    assert "PATH" in order(server, server.admin, secrets={"PATH": "/x"}).json()["error"]["message"]


def test_an_evaluations_settings_may_be_any_json_without_a_500(server):
    project = json.dumps(server.upload(server.admin, {"p/e": ""}, "p/e"))
    for settings in (
        r'{"a": {"\ud800": 1}}',
        f'{{"a": {"[" * 400}{"]" * 400}}}',
        f'{{"{"a." * 1500}": 1}}',
    ):
        body = f'{{"kind": "eval", "project": {project}, "overrides": {settings}}}'
        assert (
            server.ask(server.admin, "POST", "/api/jobs", content=body, headers=JSON).status_code
            == 400
        )
