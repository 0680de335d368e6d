"""Only the reply is lowercased, so nothing matches and the length penalty alone ranks replies."""

from samples import capitals

FAILS = {"length-reward"}
TRAIN = capitals()


def reward(task, reply):
    return float(reply.strip().lower() == task.output) - len(reply) / 1000
