"""The output lists every accepted spelling."""

from samples import capitals

TRAIN = [row | {"output": [row["output"], f"{row['output']} City"]} for row in capitals()]


def reward(task, reply):
    return float(reply.strip() in task.output)
