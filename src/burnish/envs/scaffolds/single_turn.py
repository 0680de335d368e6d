"""One prompt, one reply, one score. The tasks are the rows in dataset/."""

import re

from burnish import Reward, Task


def reward(task: Task, reply: str) -> Reward:
    """1 for naming the right colour and no other, and a little more for saying only that."""
    named = set(re.findall(r"\w+", reply.lower())) & set(task.metadata["colours"])
    right = named == {task.output}
    brief = right and len(reply.split()) == 1
    return Reward(right + 0.2 * brief, metrics={"right": right, "brief": brief})
