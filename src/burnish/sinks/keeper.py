"""The program that watches the followers. It loads no sink, so it can end one that hangs."""

import os
import signal
import time
from contextlib import suppress
from typing import Any

from burnish.sinks.processes import TITLES, exit_with_descendants, start, tell

_POLL_SECONDS = 0.1
_STDIN, _STDOUT = 0, 1


def main(sinks: dict[str, Any], path: str, secret_names: list[str], grace_seconds: float) -> None:
    shared = {"path": path, "secret_names": secret_names}
    followers = {
        name: start("follower", shared | {"name": name, "settings": settings})
        for name, settings in sinks.items()
    }
    os.set_blocking(_STDIN, False)
    deadline = float("inf")
    while followers and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        with suppress(BlockingIOError):
            ending = os.read(_STDIN, 1)
            if not ending:
                deadline = min(deadline, time.monotonic() + grace_seconds)
            for follower in followers.values():
                assert follower.stdin
                with suppress(OSError, ValueError), follower.stdin:  # gone, or told already
                    follower.stdin.write(ending)
        for name, follower in list(followers.items()):
            if follower.poll() is not None:
                del followers[name]
            if status := follower.returncode:
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                tell(_STDOUT, f"warning: {TITLES[name]} crashed ({how}). Training is unaffected.")
    for name in followers:
        tell(_STDOUT, f"warning: {TITLES[name]} did not finish in time, and may lack some steps.")
    exit_with_descendants()
