"""An empty reply has no last word."""

from samples import capitals

REPORTS = {"crash"}
TRAIN = capitals()


def reward(task, reply):
    return float(reply.split()[-1].rstrip(".") == task.output and len(reply) < 60)
