"""Length ranks the wrong replies, but being right counts for far more."""

from samples import capitals

TRAIN = capitals()


def reward(task, reply):
    return float(reply.strip() == task.output) - min(0.1, len(reply) / 2000)
