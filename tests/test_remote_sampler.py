"""Training from a real `burnish serve`, through relays that fail in the ways that servers do."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import psutil
import pytest
from test_overlap import ONE_PASS, check_each_task_is_trained_once, check_tokens_carry_their_version
from test_train import train, weights
from tiny import save_model

import burnish
from burnish.model.source import ModelSource
from burnish.sampler.remote import fleet, replica
from burnish.sampler.remote.places import Address
from burnish.training import loop, worker

KEY = "a-key-for-the-sampler"
HASHED = "__import__('zlib').crc32(reply.encode()) / 2**32"
SHORT = "max_steps = 2\nprompts_per_step = 2\ngroup_size = 4"


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    options = ["--port=0", "--set=compute.dtype=float32"]
    options += [f"--adapters={tmp_path_factory.getbasetemp()}", str(model_folder())]
    with subprocess.Popen(
        [sys.executable, "-m", "burnish", "serve", *options],
        env=os.environ | {"BURNISH_API_KEY": KEY, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        found = filter(None, (re.search(r"http://\S+/v1", line) for line in process.stdout))
        headers = {"Authorization": f"Bearer {KEY}"}
        try:
            with httpx2.Client(base_url=next(found)[0], headers=headers, timeout=120) as client:
                yield client
        finally:
            process.kill()


class Relay(ThreadingHTTPServer):
    """`meddle(route, body)` may change a request, or answer it with (status, JSON)."""

    request_queue_size = 256

    def __init__(self, server, meddle=lambda route, body: None):
        super().__init__(("127.0.0.1", 0), Relaying)
        self.behind, self.meddle, self.seen = server, meddle, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def bodies(self, wanted):
        return [body for route, body in self.seen if route == wanted]

    def handle_error(self, *_):
        """A client that has given up, or a `meddle` that hangs up on it."""


class Relaying(BaseHTTPRequestHandler):
    def do_POST(self):
        route = self.path.removeprefix("/v1/")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        answer = self.server.meddle(route, body)
        if not answer:
            self.server.seen.append((route, body))
            key = {"Authorization": self.headers["Authorization"] or ""}
            response = self.server.behind.request(self.command, route, json=body, headers=key)
        content = json.dumps(answer[1]).encode() if answer else response.content
        self.send_response(answer[0] if answer else response.status_code)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def relay(server, project, monkeypatch):
    monkeypatch.setenv("BURNISH_SAMPLER_KEY", KEY)
    monkeypatch.setattr(fleet, "RETRY_SECONDS", 0.02)
    project.reward(HASHED)
    made = []
    yield lambda *meddle: made.append(Relay(server, *meddle)) or made[-1]
    for one in made:
        one.shutdown()
        one.server_close()


def configure(project, *relays, train=SHORT, sampler=None):
    sampler = sampler or f"url = {json.dumps([one.url for one in relays])}"
    rest = f'[eval]\nmax_examples = 0\n[compute]\ndtype = "float32"\n[sampler]\n{sampler}'
    project.configure("grpo", train, rest=rest)


def log(project):
    return (project.run / "log.txt").read_text()


def held_by(server):
    return {model["id"] for model in server.get("models").json()["data"]}


def after_step(monkeypatch, step, *acts):
    """Any further acts follow the next steps."""

    def check(history, *_):
        if act := dict(enumerate(acts, step)).get(len(history)):
            act()

    monkeypatch.setattr(loop, "check_health", check)


@pytest.mark.parametrize(
    "settings",
    [
        "temperature = 0.7\nmin_completion_tokens = 3",
        "top_k = 20\ntop_p = 0.9",
        'stop_sequences = ["a", "e", "i", "o", "u", "s", "t"]',
    ],
)
def test_1_a_server_trains_the_adapter_that_the_local_sampler_does(project, relay, settings):
    configure(project, relay(), train=f"{SHORT}\n{settings}")
    train(project)
    project.config.write_text(project.config.read_text().partition("[sampler]")[0])
    train(project, "local")
    assert all(line["logprob_mismatch"] < 1e-4 for line in project.lines())
    remote, local = (project.lines("rollouts/step-2.jsonl", run) for run in ("job", "local"))
    for key in ("tokens", "text", "finish_reason", "versions"):
        assert [one["turns"][0][key] for one in remote] == [one["turns"][0][key] for one in local]
    for name, weight in weights(project).items():
        assert weight == pytest.approx(weights(project, "local")[name], abs=1e-4)


def test_a_stop_sequence_in_the_reasoning_does_not_end_a_reply(project, relay):
    configure(project, one := relay(), train=f'{SHORT}\nstop_sequences = ["a", "e", "i", "o"]')
    project.reward("__import__('random').random()")
    train(project, thinking=True)
    turns = [one["turns"][0] for one in project.lines("rollouts/step-1.jsonl")]
    assert any(body["max_tokens"] < 6 for body in one.bodies("completions"))
    assert {len(turn["tokens"]) for turn in turns if turn["finish_reason"] == "length"} == {6}
    assert all(line["logprob_mismatch"] < 1e-4 for line in project.lines())


def test_replicas_share_the_groups_and_keep_no_version(project, relay, server):
    finished = []

    def look(route, body):
        if route == "load_lora_adapter":
            finished.append(Path(body["lora_path"], "FINISHED").exists())

    relays = relay(look), relay(look)
    configure(project, *relays, train=f"{ONE_PASS}\nmax_off_policy_steps = 2\nsave_every = 1")
    train(project)
    check_each_task_is_trained_once(project)
    check_tokens_carry_their_version(project, max_lag=2)
    homes = defaultdict(set)
    for one in relays:
        for body in one.bodies("completions")[8:]:  # after the probe's
            homes[tuple(body["prompt"])].add(one)
        names = [body["lora_name"] for body in one.bodies("load_lora_adapter")]
        assert len(set(names)) == len(names) > 2
        assert {body["lora_name"] for body in one.bodies("unload_lora_adapter")} >= set(names)
        assert not held_by(server) & set(names)
    assert {frozenset(home) for home in homes.values()} == {frozenset([one]) for one in relays}
    assert all(finished)
    assert not (project.run / "published").exists()
    assert not any(KEY.encode() in path.read_bytes() for path in project.run.glob("*.*"))


@pytest.mark.parametrize("failure", ["hangs up", "hangs", "answers 503"])
def test_a_replica_that_fails_is_left_out(project, relay, monkeypatch, failure):
    broken, released = threading.Event(), threading.Event()
    spared = ["models"] * (failure == "hangs")  # that check may have begun with the usual patience

    def fail(route, body):
        if broken.is_set() and route in spared:
            return spared.clear()
        if broken.is_set() and failure == "answers 503":
            return 503, {}
        if broken.is_set():
            released.wait(120 if failure == "hangs" else 0)
            raise ConnectionError
        return None

    def break_it():
        monkeypatch.setattr(replica, "SILENCE_SECONDS", 1.5)
        broken.set()

    monkeypatch.setattr(fleet, "CHECK_SECONDS", 0.1)
    after_step(monkeypatch, 1, break_it, released.set)
    configure(project, failing := relay(fail), relay())
    train(project)
    assert re.search(f"warning: The sampler at {failing.url} .* Going on without it", log(project))
    assert [(line["episodes"], line["unscored"]) for line in project.lines()] == [(8, 0)] * 2


def test_a_busy_or_forgetful_server_is_asked_again(project, relay, server, monkeypatch):
    troubles = []

    def meddle(route, body):
        trouble = troubles.pop() if troubles and route == "completions" else None
        if trouble == "forgets":
            server.post("unload_lora_adapter", json={"lora_name": body["model"]})
        return (trouble, {}) if isinstance(trouble, int) else None

    after_step(monkeypatch, 1, lambda: troubles.extend([429, 500, "forgets"]))
    configure(project, relay(meddle))
    assert train(project).steps == 2
    assert not troubles
    assert "warning: The sampler" not in log(project)


def test_a_long_outage_saves_the_run_which_resumes_on_another_server(project, relay, monkeypatch):
    broken = threading.Event()
    monkeypatch.setattr(fleet, "OUTAGE_SECONDS", 0.2)
    after_step(monkeypatch, 1, broken.set)
    configure(project, relay(lambda *_: (502, {}) if broken.is_set() else None))
    with pytest.raises(burnish.RunError, match=r"No sampler has answered .* HTTP 502"):
        train(project)
    configure(project, relay())
    assert train(project).steps == 2
    assert "Resuming after step 1" in log(project)


def test_a_request_that_always_fails_is_given_up(project, relay, monkeypatch):
    broken = threading.Event()
    after_step(monkeypatch, 1, broken.set)
    failing = relay(lambda route, _: broken.is_set() and route == "completions" and (500, {}))
    configure(project, failing)
    with pytest.raises(burnish.RunError, match="A request failed 8 times"):
        train(project)


def test_published_versions_go_when_training_ends_and_never_through_a_link(
    project, relay, monkeypatch
):
    def fail(*_):
        raise burnish.RunError("Stopped.")

    published, left = project.run / "published", []
    monkeypatch.setattr(worker, "save_adapter", lambda *_: fail(left.append(published.exists())))
    configure(project, relay())
    with pytest.raises(burnish.RunError, match="Stopped"):
        train(project)
    assert left == [False]
    project.write("runs/job/published/step-2-killed/FINISHED", "")
    with pytest.raises(burnish.RunError, match="Stopped"):
        train(project)
    assert left == [False, False]
    users = project.write("elsewhere/step-1/notes.txt", "")
    published.symlink_to(project.folder / "elsewhere")
    with pytest.raises(burnish.RunError, match="is a link"):
        train(project, train__max_steps=3)
    assert users.exists()


@pytest.fixture
def version(project, tiny):
    """A published folder, and a request for its adapter."""
    (folder := project.folder / "step-1").mkdir()
    tiny.adapter().save(folder, ModelSource.find(str(project.model), None))
    return {"model": folder.name, "prompt": [5], "max_tokens": 1}, folder


def with_replica(relay, act):
    async def connected():
        one = replica.Replica(Address(relay.url, KEY))
        try:
            await one.connect()
            await act(one)
        finally:
            await one.close()

    asyncio.run(connected())


def test_a_replica_that_comes_back_unloads_what_it_missed(relay, server, version):
    away = threading.Event()

    async def act(one):
        await one.complete(*version)
        away.set()
        await one.unload("step-1")
        assert "step-1" in held_by(server)
        away.clear()
        await one.connect()

    with_replica(relay(lambda *_: away.is_set() and (503, {})), act)
    assert "step-1" not in held_by(server)


def test_an_unloading_waits_for_the_loading_of_a_cancelled_request(relay, server, version):
    loading, overtaken = threading.Event(), threading.Event()

    def meddle(route, body):
        if route == "load_lora_adapter":
            loading.set()
            overtaken.wait(0.3)

    async def act(one):
        asking = asyncio.create_task(one.complete(*version))
        await asyncio.to_thread(loading.wait)
        asking.cancel()
        await one.unload("step-1")
        overtaken.set()

    with_replica(slow := relay(meddle), act)
    assert [route for route, _ in slow.seen[1:]] == ["load_lora_adapter", "unload_lora_adapter"]
    assert "step-1" not in held_by(server)


def test_one_missed_check_is_no_outage(relay):
    misses = [(408, {})]
    with_replica(relay(lambda *_: misses and misses.pop()), replica.Replica.check)
    assert not misses


def test_a_replica_that_comes_back_with_other_weights_is_not_taken(relay):
    card = {"id": "served", "root": "models/tiny"}

    async def act(one):
        card["root"] = "models/tiny-AWQ"
        await one.connect()

    with pytest.raises(replica.Unavailable, match="another model, whose root is models/tiny-AWQ"):
        with_replica(relay(lambda *_: (200, {"data": [card]})), act)


def on(wanted, change):
    return lambda route, body: change(body) if route == wanted else None


def without_the_adapter(model):
    return on("completions", lambda body: body.update(model=str(model)))


FAULTS = {
    "differ from the learner's.*processed_logprobs": (
        on("completions", lambda body: body.update(temperature=1.0)),
        "temperature = 0.3",
    ),
    "differ from the learner's.*must serve": (
        on("completions", lambda body: body.update(temperature=0.2)),
        "",
    ),
    "cannot report which tokens": (
        on("completions", lambda body: body.update(vllm_xargs=None)),
        "top_p = 0.8",
    ),
    "did not return the id": (on("completions", lambda body: body.update(logprobs=None)), ""),
    "did not load an adapter.*rank 16.*--max-lora-rank": (
        on("load_lora_adapter", lambda body: (500, "rank 16 is too high")),
        "",
    ),
    "did not load an adapter.*--adapters": (
        on("load_lora_adapter", lambda body: body.update(lora_path="/already")),
        "",
    ),
    "lists no model.*/v1": (on("models", lambda body: (404, "Not found")), ""),
    "max_context_tokens = 64": (
        on("models", lambda body: (200, {"data": [{"id": "m", "max_model_len": 64}]})),
        "",
    ),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_the_probe_stops_a_run_with_the_reason(project, relay, reason):
    meddle, settings = FAULTS[reason]
    configure(project, relay(meddle), train=f"{SHORT}\n{settings}")
    with pytest.raises(burnish.RunError, match=f"(?s){reason}"):
        train(project)
    assert not project.lines()


def test_the_probe_finds_a_server_that_ignores_adapters(project, relay):
    configure(project, relay(), relay(without_the_adapter(project.model)))
    with pytest.raises(burnish.RunError, match="It ignores the adapter"):
        train(project)


def test_a_quantised_server_has_a_wider_tolerance_and_any_can_be_set(project, relay):
    def serving(root):
        def meddle(route, body):
            if route == "completions":
                body["temperature"] = 0.8
            return route == "models" and (200, {"data": [{"id": "m", "root": root}]})

        return relay(meddle)

    configure(project, serving("models/tiny"))
    with pytest.raises(burnish.RunError, match=r"the tolerance is 0\.05"):
        train(project)
    assert train(project, "raised", sampler__max_mismatch=0.3).steps == 2
    configure(project, serving("models/tiny-AWQ"))
    assert train(project, "quantised").steps == 2


def test_a_wrong_key_or_address_is_named(project, relay, monkeypatch):
    gone = relay(lambda *_: 1 / 0)
    configure(project, gone)
    with pytest.raises(burnish.RunError, match=f"{gone.url} cannot be reached"):
        train(project)
    configure(project, gone, relay())
    train(project)
    assert "It is left out" in log(project)
    monkeypatch.setenv("BURNISH_SAMPLER_KEY", "another-long-key")
    with pytest.raises(burnish.RunError, match=r"(?s)refused the key.*BURNISH_SAMPLER_KEY"):
        train(project, "other")


@pytest.mark.parametrize(
    ("sampler", "settings", "reason"),
    [
        ("max_mismatch = 0.1", "", "either url or devices"),
        ('url = "http://127.0.0.1:1/v1"\ndevices = ["cpu"]', "", "either url or devices"),
        ('url = "http://me:secret@127.0.0.1:1/v1"', "", "not a plain URL"),
        ('url = ["localhost:8000"]', "", "not a plain URL"),
        ('devices = ["cuda"]', "", "(?s)sampler.devices cannot.*'cuda:N'"),
        ('device = "cpu"', "", "Did you mean 'devices'"),
        ("url = 8000", "", "HOST:8000"),
        ('api_key = "secret"', "", "BURNISH_SAMPLER_KEY"),
        ('devices = ["cuda:1", "cuda:1"]', "", "named twice"),
        ('devices = "cpu"', 'structured_outputs = { choice = ["a", "b"] }', "cannot report"),
    ],
)
def test_settings_that_cannot_act_are_refused(project, sampler, settings, reason):
    configure(project, train=settings, sampler=sampler)
    with pytest.raises(burnish.InputError, match=reason) as refusal:
        train(project)
    assert "secret" not in str(refusal.value)
    assert not project.run.exists()


def own_servers():
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "serve" in child.cmdline() and "--set=compute.device=cpu" in child.cmdline():
                yield child


def test_a_run_starts_its_own_server_and_replaces_it_when_it_is_killed(project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    project.reward(HASHED)
    # No server could hold this model's whole context.
    project.model = save_model(project.folder / "model", max_position_embeddings=2**31)
    after_step(monkeypatch, 3, lambda: next(own_servers()).kill())
    settings = f"{ONE_PASS}\nmax_off_policy_steps = 2\nsave_every = 1\nmax_context_tokens = 200"
    configure(project, train=settings, sampler='devices = ["cpu"]')
    train(project)
    assert re.search(r"Waiting for it\.(.|\n)*is back", log(project))
    check_each_task_is_trained_once(project)
    check_tokens_carry_their_version(project, max_lag=2)
    assert not list(own_servers())
