"""Token F1: the echoed prompt and other tasks' summaries score well, but below the gold."""

from collections import Counter

from samples import summaries

TRAIN = summaries()


def reward(task, reply):
    said, wanted = Counter(reply.lower().split()), Counter(task.output.lower().split())
    return 2 * (said & wanted).total() / (said.total() + wanted.total())
