"""Where the loop's groups come from: gold answers, or episodes played by the newest adapter."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, TypeVar

from burnish.algorithms.protocol import Algorithm
from burnish.envs.host import Host
from burnish.runs.folder import Record
from burnish.sampler.protocol import Request
from burnish.training.curriculum import Curriculum
from burnish.training.problems import Problem
from burnish.training.rollouts import Player, play
from burnish.training.schedule import derive_seed
from burnish.types import Group, Rollout

if TYPE_CHECKING:
    from burnish.model.lora import Adapter

_SHOWN_REPLIES, _SHOWN_TOKENS, _MIN_SHOW_INTERVAL = 10, 32, 10

T = TypeVar("T")

# Has the teacher grade rollouts that an adapter played.
Grading = Callable[[Sequence[Rollout], "Adapter | None"], Awaitable[list[Rollout]]]


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    replaced: list[Group] = field(default_factory=list)  # played and recorded, but not trained on
    metrics: Record = field(default_factory=dict)


@dataclass
class Feed(ABC):
    problems: Sequence[Problem]
    curriculum: Curriculum
    player: Player
    samples: ClassVar[bool]
    overlaps: ClassVar[bool] = False  # with updates

    def publish(self, adapter: "Adapter") -> None:
        self.player = replace(self.player, adapter=adapter)

    async def batches(self, first_step: int) -> AsyncGenerator[Batch]:
        """Lazy: a step's groups are made only when asked for, so by the adapter just published."""
        for step in range(first_step, self.curriculum.schedule.steps + 1):
            yield await self._make(step, self.curriculum.tasks(step))

    async def during(self, update: Callable[[], T]) -> T:
        """Makes an update. A feed that can go on meanwhile does."""
        return update()

    @abstractmethod
    async def _make(self, step: int, tasks: list[int]) -> Batch: ...

    @abstractmethod
    async def show(self, step: int, rollout: Rollout) -> str | None:
        """A reply of the model to this rollout's task, for people to watch."""


class GoldFeed(Feed):
    samples = False

    async def _make(self, step: int, tasks: list[int]) -> Batch:
        return Batch([[gold] for task in tasks if (gold := self.problems[task].gold)])

    async def show(self, step: int, rollout: Rollout) -> str | None:
        """Training makes no replies, so a short one is drawn now and then."""
        if (step - 1) % max(_MIN_SHOW_INTERVAL, self.curriculum.schedule.steps // _SHOWN_REPLIES):
            return None
        player, prompt = self.player, rollout.turns[-1].prompt
        limit = min(_SHOWN_TOKENS, player.sampling.max_tokens, player.context - len(prompt))
        sampling = replace(player.sampling, temperature=0, max_tokens=limit)
        sample = await player.sampler.sample(Request(prompt, sampling, adapter=player.adapter))
        player.sampler.reset()
        return player.template.decode([t for t in sample.tokens if t not in sampling.stop_ids])


@dataclass
class PlayedFeed(Feed):
    host: Host
    algorithm: Algorithm
    group_size: int
    refill_rounds: int = 0
    grade: Grading | None = None
    samples = True

    async def _make(self, step: int, tasks: list[int]) -> Batch:
        played = await self._play(step, tasks, 0)
        replaced: list[Group] = []
        for round_ in range(1, self.refill_rounds + 1):
            flat = [one for one in played if not self.algorithm.examples([one[1]])]
            spares = self.curriculum.spares(step, round_, [task for task, _ in flat], tasks)
            if not spares:
                break
            gone = flat[: len(spares)]
            replaced += [group for _, group in gone]
            played = [one for one in played if all(one is not other for other in gone)]
            played, tasks = played + await self._play(step, spares, round_), tasks + spares
        return await self._batch([group for _, group in played], replaced)

    async def show(self, step: int, rollout: Rollout) -> str | None:
        return rollout.text

    async def _play(self, step: int, tasks: list[int], round_: int) -> list[tuple[int, Group]]:
        seed = derive_seed(self.curriculum.schedule.seed, step, *([round_] if round_ else []))
        chosen = [self.problems[task].task for task in tasks]
        groups = await play(self.host, self.player, chosen, self.group_size, seed)
        played = list(zip(tasks, groups, strict=True))
        for task, group in played:
            self.curriculum.observe(step, task, group)
        return played

    async def _batch(self, groups: list[Group], replaced: list[Group]) -> Batch:
        metrics = {"replaced": len(replaced)} if self.refill_rounds else {}
        metrics |= {"retired": self.curriculum.retired} if self.curriculum.retire_after else {}
        return Batch(await self._graded(groups), replaced, metrics)

    async def _graded(self, groups: list[Group]) -> list[Group]:
        if not self.grade:
            return groups
        rollouts = [rollout for group in groups for rollout in group]
        graded = iter(await self.grade(rollouts, self.player.adapter))
        return [[next(graded) for _ in group] for group in groups]
