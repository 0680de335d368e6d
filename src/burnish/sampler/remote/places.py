"""Where servers are: at a given address, or in a process that the run starts and keeps going."""

import asyncio
import json
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import BurnishError, RunError
from burnish.redaction import redact

_READY = re.compile(r"http://127\.0\.0\.1:\d+/v1")
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "from burnish.cli.main import main; main()"
)
# Standard input closes when this process ends, however it does.
_GUARDIAN = 'read _; kill -s KILL "$1"'
_POLL_SECONDS = 0.1


@dataclass
class Address:
    url: str
    key: str
    is_local: bool = False

    async def find(self) -> str:
        return self.url


def _no_sampler(output: str) -> BurnishError:
    return RunError(
        "The run's own sampler did not start.",
        key="sampler.devices",
        mend="Its reason is below. Once that is mended, the same command goes on.",
        detail=output,
    )


class OwnServer:
    """A `burnish serve` on loopback, with a key that only this process has."""

    is_local = True

    def __init__(
        self,
        arguments: Sequence[str],
        log: Path,
        variables: Mapping[str, str] = os.environ,
        explain: Callable[[str], Exception] = _no_sampler,
    ) -> None:
        """`explain` is given the output of a server that did not start."""
        self._arguments, self._log = arguments, log
        self._variables, self._explain = variables, explain
        self._running = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self.key = secrets.token_urlsafe()

    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def find(self) -> str:
        """Replaces the process, which may only hang."""
        self.stop()
        with self._log.open("ab") as log:
            start, self._process = log.tell(), self._start(log.fileno())
        while not (ready := _READY.search(self._said_since(start))):
            if not self.is_alive():
                raise self._explain(redact(self._said_since(start))[-4000:])
            await asyncio.sleep(_POLL_SECONDS)
        return ready[0]

    def stop(self) -> None:
        self._running.close()

    def _start(self, log: int) -> "subprocess.Popen[bytes]":
        paths = json.dumps([str(Path(path).absolute()) for path in sys.path])
        command = [sys.executable, "-u", "-P", "-c", _BOOT, paths, "serve", "--port", "0"]
        server = subprocess.Popen(
            [*command, *self._arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**self._variables, "BURNISH_API_KEY": self.key},
        )
        self._running.enter_context(server)
        self._running.callback(server.kill)
        guarding = ["/bin/sh", "-c", _GUARDIAN, "guardian", str(server.pid)]
        guardian = subprocess.Popen(guarding, stdin=subprocess.PIPE, stdout=log, stderr=log)
        self._running.enter_context(guardian)
        self._running.callback(guardian.kill)
        return server

    def _said_since(self, start: int) -> str:
        return self._log.read_bytes()[start:].decode(errors="replace")
