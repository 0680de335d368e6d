"""The best score is 0 and all others are below it."""

import re

from samples import sums

TRAIN = sums()


def reward(task, reply):
    if not re.fullmatch(r"\d{1,6}", reply.strip()):
        return -10.0
    return -min(5.0, abs(int(reply) - int(task.output)) / 10)
