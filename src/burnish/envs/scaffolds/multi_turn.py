"""A conversation: the model is told some facts, and then asked about them in turn."""

import re
from collections.abc import Sequence
from pathlib import Path

from burnish import Policy, Reward, Task, read_tasks


class Quiz:
    def tasks(self, split: str) -> Sequence[Task]:
        return read_tasks(Path(__file__).parent, split)

    async def run(self, task: Task, policy: Policy) -> Reward:
        # Many episodes run at once, so their state belongs in local variables.
        messages, per_turn = [], []
        opening = f"{task.input} "
        for question, answer in task.metadata["questions"]:
            messages.append({"role": "user", "content": opening + question})
            reply = await policy(messages)
            messages.append(reply.message)
            named = set(re.findall(r"\w+", reply.text.lower())) & set(task.metadata["colours"])
            per_turn.append(float(named == {answer}))
            opening = "Right. " if per_turn[-1] else "Wrong. "
        return Reward(sum(per_turn) / len(per_turn), per_turn=per_turn)


def load_environment() -> Quiz:
    return Quiz()
