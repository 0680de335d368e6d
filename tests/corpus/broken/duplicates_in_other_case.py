"""Two merged sources ask one question, in different letter case, and disagree."""

from samples import capitals

WARNS = {"conflicting-duplicates"}
TRAIN = [*capitals(), {"input": "what is the capital of  Canada? ", "output": "Toronto"}]


def reward(task, reply):
    return float(reply.strip() == task.output)
