"""A real `burnish ui`, and a real Chromium that notes whatever its pages do."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

from browser import Visit

from burnish.runs.folder import RunFolder


@contextmanager
def ui(runs_folder, **variables):
    """Yields its URL, which has no slash at the end."""
    environment = os.environ | {"BURNISH_RUNS": str(runs_folder)} | variables
    command = [sys.executable, "-m", "burnish", "ui", "--port=0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert "http://" in line, "the dashboard did not start"
            yield line.split()[-1]
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()


@contextmanager
def going(path):
    """Holds a stored run's locks, as its supervisor and its worker would."""
    run = RunFolder(path)
    with run.claim(), run.claim_work():
        run.record("started", state="running", attempt=1)
        yield run


@contextmanager
def opened(browser, url, width=1440, height=900, own_clock=False, **options):
    """The visit's `requests` are those for other origins. An `own_clock` stands until wound on."""
    with browser.new_context(viewport={"width": width, "height": height}, **options) as context:
        visit = Visit(page := context.new_page())
        visit.watch(lambda asked: urlsplit(asked)[:2] != urlsplit(url)[:2])
        if own_clock:
            page.clock.install(time=0)
            page.clock.pause_at(3600)
        page.goto(url)
        yield visit
