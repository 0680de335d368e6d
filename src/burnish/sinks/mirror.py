"""The training worker's side of the sinks. It runs none of their code, and waits a bounded time."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Thread
from typing import IO

from burnish.config.schema import Config
from burnish.redaction import redact, secrets
from burnish.runs.folder import RunFolder
from burnish.sinks.processes import SUCCEEDED, TITLES, start

# The sinks have both after a success. After anything else they have only the grace.
FLUSH_SECONDS, GRACE_SECONDS = 17.0, 3.0
_KEEPER_SLACK_SECONDS = 2.0


@contextmanager
def mirroring(run: RunFolder, config: Config, say: Callable[[str], None]) -> Iterator[None]:
    """Mirrors the metrics and scores of one attempt, and those that earlier ones did not send."""
    keeper = _start_keeper(run, config, say)
    if keeper is None:
        yield
        return
    assert keeper.stdin
    listener = Thread(target=_listen, args=(keeper.stdout, say), daemon=True)
    listener.start()
    try:
        yield
        with suppress(OSError):  # every sink may have given up already
            keeper.stdin.write(SUCCEEDED)
        listener.join(FLUSH_SECONDS)
    finally:
        keeper.stdin.close()
        listener.join(GRACE_SECONDS + _KEEPER_SLACK_SECONDS)
        with suppress(OSError):
            os.killpg(keeper.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            keeper.wait(_KEEPER_SLACK_SECONDS)


def _start_keeper(
    run: RunFolder, config: Config, say: Callable[[str], None]
) -> "subprocess.Popen[bytes] | None":
    sinks = {name: section.model_dump() for name in TITLES if (section := getattr(config, name))}
    if not sinks:
        return None
    orders = {
        "sinks": sinks,
        "path": str(run.path.absolute()),
        "secret_names": list(secrets().values()),
        "grace_seconds": GRACE_SECONDS,
    }
    try:
        # In a session of its own, it outlives Ctrl-C for long enough to mark the run as failed.
        return start("keeper", orders, stdout=subprocess.PIPE, start_new_session=True)
    except OSError as error:
        say(f"warning: {' and '.join(map(TITLES.__getitem__, sinks))} could not start: {error}")
        return None


def _listen(pipe: IO[bytes], say: Callable[[str], None]) -> None:
    with pipe:
        for line in pipe:
            with suppress(OSError):  # a full disk is for training to report
                say(redact(line.decode(errors="replace").rstrip()))
