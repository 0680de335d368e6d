"""The gold has reasoning markup, so replaying it says little about how real replies score."""

from samples import sums

NOT_JUDGED = True
TRAIN = [
    row
    | {"output": f"<think>Tens first, then units.</think>\n{row['output']}", "sum": row["output"]}
    for row in sums()
]


def reward(task, reply):
    return float(reply.strip() == task.metadata["sum"])
