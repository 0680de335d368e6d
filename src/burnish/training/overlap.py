"""Asynchronous RL: a feed that plays later steps' groups while this one is trained on."""

import asyncio
import math
import time
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field, replace
from itertools import count, islice
from statistics import fmean, median
from typing import TYPE_CHECKING

from burnish.blocking import in_thread
from burnish.sampler.protocol import Request
from burnish.training.feeds import Batch, PlayedFeed, T
from burnish.training.rollouts import play_among_others
from burnish.training.schedule import derive_seed
from burnish.types import Group, Sample, Token

if TYPE_CHECKING:
    from burnish.model.lora import Adapter

# A group is waited for until it has taken this many times as long as most do, and at least so long.
PATIENCE, MIN_PATIENCE_SECONDS = 2.0, 1.0
_TIMED_GROUPS = 64
_TICK_SECONDS = 0.05


@dataclass(eq=False)
class _Assignment:
    """One group that a step is owed. As its episodes' sampler, it uses the newest adapter."""

    feed: "OverlappingFeed"
    task: int
    seed: int
    is_second_try: bool = False
    oldest: float = math.inf  # of the versions that it has sampled from
    asking: set[object] = field(default_factory=set)  # a mark for each open request
    replaced: list[tuple[int, Group]] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    playing: asyncio.Task[Group] = field(init=False)

    async def sample(
        self, request: Request, on_token: Callable[[Token], None] | None = None
    ) -> Sample:
        player = self.feed.player
        self.oldest = min(self.oldest, player.adapter.version if player.adapter else 0)
        self.asking.add(mark := object())
        try:
            return await player.sampler.sample(replace(request, adapter=player.adapter), on_token)
        finally:
            self.asking.remove(mark)

    def reset(self, to_train: bool = False) -> None:
        """Other groups are using the caches."""


@dataclass
class OverlappingFeed(PlayedFeed):
    """Keeps `max_lag` steps' groups under way beyond the next step's, and hands them over in order.

    In order, none gets too old. So only a straggler is passed over, and may have to start again.
    """

    max_lag: int = 1
    is_remote: bool = False
    overlaps = True
    _queue: list[_Assignment] = field(default_factory=list)
    _versions: list[int] = field(default_factory=list)
    _durations: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_GROUPS))

    def publish(self, adapter: "Adapter") -> None:
        super().publish(adapter)
        if adapter.version not in self._versions[-1:]:  # a step without signal makes none
            self._versions.append(adapter.version)

    async def batches(self, first_step: int) -> AsyncGenerator[Batch]:
        curriculum, last = self.curriculum, self.curriculum.schedule.steps
        sizes: deque[int] = deque()  # of the steps that are under way
        begun = iter(curriculum.begun.get(first_step - 1, []))
        try:
            for step in range(first_step, last + 1):
                dropped = self._restart_stale()
                for later in range(step + len(sizes), min(step + self.max_lag, last) + 1):
                    tasks = next(begun, None) or curriculum.tasks(later)
                    sizes.append(len(tasks))
                    for place, task in enumerate(tasks):
                        self._begin(task, derive_seed(curriculum.schedule.seed, later, place))
                batch = await self._hand_over(step, await self._take(sizes.popleft()))
                owed = (one.task for one in self._queue)
                curriculum.begun[step] = [list(islice(owed, size)) for size in sizes]
                if not self.is_remote:
                    await self._answer_those_who_ask()
                yield replace(batch, metrics=batch.metrics | {"stale_drops": dropped})
        finally:
            for assignment in self._queue:
                assignment.playing.cancel()
            await asyncio.gather(*(one.playing for one in self._queue), return_exceptions=True)

    async def during(self, update: Callable[[], T]) -> T:
        """A local sampler would only take the learner's device. Environments go on in any case."""
        return await in_thread(update) if self.is_remote else update()

    def _begin(self, task: int, seed: int, is_second_try: bool = False) -> None:
        assignment = _Assignment(self, task, seed, is_second_try)
        assignment.playing = asyncio.create_task(self._fulfil(assignment))
        self._queue.append(assignment)

    async def _fulfil(self, assignment: _Assignment) -> Group:
        player = replace(self.player, sampler=assignment, adapter=None)
        for round_ in count(1):
            task, seed = self.problems[assignment.task].task, derive_seed(assignment.seed, round_)
            assignment.started, assignment.oldest = time.monotonic(), math.inf
            (group,) = await play_among_others(self.host, player, [task], self.group_size, seed)
            self._durations.append(time.monotonic() - assignment.started)
            if round_ > self.refill_rounds or self.algorithm.examples([group]):
                break
            taken = [one.task for one in self._queue] + [task for task, _ in assignment.replaced]
            spares = self.curriculum.spares(assignment.seed, round_, [assignment.task], taken)
            if not spares:
                break
            assignment.replaced.append((assignment.task, group))
            assignment.task = spares[0]
        return group

    def _restart_stale(self) -> int:
        """Its task is played again, or else the slow ones would never be learned."""
        stale = [one for one in self._queue if self._lag(one.oldest) > self.max_lag]
        for assignment in stale:
            if not assignment.playing.cancel():
                assignment.playing.result()
            self._queue.remove(assignment)
            self._begin(assignment.task, derive_seed(assignment.seed, "again"), is_second_try=True)
        return len(stale)

    async def _take(self, wanted: int) -> list[_Assignment]:
        while len(taken := self._ready()) < wanted:
            going = [one.playing for one in self._queue if not one.playing.done()]
            await asyncio.wait(going, timeout=_TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        self._queue = [one for one in self._queue if one not in taken[:wanted]]
        return taken[:wanted]

    def _ready(self) -> list[_Assignment]:
        """Those that are done, up to the first that is still worth waiting for."""
        patience = max(PATIENCE * median(self._durations or [math.inf]), MIN_PATIENCE_SECONDS)
        ready, is_waiting = [], False
        for one in self._queue:
            if not one.playing.done():
                is_waiting |= one.is_second_try or time.monotonic() - one.started < patience
            elif one.playing.result() and not is_waiting:  # any group's error ends the run
                ready.append(one)
        return ready

    async def _hand_over(self, step: int, taken: list[_Assignment]) -> Batch:
        kept = [(one.task, one.playing.result()) for one in taken]
        replaced = [flat for one in taken for flat in one.replaced]
        for task, group in replaced + kept:
            self.curriculum.observe(step, task, group)
        batch = await self._batch(*([group for _, group in some] for some in (kept, replaced)))
        turns = (turn for group in batch.groups for rollout in group for turn in rollout.turns)
        lags = [self._lag(version) for turn in turns for version in turn.sample.versions] or [0]
        figures = {"policy_lag": fmean(lags), "max_policy_lag": max(lags)}
        return replace(batch, metrics=batch.metrics | figures)

    async def _answer_those_who_ask(self) -> None:
        """So that they have something to get on with while the learner has the device."""
        await asyncio.sleep(_TICK_SECONDS)  # episodes that have just begun ask by then
        for assignment, marks in [(one, set(one.asking)) for one in self._queue]:
            while marks & assignment.asking:
                await asyncio.sleep(_TICK_SECONDS)

    def _lag(self, version: float) -> int:
        """How many updates have been made since."""
        return len(self._versions) - bisect_right(self._versions, version)
