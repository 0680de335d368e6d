"""Team servers for tests: one as a real process, and one on a thread that starts no job."""

import hashlib
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
from waiting import eventually

from burnish.server.app import build_app
from burnish.server.jobs import program
from burnish.server.jobs.folder import JobFolder
from burnish.server.jobs.table import JobTable
from burnish.server.settings import Settings
from burnish.server.team import Team
from burnish.serving.address import bound, listen
from burnish.serving.server import http_server


class Reachable:
    url: str

    def ask(self, key, method, path, **options):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        options["headers"] = headers | options.get("headers", {})
        with httpx2.Client(base_url=self.url, trust_env=False, verify=False, timeout=120) as http:
            return http.request(method, path, **options)

    def new_key(self, user, role="member"):
        made = self.ask(self.admin, "POST", "/api/keys", json={"user": user, "role": role})
        return made.json()["key"]

    def upload(self, key, files, entry=None):
        """Gives the bundle."""
        named = {}
        for name, text in files.items():
            named[name] = {"sha256": (digest := hashlib.sha256(text.encode()).hexdigest())}
            assert self.ask(key, "PUT", f"/api/files/{digest}", content=text).is_success
        return {"files": named, "entry": entry}

    def log_in(self, monkeypatch, key):
        """For this process, and the commands that it starts."""
        monkeypatch.setenv("BURNISH_SERVER", self.url)
        monkeypatch.setenv("BURNISH_SERVER_KEY", key)


class ServerProcess(Reachable):
    """`burnish server`, in a folder of its own. Leaving the block stops its jobs too."""

    def __init__(self, folder, *options, **variables):
        self.runs, self.output, self.port = folder / "runs", folder / "server.txt", 0
        self._options = options
        self._variables = os.environ | {"BURNISH_RUNS": str(self.runs)} | variables
        folder.mkdir(exist_ok=True)

    def __enter__(self):
        self.start()
        self.admin = re.search(r"burnish_\w+", self.output.read_text())[0]
        return self

    def __exit__(self, *_):
        jobs = [*(self.runs / ".server/jobs").glob("*")]
        for job in jobs:
            (job / ".stop").touch()
        self.stop(signal.SIGTERM)
        eventually(lambda: not any(JobFolder(job).is_claimed() for job in jobs))

    def start(self, *options):
        command = [sys.executable, "-m", "burnish", "server", "--port", str(self.port)]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [*command, *(options or self._options)],
                stdout=output,
                stderr=output,
                cwd=self.runs.parent,
                env=self._variables,
            )

        def announced():
            assert self.process.poll() is None, self.output.read_text()
            return re.search(r"are at (http://127\.0\.0\.1:(\d+))\n", self.output.read_text())

        self.url, self.port = eventually(announced).groups()

    def stop(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(60)

    def job_process(self, id_):
        """The one that holds the job's lock, which lies in this server's own folder."""
        lock = str(self.runs.resolve() / ".server/jobs" / id_ / ".lock")
        (process,) = (
            one
            for one in psutil.process_iter(["cmdline"])
            if program.__name__ in " ".join(one.info["cmdline"] or ()) and _has_open(one, lock)
        )
        return process

    def kill_job(self, id_):
        process = self.job_process(id_)
        for one in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                one.kill()


def _has_open(process, path):
    with suppress(psutil.Error):
        return any(file.path == path for file in process.open_files())


class PausedServer(Reachable):
    def __init__(self, team, app, url):
        self.team, self.app, self.url = team, app, url
        self.table: JobTable = team.queue.table
        self.admin = team.keys.create("admin", "admin").key
        self.is_paused, self._tick = True, team.queue.scheduler.tick

    def tick(self):
        if not self.is_paused:
            return self._tick()
        for row in self.table.active():  # so that a command that detaches returns
            self.table.update(row, is_checked=True)
        return None


@contextmanager
def paused_server(monkeypatch, runs: Path, **options):
    """Its orders wait for ever, so nothing that a fuzzer writes into one is carried out."""
    monkeypatch.setenv("BURNISH_RUNS", str(runs))
    with Team.opened(Settings.checked(**options)) as team, bound("127.0.0.1", 0, True) as listener:
        server = http_server(app := build_app(team), lifespan="on")
        url = listen(listener).removesuffix("/v1")
        paused = PausedServer(team, app, url)
        team.queue.scheduler.tick = paused.tick
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield paused
        finally:
            server.should_exit = True
            thread.join()
