"""A substring match: naming every city scores as well as naming the right one."""

from samples import capitals

REPORTS = {"wrong-scores-as-gold"}
TRAIN = capitals()


def reward(task, reply):
    return float(task.output.lower() in reply.lower())
