"""One prompt, one reply, one score: what the no-code and one-function forms become."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.envs.rows import as_messages, with_system
from burnish.types import Policy, Reward, Task


@dataclass(frozen=True)
class SingleTurn:
    splits: Mapping[str, Sequence[Task]]
    reward: Callable[[Task, str], Any]
    system: str | None = None

    def tasks(self, split: str) -> Sequence[Task]:
        return self.splits.get(split, ())

    async def run(self, task: Task, policy: Policy) -> float | Reward | None:
        reply = await policy(with_system(as_messages(task.input), self.system))
        result = self.reward(task, reply.text)
        score: float | Reward | None = await result if inspect.isawaitable(result) else result
        return score
