"""An episode of a Harbor task: a sandbox, someone's work in it, and then the tests."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from burnish.blocking import run_blocking
from burnish.envs.harbor import oracle, verifier
from burnish.envs.harbor.agent import Agent
from burnish.envs.harbor.finding import find_splits
from burnish.envs.harbor.gates import ORACLE, PLAYED_BY
from burnish.envs.harbor.settings import Settings
from burnish.envs.harbor.task_folder import SOLVE_SCRIPT, TaskFolder
from burnish.envs.loaded import LoadedEnvironment, contents_of
from burnish.envs.sandboxes.bubblewrap.machine import is_visible
from burnish.envs.sandboxes.digests import folder_digest
from burnish.envs.sandboxes.opening import require, running
from burnish.envs.sandboxes.protocol import BadEnvironment, CopyError, Sandbox, SandboxError
from burnish.envs.workers.clock import off_the_clock
from burnish.errors import InputError, Unscored
from burnish.types import Policy, Reward, Task, as_text

_MORE_ROOM = "Raise the limit in task.toml, or mend the script."


def from_harbor(root: Path, params: Mapping[str, Any]) -> LoadedEnvironment:
    settings = Settings.of(params)
    if settings.sandbox == "bubblewrap" and is_visible(root):
        raise InputError(
            "The tasks are in a system folder, where the agent could read tests and solutions.",
            where=str(root),
            mend="Move them, and the runs folder, out of /usr.",
        )
    run_blocking(require(settings.sandbox))
    harbor, description = Harbor(root, settings), f"Harbor tasks in {settings.sandbox}"
    return LoadedEnvironment(harbor, lambda: contents_of(harbor, str(root), description))


class Harbor:
    def __init__(self, root: Path, settings: Settings) -> None:
        self._root, self._settings = root, settings
        self._places = asyncio.Semaphore(settings.concurrency)

    @cached_property
    def _splits(self) -> dict[str, list[Task]]:
        return find_splits(self._root, self._settings)

    def tasks(self, split: str) -> list[Task]:
        return self._splits.get(split, [])

    async def run(self, task: Task, policy: Policy) -> Reward:
        folder = TaskFolder(self._root / task.metadata["folder"], self._settings)
        try:
            if folder_digest(folder.path) != task.metadata["digest"]:
                raise SandboxError(f"{folder.path} has changed since it was loaded.")
            async with AsyncExitStack() as stack:
                return await _Episode(folder, self._places, stack).play(task, policy)
        except (InputError, CopyError) as error:
            raise Unscored(str(error)) from None


class _Episode:
    def __init__(
        self, folder: TaskFolder, places: asyncio.Semaphore, stack: AsyncExitStack
    ) -> None:
        self._folder, self._places, self._stack = folder, places, stack
        self._opened: Sandbox | None = None

    async def play(self, task: Task, policy: Policy) -> Reward:
        with off_the_clock():  # builds, commands and tests all have their own deadlines
            if player := task.metadata.get(PLAYED_BY):
                return await self._gate(player)
            folder, settings = self._folder, self._folder.settings
            seconds = settings.agent_seconds or folder.file.agent.timeout_sec
            agent = Agent(as_text(task.input), policy, self._sandbox, settings, seconds)
            await agent.work()
            judged = await verifier.verify(await self._sandbox(), folder)
        ours = {**agent.counts, "forged": judged.forged, "wrecked": bool(judged.wreck)}
        theirs = {f"tests_{k}" if k in ours else k: v for k, v in judged.metrics.items()}
        return Reward(judged.score, theirs | ours)

    async def _gate(self, player: str) -> Reward:
        """With what was printed, as its closing message."""
        self._folder.check()
        said = await self._solve() if player == ORACLE else ""
        judged = await verifier.verify(await self._sandbox(), self._folder)
        if judged.wreck:
            raise BadEnvironment(judged.wreck, mend=_MORE_ROOM, detail=said + judged.output)
        return Reward(judged.score, _closing=[{"role": "user", "content": said + judged.output}])

    async def _solve(self) -> str:
        if not self._folder.has_solution:
            raise BadEnvironment(
                f"There is no {SOLVE_SCRIPT}, so nothing shows that the task can be solved.",
                mend="Add one, or set require_solution = false in params.",
            )
        result = await oracle.solve(await self._sandbox(), self._folder)
        if result.cut_off:
            cause = f"The solution ran out of {result.cut_off}."
            raise BadEnvironment(cause, mend=_MORE_ROOM, detail=result.output)
        return result.output

    async def _sandbox(self) -> Sandbox:
        """Opened late, so that a step's first replies are all sampled together."""
        if self._opened is None:
            await self._stack.enter_async_context(self._places)
            opening = running(self._folder.settings.sandbox, self._folder.recipe())
            self._opened = await self._stack.enter_async_context(opening)
            await verifier.prepare(self._opened)
        return self._opened
