"""A disk limit for engines whose own works only on some file systems, or which have none."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from burnish.envs.sandboxes.protocol import SandboxError
from burnish.errors import shorten

INTERVAL_SECONDS = 2.0
_REST_FACTOR = 5  # of the time that a measurement takes
_ATTEMPTS = 5  # one can be killed along with a command


class DiskWatch:
    """Ends what is running when the files have outgrown the limit. Then no file may grow."""

    def __init__(
        self,
        limit_mb: int,
        measure: Callable[[], Awaitable[int]],
        on_excess: Callable[[], Awaitable[None]],
        is_busy: Callable[[], Awaitable[bool]],
    ) -> None:
        self._limit, self._measure, self._on_excess = limit_mb * 2**20, measure, on_excess
        self._is_busy, self._was_busy = is_busy, False
        self._at_start, self._is_full = 0, False
        self._task: asyncio.Task[None] | None = None

    def start(self, size: int) -> None:
        self._at_start, self._task = size, asyncio.create_task(self._watch())

    async def stop(self) -> None:
        if task := self._task:
            self._task = None
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def file_bytes(self) -> int:
        """The largest file that the next command may write."""
        if self._task and self._task.done():
            self._task.result()  # a limit that nothing watches is a fault
        if self._is_full:  # the last command may have made room
            self._is_full = await self._is_over()
        self._was_busy = True
        return 0 if self._is_full else self._limit

    async def _watch(self) -> None:
        took = 0.0
        while True:
            await asyncio.sleep(max(INTERVAL_SECONDS, _REST_FACTOR * took))
            began = time.monotonic()
            if not await self._may_have_grown():
                continue
            if not self._is_full and await self._is_over():
                self._is_full = True
                await self._on_excess()
            took = time.monotonic() - began

    async def _may_have_grown(self) -> bool:
        """Most sandboxes are idle most of the time, and are then not measured."""
        is_busy = await self._is_busy()
        was_busy, self._was_busy = self._was_busy, is_busy
        return was_busy or is_busy

    async def _is_over(self) -> bool:
        for attempt in range(_ATTEMPTS):
            try:
                return await self._measure() - self._at_start > self._limit
            except SandboxError as error:
                cause = error.cause
                await asyncio.sleep(attempt * INTERVAL_SECONDS / 2)
        raise SandboxError(f"The sandbox's size cannot be measured. {cause}")


# Takes folders. du fails when a file goes while it counts, but still gives a total.
DU = 'LC_ALL=C du -sxkc -- "$@" 2>/dev/null'


def du_bytes(said: str) -> int:
    for line in reversed(said.splitlines()):
        size, _, name = line.partition("\t")
        if size.isdigit() and name == "total":
            return int(size) * 1024
    raise SandboxError(f"du gave no total. {shorten(said, 200)}".strip())
