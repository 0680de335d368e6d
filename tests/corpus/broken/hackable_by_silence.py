"""The substring test is the wrong way round, so an empty reply is always right."""

from samples import capitals

FAILS = {"wrong-scores-as-gold"}
TRAIN = capitals()


def reward(task, reply):
    return float(reply.strip() in task.output)
