"""One prompt, one reply, one score: what the no-code and one-function forms become."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from burnish.envs.gold import gold_transcript
from burnish.messages import as_messages, is_bare, with_system
from burnish.types import Policy, Reply, Reward, Task

T = TypeVar("T")

# Gives a number or a Reward, now or when awaited.
Scorer = Callable[[Task, Reply], Any]


@dataclass(frozen=True)
class SingleTurn:
    split: Callable[[str], Sequence[Task]]
    score: Scorer
    system: str | None = None

    def tasks(self, split: str) -> Sequence[Task]:
        return [_asking_for_the_last_reply(task) for task in self.split(split)]

    async def run(self, task: Task, policy: Policy) -> float | Reward | None:
        messages = with_system(as_messages(task.input), self.system)
        reply = await policy(messages, tools=task.metadata.get("tools"))
        score: float | Reward | None = await resolved(self.score(task, reply))
        return score


async def resolved(result: T | Awaitable[T]) -> T:
    """What a user's function returned, whether it is plain or async."""
    return await result if inspect.isawaitable(result) else result


def _asking_for_the_last_reply(task: Task) -> Task:
    """All but the last reply of a gold transcript becomes part of the prompt."""
    if not isinstance(task.output, list | dict) or is_bare(task.output):
        return task
    *earlier, last = gold_transcript(task) or [{"content": None}]
    prompt = [*as_messages(task.input), *earlier] if earlier else task.input
    return replace(task, input=prompt, output=[last] if "tool_calls" in last else last["content"])
