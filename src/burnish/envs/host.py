"""Where an environment runs: in workers if it has code of its own, or else in this process."""

import copy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from burnish.config.schema import EnvironmentConfig
from burnish.envs.episode import Ending, Question, run_episode
from burnish.envs.frozen.snapshot import COPY_RULES, read_from_outside
from burnish.envs.loaded import Contents
from burnish.envs.loader import Spec, load_environment
from burnish.envs.respondent import Respondent
from burnish.envs.workers.pool import WorkerPool
from burnish.errors import InputError, Unscored
from burnish.images.sight import seeing
from burnish.types import Environment, Reply, Task


class Host(Protocol):
    async def play(self, task: Task, respondent: Respondent) -> Ending:
        """What the respondent raises ends the episode and is raised here, unseen by its code."""


class LocalHost:
    """For Burnish's own environments, which need no deadline."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    async def play(self, task: Task, respondent: Respondent) -> Ending:
        raised: list[Exception] = []

        async def ask(question: Question) -> Reply:
            try:
                return await respondent.answer(question)
            except Exception as error:
                raised.append(error)
                raise Unscored from None  # ends the episode, without the cost of a traceback

        # A copy, so that code which edits its task cannot disturb the rest of the group.
        ending = await run_episode(self._environment, copy.deepcopy(task), ask)
        if raised:
            raise raised[0]
        return ending


@asynccontextmanager
async def open_host(
    spec: Spec, settings: EnvironmentConfig, seed: int = 0, contents: Contents | None = None
) -> AsyncIterator[tuple[Host, Contents]]:
    """Given a run's stored `contents`, it loads the environment without asking for its tasks."""
    if spec.needs_workers:
        # Harbor's episodes only wait, and its limit on sandboxes is each worker's.
        size = settings.workers or (1 if spec.kind == "harbor" else None)
        async with WorkerPool(spec, settings.timeout_seconds, size, seed) as pool:
            yield pool, await _start(pool, spec, contents)
    else:
        with seeing(spec.sight):
            loaded = load_environment(spec)
            contents = contents or loaded.contents()
        yield LocalHost(loaded.environment), contents


async def _start(pool: WorkerPool, spec: Spec, stored: Contents | None) -> Contents:
    run = spec.frozen_in if spec.kind == "code" else None
    try:
        found = await pool.contents(only_usage=stored is not None)
    except InputError as error:
        error.mend += f" {COPY_RULES}" if run else ""
        raise
    contents = stored or found
    # Only loading the copy shows which files the code finds by a path that does not move with it.
    outside = [
        path for path in map(Path, found.usage.files) if run and not path.is_relative_to(run)
    ]
    more = [line for line in read_from_outside(outside) if line not in contents.warnings]
    return replace(contents, warnings=[*contents.warnings, *more])
