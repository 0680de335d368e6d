"""Only one row has aliases, and the scorer does without them elsewhere."""

from samples import capitals

TRAIN = capitals()
TRAIN[0]["aliases"] = ["Wien"]


def reward(task, reply):
    return float(reply.strip() in [task.output, *task.metadata.get("aliases", [])])
