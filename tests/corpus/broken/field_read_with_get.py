"""The "answer" column became task.output, so get() quietly finds nothing in the metadata."""

from samples import capitals

FAILS = {"missing-field", "zero-reward"}
TRAIN = [{"question": row["input"], "answer": row["output"]} for row in capitals()]


def reward(task, reply):
    return float(reply.strip() == task.metadata.get("answer"))
