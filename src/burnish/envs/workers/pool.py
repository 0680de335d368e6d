"""Spreads episodes over workers, and adds workers where episodes would queue behind each other."""

import asyncio
import itertools
import os
from collections import deque
from contextlib import suppress
from typing import Self

import psutil

from burnish.envs.episode import Ending, Fault
from burnish.envs.loaded import Contents
from burnish.envs.loader import Spec
from burnish.envs.respondent import Respondent
from burnish.envs.workers.process import Worker, WorkerLost
from burnish.envs.workers.wire import Orders
from burnish.errors import InputError, RunError
from burnish.types import Task

MAX_WORKERS = 32
TOLERATED_QUEUE_SECONDS = 0.5
MAX_UNEXPLAINED_LOSSES = 3
_REMEMBERED_EPISODES = 64


class WorkerPool:
    def __init__(self, spec: Spec, deadline: float, size: int | None, seed: int = 0) -> None:
        """Without a `size`, it starts with one worker and grows as it sees the need."""
        if os.name != "posix":
            raise InputError(
                "Environment code runs only on Linux and macOS.", mend="On Windows, use WSL."
            )
        self._spec, self._deadline, self._size = spec, deadline, size
        self._workers: list[Worker] = []
        self._costs: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_EPISODES)
        self._least, self._affordable = size or 1, size or MAX_WORKERS
        self._seeds = itertools.count(seed << 32)
        self._has_loaded = False
        self._last_lost: Worker | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        lives = [worker.life for worker in self._workers]
        for life in lives:
            life.cancel()
        await asyncio.gather(*lives, return_exceptions=True)

    async def contents(self, only_usage: bool = False) -> Contents:
        worker = self._add(wants_contents=not only_usage)
        contents = await worker.loaded()
        self._has_loaded = True
        with suppress(psutil.Error):
            held = psutil.Process(worker.process.pid).memory_info().rss
            spare = psutil.virtual_memory().available // 4  # the model has yet to be loaded
            self._affordable = self._size or max(1, min(MAX_WORKERS, spare // max(held, 1)))
        return contents

    async def play(self, task: Task, respondent: Respondent) -> Ending:
        losses = 0
        while True:
            worker = self._choose()
            try:
                return await worker.play(task, respondent)
            except WorkerLost as loss:
                losses += not loss.innocent
                if losses == MAX_UNEXPLAINED_LOSSES:
                    return Fault(loss.fault.kind, f"This episode or another: {loss.fault.text}")
                if worker is not self._last_lost:
                    # More may stall, and in one worker each would take a whole deadline.
                    self._last_lost, self._least = worker, min(2 * self._least, self._affordable)
                respondent.start()
            except InputError as error:
                if worker.has_loaded or not self._has_loaded:
                    raise
                cause = f"A further worker could not start. {error.cause}"
                mend = f"{error.mend} If it can load only once, set environment.workers = 1."
                raise RunError(cause, mend=mend, where=error.where, detail=error.detail) from None

    def _choose(self) -> Worker:
        usable = [worker for worker in self._workers if worker.usable]
        freest = min(usable, key=lambda worker: len(worker.episodes), default=None)
        if freest is None or (freest.episodes and len(usable) < self._wanted(len(freest.episodes))):
            return self._add()
        return freest

    def _wanted(self, queue: int) -> int:
        """Code that computes gains from a worker for each core, and code that sleeps from many."""
        blocked, computed = (sum(cost[part] for cost in self._costs) for part in (0, 1))
        if self._size or queue * blocked <= TOLERATED_QUEUE_SECONDS * len(self._costs):
            return self._least
        useful = round((os.cpu_count() or 1) * blocked / max(computed, 1e-9))
        return max(self._least, min(useful, self._affordable))

    def _add(self, wants_contents: bool = False) -> Worker:
        self._workers = [worker for worker in self._workers if not worker.life.done()]
        orders = Orders(self._spec, self._deadline, next(self._seeds), wants_contents)
        worker = Worker(orders, self._costs.append)
        self._workers.append(worker)
        return worker
