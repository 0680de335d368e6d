"""Runs a command through an engine's `exec`, and tells what it did from what the engine did.

The command and its variables travel on stdin, where no list of processes shows them. Its output
comes back between two marks, and the second has its status.
"""

import asyncio
import os
import secrets
import shlex
from collections.abc import Iterable, Mapping

from burnish.envs.sandboxes.protocol import KILLED, SandboxError
from burnish.envs.sandboxes.shell import Execution
from burnish.errors import shorten

BASH = ("bash", "--norc", "-p", "-c")  # -p ignores the image's BASH_ENV
LAUNCHER = (*BASH, 'IFS= LC_ALL=C read -rd "" _burnish && eval "$_burnish"')
OWN_PROCESSES = 3  # the one that holds the sandbox, and the two around a command
REFUSED = 3

# Takes the working folder, and its owner if that is not root.
PREPARE = f"""
for tool in cat du mkdir tar; do
  type -P $tool >/dev/null || {{ echo "It has no $tool."; exit {REFUSED}; }}
done
[ -d "$1" ] || {{ mkdir -p -- "$1" && {{ [ -z "$2" ] || chown -- "$2" "$1"; }}; }} || exit {REFUSED}
"""
NEEDS = "The image needs bash, tar and coreutils, and a working folder that can be made."

# An engine closes the output when its process ends, which would break what a command has left in
# the background. So that process is a cat, which lasts as long as they do.
_FRAME = """
set -- "$BASH"; shopt -s lastpipe
{{
  trap : HUP INT QUIT TERM
  (
    echo 1000 >/proc/self/oom_score_adj
    exec 2>&1
    {settings} || exit
    printf {mark}b
    exec "$1" --norc -c -- {script} bash
  )
  printf {mark}e%03d $?
}} 2>/dev/null | {{ trap '' HUP INT QUIT TERM; exec cat; }}
"""
_END_BYTES, _SAID_BYTES = len("e000"), 2000


class Frame:
    """One attempt at a command. `ended` gets a status at the second mark."""

    def __init__(self, execution: Execution) -> None:
        self._execution, self._mark = execution, secrets.token_hex(16).encode()
        self._held = self._said = b""
        self.has_begun = False
        self.ended: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def request(
        self, workdir: str, variables: Mapping[str, str], file_bytes: int, unset: Iterable[str] = ()
    ) -> bytes:
        """The launcher's stdin."""
        variables = {**variables, **self._execution.variables}
        settings = [
            f"{{ cd -- {shlex.quote(workdir)} 2>/dev/null || cd /; }}",  # a command may remove it
            f"ulimit -c 0 -f {file_bytes // 1024}",
            f"unset OLDPWD {' '.join(unset)}",
            "export HOME=${HOME-~}",
            *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        ]
        code = _FRAME.format(
            settings=" && ".join(settings),
            mark=self._mark.decode(),
            script=shlex.quote(self._execution.script),
        )
        return os.fsencode(code) + b"\0" + self._execution.stdin

    def hear(self, chunk: bytes) -> None:
        self._held += chunk
        while not self.ended.done():
            before, mark, after = self._held.partition(self._mark)
            if not mark:  # the end may be the start of one
                self._pass_on(max(0, len(before) - len(self._mark) + 1))
                return
            self._pass_on(len(before))
            if after.startswith(b"b"):
                self.has_begun, self._held = True, after[1:]
            elif len(after) < _END_BYTES:
                return
            else:
                status = after[1:_END_BYTES]
                self.ended.set_result(int(status) if status.isdigit() else KILLED)
        self._held = b""

    def close(self) -> None:
        """Nothing that is heard later belongs to the command."""
        self._pass_on(len(self._held.partition(self._mark)[0]))
        self.ended.cancel()

    def failure(self, engine: str, status: int) -> SandboxError:
        if self.has_begun:
            event, said = "lost", self._execution.output.text()[-300:]
        else:
            event, said = "could not start", self._said.decode(errors="replace")
        cause = f"{engine} {event} a command, with status {status}. {shorten(said, 300)}"
        return SandboxError(cause.strip())

    def was_killed(self, status: int) -> bool:
        """Whether an `exec` that ended so, with no second mark, was ended from the inside."""
        return self.has_begun and (status == 0 or 128 < status < 255)

    def _pass_on(self, count: int) -> None:
        part, self._held = self._held[:count], self._held[count:]
        if self.has_begun:
            self._execution.hear(part)
        else:
            self._said = (self._said + part)[:_SAID_BYTES]
