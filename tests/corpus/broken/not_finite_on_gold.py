"""A perfect reply has no errors, and the mean of none is NaN."""

import numpy as np
from samples import summaries

FAILS = {"not-finite"}
TRAIN = summaries()


def reward(task, reply):
    missing = [len(word) for word in task.output.split() if word not in reply.split()]
    extra = [len(word) for word in reply.split() if word not in task.output.split()]
    return -float(np.mean(missing + extra))
