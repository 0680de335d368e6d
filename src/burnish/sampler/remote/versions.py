"""Adapter versions as folders that servers load, each under a name that is never used again."""

import asyncio
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import UUID, uuid4

from burnish.runs.files import staged

if TYPE_CHECKING:
    from burnish.model.lora import Adapter

FINISHED_FILE = "FINISHED"


class Versions:
    def __init__(
        self,
        folder: Path,
        save: Callable[["Adapter", Path], None],
        unload: Callable[[str], Awaitable[None]],
    ) -> None:
        self._folder, self._save, self._unload = folder, save, unload
        self._paths: dict[UUID, Path] = {}  # of those that are published, oldest first
        self._requests: Counter[UUID] = Counter()
        self._withdrawals: set[asyncio.Task[None]] = set()

    @contextmanager
    def holding(self, adapter: "Adapter") -> Iterator[Path]:
        """Its folder, whose name is its name on servers."""
        if (key := adapter.key) not in self._paths:
            path = self._folder / f"step-{adapter.version}-{uuid4().hex[:12]}"
            with staged(path) as folder:
                self._save(adapter, folder)
                (folder / FINISHED_FILE).touch()
            self._paths[key] = path
        self._requests[key] += 1
        self._withdraw_unused()
        try:
            yield self._paths[key]
        finally:
            self._requests[key] -= 1
            self._withdraw_unused()

    async def withdraw_all(self) -> None:
        """Also those that a killed attempt left behind."""
        await asyncio.gather(*self._withdrawals, *map(self._withdraw, self._folder.glob("step-*")))
        self._paths.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _withdraw_unused(self) -> None:
        """The newest stays, for the requests to come."""
        for key in list(self._paths)[:-1]:
            if not self._requests[key]:
                del self._requests[key]
                task = asyncio.create_task(self._withdraw(self._paths.pop(key)))
                self._withdrawals.add(task)
                task.add_done_callback(self._withdrawals.discard)

    async def _withdraw(self, path: Path) -> None:
        await self._unload(path.name)
        shutil.rmtree(path, ignore_errors=True)
