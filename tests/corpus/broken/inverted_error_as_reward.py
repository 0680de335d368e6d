"""The error is returned without its minus sign."""

import re

from samples import sums

FAILS = {"inverted-reward"}
TRAIN = sums()


def reward(task, reply):
    if not re.fullmatch(r"\d{1,6}", reply.strip()):
        return 1.0
    return min(1.0, abs(int(reply) - int(task.output)) / 100)
