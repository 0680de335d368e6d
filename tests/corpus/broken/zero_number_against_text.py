"""The answers are stored as numbers, which never equal the reply's text."""

from samples import sums

FAILS = {"zero-reward"}
TRAIN = [row | {"output": int(row["output"])} for row in sums()]


def reward(task, reply):
    return float(reply.strip() == task.output)
