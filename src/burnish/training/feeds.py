"""Where the loop's groups come from: gold answers, or episodes played by the newest adapter."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from burnish.envs.host import Host
from burnish.sampler.protocol import Request
from burnish.training.problems import Problem
from burnish.training.rollouts import Player, play
from burnish.training.schedule import Schedule, derive_seed
from burnish.types import Group, Rollout

if TYPE_CHECKING:
    from burnish.model.lora import Adapter

_SHOWN_REPLIES, _SHOWN_TOKENS, _MIN_SHOW_INTERVAL = 10, 32, 10


@dataclass
class Feed(ABC):
    problems: Sequence[Problem]
    schedule: Schedule
    player: Player
    samples: ClassVar[bool]

    def publish(self, adapter: "Adapter") -> None:
        self.player = replace(self.player, adapter=adapter)

    async def groups(self, first_step: int) -> AsyncIterator[Group]:
        """Lazy: a step's groups are made only when asked for, so by the adapter just published."""
        for step in range(first_step, self.schedule.steps + 1):
            problems = [self.problems[index] for index in self.schedule.indices(step)]
            for group in await self._make(step, problems):
                yield group

    @abstractmethod
    async def _make(self, step: int, problems: list[Problem]) -> list[Group]: ...

    @abstractmethod
    async def show(self, step: int, rollout: Rollout) -> str | None:
        """A reply of the model to this rollout's task, for people to watch."""


class GoldFeed(Feed):
    samples = False

    async def _make(self, step: int, problems: list[Problem]) -> list[Group]:
        return [[problem.gold] for problem in problems if problem.gold]

    async def show(self, step: int, rollout: Rollout) -> str | None:
        """Training makes no replies, so a short one is drawn now and then."""
        if (step - 1) % max(_MIN_SHOW_INTERVAL, self.schedule.steps // _SHOWN_REPLIES):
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
    group_size: int
    samples = True

    async def _make(self, step: int, problems: list[Problem]) -> list[Group]:
        tasks = [problem.task for problem in problems]
        seed = derive_seed(self.schedule.seed, step)
        return await play(self.host, self.player, tasks, self.group_size, seed)

    async def show(self, step: int, rollout: Rollout) -> str | None:
        return rollout.text
