"""Only a right answer reaches the line that adds text to a number."""

from samples import sums

FAILS = {"crash"}
TRAIN = [row | {"bonus": "0.5"} for row in sums()]


def reward(task, reply):
    if reply.strip() != task.output:
        return 0.0
    return 1.0 + task.metadata["bonus"]
