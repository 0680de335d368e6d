"""A sandbox that one process holds open, and that ends with it."""

import asyncio
import itertools
import os
import subprocess
import threading
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

from burnish.envs.sandboxes.processes import Lines, Process, Program, end
from burnish.envs.sandboxes.protocol import Recipe, SandboxError
from burnish.envs.sandboxes.shell import ShellSandbox, not_running
from burnish.errors import shorten

ANSWER_SECONDS = 60.0

# For bash, as the sandbox's first process, which nothing inside can signal. It never forks, so it
# works when commands have used up all processes. Its input closes when Burnish ends, however that
# happens, and the sandbox ends with it.
HOLDER = """
trap '' HUP INT QUIT TERM
echo ready yes
while read -r number signal; do
  if kill -s "$signal" -- -1 2>/dev/null; then echo "$number some"; else echo "$number none"; fi
done
"""


class HeldSandbox(ShellSandbox):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._lifetime = ExitStack()
        self._holder: Process | None = None
        self._numbers = itertools.count(1)
        self._asking, self._sending = asyncio.Lock(), threading.Lock()

    @asynccontextmanager
    async def _holding(self, program: Program) -> AsyncIterator[None]:
        """For `start`. The program must run `HOLDER`, and the block ends when that is ready."""
        self._holder = program.spawn(subprocess.PIPE, subprocess.PIPE)
        self._lines = Lines(self._holder)
        yield
        await self._answer("ready")

    async def end_processes(self) -> None:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                while await self._ask("KILL") == "some":
                    await asyncio.sleep(0.002)
        except TimeoutError:
            raise SandboxError("The sandbox's processes could not be ended.") from None

    async def stop(self) -> None:
        with self._sending:
            holder, self._holder = self._holder, None
        with self._lifetime:
            if holder:
                assert holder.stdin and holder.stdout
                holder.stdin.close()
                self._lifetime.callback(holder.stdout.close)
                await end(holder, nudge=lambda _: None)

    def _kill_all(self) -> None:
        """From any thread, and without waiting."""
        self._send("0 KILL")

    def _send(self, order: str) -> None:
        with self._sending, suppress(BrokenPipeError):  # waiting for an answer shows why
            if self._holder and self._holder.stdin:
                os.write(self._holder.stdin.fileno(), f"{order}\n".encode())

    async def _ask(self, signal_: str) -> str:
        """Whether there were processes to send it to."""
        async with self._asking:
            if not self._holder:
                raise not_running()
            number = str(next(self._numbers))
            self._send(f"{number} {signal_}")
            return await self._answer(number)

    async def _answer(self, number: str) -> str:
        said = []
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                while (line := await self._lines.next()) is not None:
                    if line.startswith(f"{number} "):
                        return line.partition(" ")[2]
                    said += [line] * (not line.endswith((" some", " none")))
        except TimeoutError:
            said.append(f"It did not answer in {ANSWER_SECONDS:g} s.")
        raise self._failure(shorten(" ".join(said), 400), started=number != "ready")

    def _failure(self, said: str, started: bool) -> SandboxError:
        event = "ended by itself" if started else "did not start"
        return SandboxError(f"The sandbox {event}. {said}".strip())
