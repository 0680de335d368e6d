"""The cache's key leaves out the reply, so a task keeps the first score that it got."""

from samples import capitals

FAILS = {"state-leak", "constant-reward"}
TRAIN = capitals()
scores = {}


def reward(task, reply):
    if task.id not in scores:
        scores[task.id] = float(reply.strip() == task.output)
    return scores[task.id]
