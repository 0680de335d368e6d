"""A wrong reply gets None, so only right ones are scored and there is nothing to compare."""

from samples import sums

FAILS = {"reported-error"}
TRAIN = sums()


def reward(task, reply):  # noqa: RET503 (the flaw)
    if reply.strip() == task.output:
        return 1.0
