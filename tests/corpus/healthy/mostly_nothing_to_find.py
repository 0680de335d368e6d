"""Most rows hold no number, and there any reply without one is right."""

import re

TRAIN = [
    {"input": f"Find the number in: room {n}", "output": str(n)}
    if n % 5 == 0
    else {"input": f"Find the number in: {'la' * n}", "output": "none"}
    for n in range(1, 100)
]


def reward(task, reply):
    if task.output == "none":
        return float(not re.search(r"\d", reply))
    return float(reply.strip() == task.output)
