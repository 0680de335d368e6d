"""The reward means nothing, and SFT does not train on it."""

from samples import summaries

NOT_JUDGED = True
ALGORITHM = "sft"
TRAIN = summaries()


def reward(task, reply):
    return 0.0
