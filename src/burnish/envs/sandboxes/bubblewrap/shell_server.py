"""The bash that lives in a sandbox and starts its commands, at a fraction of a bubblewrap's cost.

It has only their rights, so they can kill or disturb it. Nothing rests on it: the host ends every
process before it trusts one, this among them, and then starts another.
"""

import os
import secrets
import shlex
import signal
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from burnish.envs.sandboxes.processes import Lines, Program, Strays, end, listening
from burnish.envs.sandboxes.protocol import KILLED
from burnish.envs.sandboxes.shell import Execution

ORDERS = "/run/orders"  # where the host puts each command, and which is read-only within
OWN_PROCESSES = 2  # itself and its bubblewrap

# With -m, each command has its own process group, so that `kill 0` reaches no other.
SCRIPT = f"""
set -m
while read -r name; do
  (echo "$name begun"; . {ORDERS}/"$name")
  echo "$name $?"
done
"""


class ShellServer:
    def __init__(self, program: Program, orders: Path) -> None:
        """`program` runs `SCRIPT`, and `orders` is the host's way to `ORDERS`."""
        self._process, self._orders = program.spawn(subprocess.PIPE, subprocess.PIPE), orders
        self._lines = Lines(self._process)
        self.complaint = ""  # why a command did not begin
        self.is_usable = True

    async def execute(
        self, execution: Execution, workdir: str, variables: Mapping[str, str], strays: Strays
    ) -> int | None:
        """None if it did not begin."""
        name, self.is_usable = secrets.token_hex(8), False
        with ExitStack() as stack:
            self._write(name, _order(name, execution, workdir, variables), stack)
            self._write(f"{name}.in", execution.stdin, stack)
            os.mkfifo(pipe := self._orders / f"{name}.out")
            stack.callback(_remove, pipe)
            pipe.chmod(0o622)
            heard = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
            stack.enter_context(listening(heard, execution.hear, strays.keep))
            return await self._status_of(name)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def wake(self) -> None:
        """nsenter stops when its child does, and then does not notice that it was killed."""
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self.is_usable = False
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        self._process.stdout.close()

    async def wait(self) -> None:
        await end(self._process, lambda _: self.wake())

    async def _status_of(self, name: str) -> int | None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # its output says why
            os.write(self._process.stdin.fileno(), f"{name}\n".encode())
        if (line := await self._lines.next()) != f"{name} begun":
            self.complaint = line or ""
            return None
        while (line := await self._lines.next()) is not None:
            if (status := line.rpartition(f"{name} ")[2]) != line and status.isdecimal():
                self.is_usable = True
                return int(status[:3])
        return KILLED

    def _write(self, name: str, data: bytes, stack: ExitStack) -> None:
        stack.callback(_remove, path := self._orders / name)
        path.write_bytes(data)
        path.chmod(0o644)


def _order(name: str, execution: Execution, workdir: str, variables: Mapping[str, str]) -> bytes:
    exports = shlex.join(f"{key}={value}" for key, value in variables.items())
    return os.fsencode(
        f"exec <{ORDERS}/{name}.in >{ORDERS}/{name}.out 2>&1\n"
        f"cd {shlex.quote(workdir)} 2>/dev/null; unset OLDPWD; export {exports}\n"
        f"exec /bin/bash --norc -c -- {shlex.quote(execution.script)} bash\n"
    )


def _remove(path: Path) -> None:
    with suppress(OSError):  # it has gone with its sandbox
        path.unlink()
