"""The scorer reads "aliases", and the column is "alias"."""

from samples import capitals

FAILS = {"missing-field"}
TRAIN = [row | {"alias": [row["output"].lower()]} for row in capitals()]


def reward(task, reply):
    return float(reply.strip() in [task.output, *task.metadata["aliases"]])
