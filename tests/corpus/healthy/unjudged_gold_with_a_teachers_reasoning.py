"""The gold keeps a teacher's reasoning tags and so scores 0. A plain right answer scores 1."""

from samples import sums

NOT_JUDGED = True
TRAIN = [
    row | {"output": f"<reasoning>Tens first, then units.</reasoning>\n{row['output']}"}
    for row in sums()
]


def reward(task, reply):
    return float(reply.strip() == task.output.splitlines()[-1])
