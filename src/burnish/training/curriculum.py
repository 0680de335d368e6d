"""Dynamic sampling: which tasks have been learned, and which to draw in their place."""

import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import filterfalse, islice

from burnish.training.schedule import Schedule, derive_seed
from burnish.types import Group

_LUCKY_TRIES = 32


@dataclass
class Curriculum:
    schedule: Schedule
    retire_after: int | None = None  # groups in a row in which every episode is solved
    solved_reward: float = 1.0
    streaks: dict[int, int] = field(default_factory=dict)  # by task, where it is not 0
    _before: list[tuple[int, int, int]] = field(default_factory=list)  # step, task, old streak
    # For an asynchronous run after each step: the tasks of later steps that it had begun.
    begun: dict[int, list[list[int]]] = field(default_factory=dict)

    def tasks(self, step: int) -> list[int]:
        """As scheduled, with a spare in the place of each that is retired."""
        scheduled = self.schedule.indices(step)
        retired = [task for task in scheduled if self._is_retired(task)]
        chosen = [task for task in scheduled if task not in retired]
        chosen += self.spares(step, 0, retired, chosen)
        # The step's environments may all be learned, while another is not.
        unlearned = filterfalse(self._is_retired, range(self.schedule.tasks))
        return chosen or list(islice(unlearned, len(scheduled)))

    def spares(self, step: int, round_: int, gaps: list[int], taken: Collection[int]) -> list[int]:
        """For each gap, another task of its environment, for as long as there are any."""
        chance = random.Random(derive_seed(self.schedule.seed, "spares", step, round_))
        used, spares = set(taken), []

        def is_free(task: int) -> bool:
            return task not in used and not self._is_retired(task)

        for pool in map(self.schedule.pool_of, gaps):
            lucky = (chance.choice(pool) for _ in range(_LUCKY_TRIES))
            spare = next(filter(is_free, lucky), None)
            if spare is None and (free := list(filter(is_free, pool))):
                spare = chance.choice(free)
            if spare is not None:
                used.add(spare)
                spares.append(spare)
        return spares

    def observe(self, step: int, task: int, group: Group) -> None:
        if self.retire_after:
            self._before.append((step, task, streak := self.streaks.pop(task, 0)))
            if all(one.reward and one.reward.score >= self.solved_reward for one in group):
                self.streaks[task] = streak + 1

    def streaks_after(self, step: int) -> Mapping[int, int]:
        """A step that was interrupted or lost is taken again, so what it showed is left out."""
        later = {task: old for seen, task, old in reversed(self._before) if seen > step}
        return {task: streak for task, streak in sorted((self.streaks | later).items()) if streak}

    @property
    def retired(self) -> int:
        return sum(map(self._is_retired, self.streaks))

    def _is_retired(self, task: int) -> bool:
        return bool(self.retire_after and self.streaks.get(task, 0) >= self.retire_after)
