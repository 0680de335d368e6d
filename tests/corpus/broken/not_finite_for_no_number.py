"""A reply that is not a number scores minus infinity."""

import re

from samples import sums

REPORTS = {"not-finite"}
TRAIN = sums()


def reward(task, reply):
    if not re.fullmatch(r"\d{1,6}", reply.strip()):
        return float("-inf")
    return -abs(int(reply) - int(task.output))
