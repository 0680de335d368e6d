"""The supervisor's handle on one worker and everything that it has started."""

import os
import select
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from burnish.errors import RunError
from burnish.launch.child import receive, send, spawn
from burnish.redaction import redact
from burnish.runs.attempts import Ending
from burnish.runs.folder import RunFolder

_DUMP_SECONDS, _EXIT_SECONDS = 0.5, 30
_OOM_COUNTERS = (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat"))


class WorkerProcess:
    def __init__(self) -> None:
        self._early_output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `end`)
        streams = {
            "stdin": subprocess.PIPE,
            "stdout": self._early_output,
            "stderr": subprocess.STDOUT,
        }
        self._process, self._channel = spawn(
            "burnish.launch.worker_program", process_group=0, **streams
        )
        self._oom_kills = _oom_kills()

    def begin(self, run: RunFolder, attempt: int) -> None:
        with suppress(ConnectionError):  # `wait` finds out why
            send(self._channel, {"run": os.fspath(run.path), "attempt": attempt})

    def wait(self, seconds: float) -> Ending | None:
        """None while it is still going."""
        oom_kills = _oom_kills()
        if not select.select([self._channel], [], [], seconds)[0]:
            self._oom_kills = oom_kills
            return None
        report, _ = receive(self._channel)
        return Ending.restored(report) if report else self._death()

    def ask_to_stop(self) -> None:
        self._process.send_signal(signal.SIGTERM)
        self._process.send_signal(signal.SIGCONT)

    def record_stacks(self) -> None:
        """One that was stopped is woken well before it is asked.

        Or else any of its threads may take the signal, and read the main one's stack as it moves.
        """
        for number in (signal.SIGCONT, signal.SIGUSR1):
            self._process.send_signal(number)
            time.sleep(_DUMP_SECONDS)

    def end(self) -> None:
        """Its whole group, and descendants that have left the group."""
        descendants = []
        with suppress(psutil.Error):
            if self._process.returncode is None:
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of zombies
            os.killpg(self._process.pid, signal.SIGKILL)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver, it keeps its lock
            self._process.wait(_EXIT_SECONDS)
        for resource in (self._channel, self._early_output, self._process.stdin):
            if resource:
                resource.close()

    def _death(self) -> Ending:
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            status = -signal.SIGKILL
        if status in (-signal.SIGTERM, -signal.SIGINT):
            return Ending("cancelled")
        if status == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            return Ending.out_of_memory()
        how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        self._early_output.seek(0)
        detail = redact(self._early_output.read().decode(errors="replace"))[-4000:]
        mend = "Resume the run. If it happens again, read its log and its attempts/ folder."
        return Ending("crashed", RunError(f"The worker died ({how}).", mend=mend, detail=detail))


def _oom_kills() -> int:
    """How many processes Linux has killed for memory. Nothing else tells that from `kill -9`."""
    for counters in _OOM_COUNTERS:
        with suppress(OSError, KeyError, ValueError):
            return int(dict(map(str.split, counters.read_text().splitlines()))["oom_kill"])
    return 0
