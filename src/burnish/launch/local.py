"""Runs a supervisor and its workers on this machine."""

import os
import socket
import subprocess
import threading
from contextlib import suppress

from burnish.launch.child import send, spawn
from burnish.runs.folder import RunFolder
from burnish.runs.locks import Lock


class LocalLauncher:
    def __init__(self) -> None:
        self._channel: socket.socket | None = None

    def warm_up(self) -> None:
        """Its worker imports torch while the caller is still checking the job."""
        if self._channel is None:
            nothing = subprocess.DEVNULL
            streams = {"stdin": nothing, "stdout": nothing, "stderr": nothing}
            supervisor, self._channel = spawn(
                "burnish.launch.supervisor", start_new_session=True, **streams
            )
            threading.Thread(target=supervisor.wait, daemon=True).start()  # leaves no zombie

    def start(self, run: RunFolder, claim: Lock, detach: bool) -> None:
        self.warm_up()
        assert self._channel
        orders = {"run": os.fspath(run.path.absolute()), "detach": detach}
        with suppress(ConnectionError):  # the run is then unclaimed, and so known to be lost
            send(self._channel, orders, [claim.fileno()])

    def close(self) -> None:
        if self._channel:
            self._channel.close()
